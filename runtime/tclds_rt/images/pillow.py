"""Opens files with Pillow under `MAX_PIXELS`, without changing Pillow's settings for the host program."""

import struct
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import BinaryIO

from PIL import Image, ImageFile, UnidentifiedImageError

from tclds_rt.limits import MAX_PIXELS

_PREFIX_BYTES = 16  # What Pillow's plug-ins need to recognize their format.
_pixel_limit_lock = threading.Lock()


def open_image(file: BinaryIO) -> ImageFile.ImageFile:
    """Return `file` opened as by `Image.open`, but with HEIC support and without Pillow's process-wide pixel limit.

    That limit would reject a 200-megapixel phone image.
    """
    try:
        return _open_with_plugins(file)
    except (Image.DecompressionBombError, Image.DecompressionBombWarning):  # Some plug-ins check it in the header.
        file.seek(0)
        with _use_max_pixels():
            return _open_with_plugins(file)


def _open_with_plugins(file: BinaryIO) -> ImageFile.ImageFile:
    prefix = file.read(_PREFIX_BYTES)
    for register_plugins in (Image.preinit, Image.init):  # `init` is slow and rarely needed.
        register_plugins()
        for factory, accept_prefix in list(Image.OPEN.values()):
            with suppress(SyntaxError, IndexError, TypeError, struct.error):  # How plug-ins reject other formats.
                acceptance = accept_prefix(prefix) if accept_prefix else True
                if acceptance and not isinstance(acceptance, str):  # A string is the reason for a rejection.
                    file.seek(0)
                    return factory(file, "")
    import pi_heif  # Slow to import.

    file.seek(0)
    if not pi_heif.is_supported(prefix):
        raise UnidentifiedImageError
    return pi_heif.HeifImageFile(file)


def check_decodable(image: Image.Image) -> None:
    """Raise the corresponding Pillow error if `image` exceeds `MAX_PIXELS` or is PostScript."""
    if image.width * image.height > MAX_PIXELS:
        raise Image.DecompressionBombError
    if image.format == "EPS":  # Pillow would execute it with Ghostscript.
        raise UnidentifiedImageError


@contextmanager
def override_pixel_limit(image: Image.Image) -> Iterator[None]:
    """Raise Pillow's limit within the block if `image` exceeds it and its decoder may check again, as TIFF's does."""
    if image.format in ("JPEG", "MPO", "PNG") or image.width * image.height <= (Image.MAX_IMAGE_PIXELS or MAX_PIXELS):
        yield
        return
    with _use_max_pixels():
        yield


@contextmanager
def _use_max_pixels() -> Iterator[None]:
    with _pixel_limit_lock:
        previous_limit = Image.MAX_IMAGE_PIXELS
        Image.MAX_IMAGE_PIXELS = MAX_PIXELS
        try:
            yield
        finally:
            Image.MAX_IMAGE_PIXELS = previous_limit
