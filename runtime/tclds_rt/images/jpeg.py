"""Encodes and decodes the JPEGs that a gallery stores."""

import io

import numpy as np
from PIL import Image

from tclds_rt.errors import TcldsError


def encode_jpeg(pixels: np.ndarray, quality: int) -> bytes:
    """Return RGB `pixels` as a JPEG of `quality`, without chroma subsampling."""
    buffer = io.BytesIO()
    Image.fromarray(pixels).save(buffer, "JPEG", quality=quality, subsampling="4:4:4")
    return buffer.getvalue()


def decode_jpeg(jpeg: bytes) -> np.ndarray:
    """Return the RGB pixels of a `jpeg` from the gallery."""
    try:
        return np.asarray(Image.open(io.BytesIO(jpeg), formats=["JPEG"]).convert("RGB"))
    except (OSError, TypeError) as error:
        raise TcldsError("an image in the gallery is damaged: restore a backup, or enroll its class again") from error
