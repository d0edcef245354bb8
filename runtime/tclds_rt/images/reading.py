"""The image reader that training, calibration, enrollment and inference share."""

import errno
import io
import os
from collections.abc import Callable
from pathlib import Path
from typing import BinaryIO, NamedTuple, TypeAlias, TypeVar

import numpy as np
from PIL import ExifTags, Image, ImageFile, UnidentifiedImageError

from tclds_rt.errors import TcldsError
from tclds_rt.images.bit_depth import is_16_bit, normalize_range, to_uint8
from tclds_rt.images.containers import is_truncated
from tclds_rt.images.frames import MAX_FRAME_SIZE, ChannelOrder, Frame, Pixels, cv2, resize
from tclds_rt.images.pillow import check_decodable, open_image, override_pixel_limit
from tclds_rt.images.views import FULL_VIEW
from tclds_rt.limits import MAX_PIXELS

Value = TypeVar("Value")
STORED_IMAGE_SIZE = 448  # Of a gallery's images: twice a pretrained model's input, so that zoomed views keep detail.
_ALPHA_BACKGROUND = (255, 255, 255)  # Transparent pixels are white, as in a browser.
_DEFAULT_ORIENTATION = 1
_AXIS_SWAPPING_ORIENTATIONS = (5, 6, 7, 8)
_TRANSPOSE_BY_ORIENTATION = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}


class ImageDecodeError(TcldsError):
    """The image `source_name` is corrupt or truncated. `reason` is the decoder's message."""

    def __init__(self, source_name: str, reason: str) -> None:
        super().__init__(f"{source_name}: cannot be read ({reason})")
        self.source_name = source_name
        self.reason = reason


class OpenFile(NamedTuple):
    """An image file that has no path, such as an upload."""

    name: str
    content: BinaryIO

    def __str__(self) -> str:
        return self.name


ImageLike: TypeAlias = str | os.PathLike[str] | Image.Image | np.ndarray | Frame | OpenFile


def load_image(image: ImageLike, size: int, order: ChannelOrder = "bgr") -> Pixels:
    """Return `image` as a model input: upright RGB pixels (size, size, 3). `order` applies only to arrays."""
    return load_frame(image, size, order).render_view(FULL_VIEW, size)


def load_full_frame(image: ImageLike, order: ChannelOrder = "bgr") -> Frame:
    """Return `image` at full resolution. `order` applies only to arrays."""
    return _read_frame(image, MAX_PIXELS, order)


