"""The context of an enrolled box: the pixels around it, which detection contrasts the object with.

`Context` is all that gallery commands need, so the functions import numpy and Pillow only when they run.
"""

import math
from collections.abc import Iterable
from typing import TYPE_CHECKING, NamedTuple

from tclds_rt.images.boxes import Box

if TYPE_CHECKING:
    import numpy as np

MAX_FRAME_SIZE = 1280  # A frame is reduced to this many pixels on its longer side before its context is cut.
JPEG_QUALITY = 90
# With half of the first margin and a third of the second, detection lost 6 to 7 points of AP50.
_MARGIN = 1.0  # On each side, as a fraction of the box's width or height.
_MIN_MARGIN = 0.17  # As a fraction of the geometric mean of the frame's width and height.
_ERASE_MARGIN_PIXELS = 8  # JPEG spreads an object's color over each block that it touches.
_GRAY = 128


class Context(NamedTuple):
    """The stored part of a frame. Both boxes are normalized to the frame."""

    jpeg: bytes
    frame_digest: str
    """Equal for all boxes of one frame."""
    frame_size: tuple[int, int]
    """The reduced frame's width and height in pixels."""
    region: Box
    """The part of the frame that `jpeg` shows."""
    box: Box
    """The enrolled object."""


def cut_context(frame: "np.ndarray", frame_digest: str, box: Box) -> Context:
    """Return the context of the normalized `box` in the RGB `frame`."""
    from tclds_rt.images.jpeg import encode_jpeg

    height, width = frame.shape[:2]
    min_margin = _MIN_MARGIN * math.sqrt(width * height)
    margin_x = max(_MARGIN * (box.right - box.left), min_margin / width)
    margin_y = max(_MARGIN * (box.bottom - box.top), min_margin / height)
    rows, columns = _expand_box(box, margin_x, margin_y).to_slices(height, width)
    region = Box(columns.start / width, rows.start / height, columns.stop / width, rows.stop / height)
    return Context(encode_jpeg(frame[rows, columns], JPEG_QUALITY), frame_digest, (width, height), region, box)


def render_frame(context: Context) -> "np.ndarray":
    """Return an RGB frame of the original size with `context` at its position, on the color of its border."""
    import numpy as np

    from tclds_rt.images.frames import resize
    from tclds_rt.images.jpeg import decode_jpeg

    pixels = decode_jpeg(context.jpeg)
    width, height = context.frame_size
    frame = np.empty((height, width, 3), np.uint8)
    frame[:] = np.median(np.concatenate([pixels[0], pixels[-1], pixels[:, 0], pixels[:, -1]]), 0)
    region = frame[context.region.to_slices(height, width)]
    region[:] = resize(pixels, *region.shape[1::-1])
    return frame


def erase_boxes(context: Context, boxes: Iterable[Box]) -> Context:
    """Return `context` with a flat color in place of the normalized `boxes`, except within its own box."""
    import numpy as np

    from tclds_rt.images.jpeg import encode_jpeg

    width, height = context.frame_size
    is_erased = np.zeros((height, width), bool)
    for box in boxes:
        padded_box = _expand_box(box, _ERASE_MARGIN_PIXELS / width, _ERASE_MARGIN_PIXELS / height)
        is_erased[padded_box.to_slices(height, width)] = True
    is_background = ~is_erased
    is_erased[context.box.to_slices(height, width)] = False
    is_background[context.box.to_slices(height, width)] = False
    region_slices = context.region.to_slices(height, width)
    if not is_erased[region_slices].any():
        return context
    pixels = np.array(render_frame(context)[region_slices])
    background = pixels[is_background[region_slices]]
    pixels[is_erased[region_slices]] = np.median(background, 0) if len(background) else _GRAY
    return context._replace(jpeg=encode_jpeg(pixels, JPEG_QUALITY))


def _expand_box(box: Box, margin_x: float, margin_y: float) -> Box:
    return Box(box.left - margin_x, box.top - margin_y, box.right + margin_x, box.bottom + margin_y)
