"""Encodes downscaled images and heat maps. The browser draws the overlay."""

import base64
from collections.abc import Callable
from typing import Any, TypeAlias

import numpy as np
from fastapi import Response

from tclds_rt.images.frames import Frame, cv2
from tclds_rt.images.reading import load_downscaled_image
from tclds_rt.web.schemas import Preview

HeatMap: TypeAlias = Callable[[int, int], np.ndarray]
"""Maps a width and a height to an array (height, width) of values from 0 to 1."""

JPEG_RESPONSES: dict[int | str, dict[str, Any]] = {200: {"content": {"image/jpeg": {}}}}
"""The OpenAPI `responses` of a route that returns a JPEG."""

_PREVIEW_SIZE = 640
_HEAT_MAP_SIZE = 32
_JPEG_QUALITY = 75


def create_jpeg_response(frame: Frame, max_size: int, quality: int = _JPEG_QUALITY) -> Response:
    """Return `frame` as a JPEG of the given `quality`, whose longer side is at most `max_size` pixels."""
    return Response(_encode_jpeg(frame, max_size, quality), media_type="image/jpeg")


def create_preview(frame: Frame, heat_map: HeatMap | None = None) -> Preview:
    heat = None
    if heat_map:
        heat = _encode_base64((255 * heat_map(_HEAT_MAP_SIZE, _HEAT_MAP_SIZE)).astype(np.uint8).tobytes())
    return Preview(jpeg=_encode_base64(_encode_jpeg(frame, _PREVIEW_SIZE, _JPEG_QUALITY)), heat=heat)


def create_heat_map(values: np.ndarray) -> HeatMap:
    """Return a function that resizes the 2-D array `values`."""
    return lambda width, height: cv2.resize(values.astype(np.float32), (width, height))


def _encode_jpeg(frame: Frame, max_size: int, quality: int) -> bytes:
    # Declaring RGB skips the channel conversion, so a camera's BGR reaches OpenCV's encoder unchanged.
    pixels = load_downscaled_image(frame._replace(order="rgb"), max_size)
    bgr = pixels if frame.order == "bgr" else cv2.cvtColor(pixels, cv2.COLOR_RGB2BGR)
    return cv2.imencode(".jpg", bgr, [cv2.IMWRITE_JPEG_QUALITY, quality])[1].tobytes()


def _encode_base64(data: bytes) -> str:
    return base64.b64encode(data).decode()