def load_frame(image: ImageLike, min_size: int, order: ChannelOrder = "bgr") -> Frame:
    """Return `image`, halved while it exceeds `MAX_FRAME_SIZE` and both dimensions keep `min_size` pixels."""
    frame = _read_frame(image, min_size, order)
    height, width = frame.pixels.shape[:2]
    if needed_halvings := ((max(height, width) - 1) // MAX_FRAME_SIZE).bit_length():
        allowed_halvings = (min(height, width) // min_size).bit_length() - 1
        if (halvings := min(needed_halvings, allowed_halvings)) > 0:
            return Frame(resize(frame.pixels, width >> halvings, height >> halvings), frame.order)
    return frame


def load_downscaled_image(image: ImageLike, max_size: int, order: ChannelOrder = "bgr") -> Pixels:
    """Return `image` as upright RGB pixels with its aspect ratio, and with no dimension larger than `max_size`."""
    pixels, order = _read_frame(image, max_size, order)
    scale = min(1, max_size / max(pixels.shape[:2]))
    height, width = (max(1, round(length * scale)) for length in pixels.shape[:2])
    return Frame(resize(pixels, width, height), order).to_rgb()


def read_header(path: Path) -> tuple[tuple[int, int], int]:
    """Return the upright (width, height) and the EXIF orientation of the image at `path`, without decoding it."""

    def read_size_and_orientation() -> tuple[tuple[int, int], int]:
        with path.open("rb") as file, open_image(file) as image:
            tag = Image.Image.getexif(image).get(ExifTags.Base.Orientation)  # PNG's override decodes the pixels.
            orientation = tag if tag in _TRANSPOSE_BY_ORIENTATION else _DEFAULT_ORIENTATION
            # Pillow already reports a TIFF's upright size.
            is_transposed = orientation in _AXIS_SWAPPING_ORIENTATIONS and image.format != "TIFF"
            return (image.height, image.width) if is_transposed else image.size, orientation

    return _run_decoder(read_size_and_orientation, str(path))


def _read_frame(image: ImageLike, min_size: int, order: ChannelOrder) -> Frame:
    """Return `image` as a frame. A JPEG file may be decoded at a reduced size, but not below `min_size`."""
    if isinstance(image, np.ndarray):
        return _convert_array(image, order)
    if isinstance(image, Frame):
        return image
    if isinstance(image, Image.Image):
        return _run_decoder(lambda: _convert_pil_image(image), getattr(image, "filename", "") or "the PIL image")
    if isinstance(image, str | os.PathLike):
        return _run_decoder(lambda: _decode_path(Path(image), min_size), os.fspath(image))
    if isinstance(image, OpenFile):
        return _run_decoder(lambda: _decode_file(image.content, min_size), image.name)
    raise TcldsError(f"a {type(image).__name__} is not an image: pass a path, a PIL image or a numpy array")


def _run_decoder(decode: Callable[[], Value], name: str) -> Value:
    """Return `decode()`, translating any failure into a `TcldsError` about the image `name`."""
    try:
        return decode()
    except UnidentifiedImageError as error:
        raise TcldsError(f"{name}: not an image in a supported format") from error
    except Image.DecompressionBombError as error:
        raise TcldsError(f"{name}: exceeds the limit of {MAX_PIXELS:,} pixels") from error
    except TcldsError:
        raise
    except MemoryError as error:
        raise TcldsError(f"{name}: too large for the available memory") from error
    except Exception as error:  # Each of Pillow's decoders raises different exception types.
        if system_message := getattr(error, "strerror", None):
            raise TcldsError(f"{name}: {system_message}") from error
        raise ImageDecodeError(str(name), str(error)) from error


def _decode_path(path: Path, min_size: int) -> Frame:
    with path.open("rb") as file:
        return _decode_file(file if file.seekable() else io.BytesIO(file.read()), min_size)


def _decode_file(file: BinaryIO, min_size: int) -> Frame:
    if file.seek(0, os.SEEK_END) == 0:
        raise OSError(errno.EINVAL, "the file is empty")
    file.seek(0)
    with open_image(file) as image:
        check_decodable(image)
        if image.format == "HEIF" and is_truncated(file):  # libheif would leave the missing tiles blank.
            raise OSError("image file is truncated")
        image.draft(None, (min_size, min_size))  # JPEG decodes several times faster at a reduced size.
        is_16_bit_color = _is_16_bit_color(image)
        with override_pixel_limit(image):
            image.load()  # Also for 16-bit color: Pillow reports why decoding failed, and OpenCV does not.
        if not is_16_bit_color:
            return _convert_pil_image(_apply_orientation(image, image))
        # Pillow keeps only the high byte of 16-bit color, which makes 12-bit data almost black.
        file.seek(0)
        array = cv2.imdecode(np.frombuffer(file.read(), np.uint8), cv2.IMREAD_UNCHANGED)
        converted = image if array is None else Image.fromarray(_convert_array(array, "bgr").to_rgb())
        return _convert_pil_image(_apply_orientation(converted, image))


def _is_16_bit_color(image: ImageFile.ImageFile) -> bool:
    if image.format == "PPM":
        return image.mode == "RGB" and image.tile[0].args == ("RGB", 65535)
    return image.format in ("PNG", "TIFF") and image.mode in ("RGB", "RGBA") and ";16" in str(image.tile[0].args)


def _convert_pil_image(image: Image.Image) -> Frame:
    """Return `image` without applying its EXIF tag: the tag survives `rotate`, and boxes refer to the pixels as is."""
    check_decodable(image)
    with override_pixel_limit(image):
        image.load()
    if image.mode.startswith(("I", "F")):
        pixels = np.asarray(image)
        return _convert_array(pixels if is_16_bit(pixels) else normalize_range(pixels), "rgb")
    mode = "RGBA" if image.has_transparency_data else "RGB"
    return _convert_array(np.asarray(image if image.mode == mode else image.convert(mode)), "rgb")


def _apply_orientation(image: Image.Image, exif_source: Image.Image) -> Image.Image:
    """Return `image` transposed by the EXIF orientation of `exif_source`.

    Pillow's `exif_transpose` is avoided, because it also rewrites the other tags and fails on malformed ones.
    """
    orientation = exif_source.getexif().get(ExifTags.Base.Orientation, _DEFAULT_ORIENTATION)
    transpose = _TRANSPOSE_BY_ORIENTATION.get(orientation)
    return image if transpose is None else image.transpose(transpose)


def _convert_array(array: np.ndarray, order: ChannelOrder) -> Frame:
    if order not in ("bgr", "rgb"):
        raise TcldsError(f"unknown channel order {order!r}: use 'bgr' or 'rgb'")
    if array.ndim == 2:
        array = array[..., None]
    if array.ndim != 3 or array.shape[2] not in (1, 3, 4) or array.size == 0:
        raise TcldsError(f"an array of shape {array.shape} is not an image: expected H x W, or H x W x 1, 3 or 4")
    if array.shape[0] * array.shape[1] > MAX_PIXELS:
        raise TcldsError(f"an array of shape {array.shape} exceeds the limit of {MAX_PIXELS:,} pixels")
    if array.shape[2] == 3 and array.strides[2] < 0:  # Undoing the view `frame[..., ::-1]` avoids a slow copy.
        array = array[..., ::-1]
        order = "rgb" if order == "bgr" else "bgr"
    pixels = to_uint8(array)
    return Frame(_remove_alpha(pixels) if pixels.shape[2] == 4 else pixels, order)


def _remove_alpha(pixels: Pixels) -> Pixels:
    color = cv2.cvtColor(pixels, cv2.COLOR_RGBA2RGB)
    alpha = pixels[..., 3]
    if alpha.min() == alpha.max():  # Opaque, or BGRx from a camera that leaves the fourth byte at zero.
        return color
    background = Image.new("RGB", alpha.shape[::-1], _ALPHA_BACKGROUND)
    return np.asarray(Image.composite(Image.fromarray(color), background, Image.fromarray(alpha)))
