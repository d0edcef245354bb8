"""The polygons and masks of annotated objects. Masks stay encoded until `decode_mask` is called."""

import base64
import io
from collections.abc import Sequence
from typing import NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageDraw

from tclds_rt.errors import TcldsError
from tclds_rt.images.boxes import Box

Size: TypeAlias = tuple[int, int]
"""Width and height."""
Point: TypeAlias = tuple[float, float]

UPRIGHT_ORIENTATION = 1
# How each EXIF orientation is undone: first the axes are swapped, and then they are mirrored.
TRANSPOSED_ORIENTATIONS = (5, 6, 7, 8)
X_MIRRORED_ORIENTATIONS = (6, 7)
Y_MIRRORED_ORIENTATIONS = (7, 8)
# COCO's compressed counts: each character holds five bits of a signed integer, least significant first.
_CHARACTER_OFFSET = ord("0")
_BITS_PER_CHARACTER = 5
_CONTINUATION_BIT = 1 << _BITS_PER_CHARACTER
_SIGN_BIT = _CONTINUATION_BIT >> 1
_ABSOLUTE_RUN_COUNT = 3  # Each later run is stored as its difference from the previous run of the same value.


class Polygons(NamedTuple):
    """The outlines of an object's parts, in the same coordinates as its box."""

    outlines: Sequence[Sequence[Point]]


class RunLengthMask(NamedTuple):
    """A COCO mask of a whole image of `size`: alternating runs of background and object, column by column."""

    counts: str | Sequence[int]
    size: Size
    orientation: int = UPRIGHT_ORIENTATION
    """The EXIF orientation that is still to be applied."""


class PngMask(NamedTuple):
    """A LabelMe mask: a base64 PNG of the pixels from `origin`, in an image of `size`."""

    content: str
    origin: tuple[int, int]
    size: Size
    orientation: int = UPRIGHT_ORIENTATION
    """The EXIF orientation that is still to be applied."""


Mask: TypeAlias = Polygons | RunLengthMask | PngMask


def decode_mask(mask: Mask, size: Size) -> NDArray[np.bool_]:
    """Return the `mask` of a `LabelledBox` as an array (height, width), for the upright image resized to `size`."""
    if isinstance(mask, Polygons):
        canvas = Image.new("1", size)
        for outline in mask.outlines:
            # Pillow's integer coordinates are pixel centers.
            ImageDraw.Draw(canvas).polygon([(x * size[0] - 0.5, y * size[1] - 0.5) for x, y in outline], fill=1)
        return np.array(canvas)
    try:
        pixels = _decode_runs(mask) if isinstance(mask, RunLengthMask) else _decode_png(mask)
    except (ValueError, TypeError, OSError) as error:
        raise TcldsError(f"the mask cannot be decoded ({error})") from error
    if mask.orientation in TRANSPOSED_ORIENTATIONS:
        x_step = -1 if mask.orientation in X_MIRRORED_ORIENTATIONS else 1
        y_step = -1 if mask.orientation in Y_MIRRORED_ORIENTATIONS else 1
        pixels = pixels.T[::y_step, ::x_step]
    return np.array(Image.fromarray(pixels).resize(size, Image.Resampling.NEAREST))


def compute_mask_bounds(mask: RunLengthMask) -> Box | None:
    """Return the bounding box of `mask` in pixels, or None if it is empty."""
    rows, columns = np.nonzero(_decode_runs(mask))
    if not rows.size:
        return None
    return Box(int(columns.min()), int(rows.min()), int(columns.max()) + 1, int(rows.max()) + 1)


def _decode_runs(mask: RunLengthMask) -> NDArray[np.bool_]:
    counts = _decompress_counts(mask.counts) if isinstance(mask.counts, str) else list(map(int, mask.counts))
    width, height = mask.size
    if sum(counts) != width * height:
        raise ValueError(f"a mask's runs cover {sum(counts)} pixels, but its size is {width} x {height}")
    return np.repeat(np.arange(len(counts)) % 2 == 1, counts).reshape(width, height).T


def _decompress_counts(text: str) -> list[int]:
    counts: list[int] = []
    value = 0
    shift = 0
    for character in text:
        bits = ord(character) - _CHARACTER_OFFSET
        value += (bits % _CONTINUATION_BIT) << shift
        shift += _BITS_PER_CHARACTER
        if not bits & _CONTINUATION_BIT:
            if bits & _SIGN_BIT:
                value -= 1 << shift
            counts.append(value if len(counts) < _ABSOLUTE_RUN_COUNT else value + counts[-2])
            value = 0
            shift = 0
    return counts


def _decode_png(mask: PngMask) -> NDArray[np.bool_]:
    canvas = Image.new("L", mask.size)
    with Image.open(io.BytesIO(base64.b64decode(mask.content)), formats=["PNG"]) as patch:
        canvas.paste(patch.convert("L"), mask.origin)
    return np.asarray(canvas) > 0
