"""Decodes a request's tensors into frames. Neither a request's bytes nor its id is ever treated as a path."""

import io
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from tclds_rt.errors import TcldsError
from tclds_rt.images.boxes import Box, crop_to_box
from tclds_rt.images.frames import ChannelOrder, Frame
from tclds_rt.images.reading import OpenFile, load_frame, load_full_frame

IMAGE_INPUT_NAMES = ("encoded", "rgb", "bgr")


class RequestError(TcldsError):
    """An invalid request: a client error, not a server error."""


class Request(NamedTuple):
    id: str
    tensors: Mapping[str, np.ndarray]
    """Keyed by input name. Each tensor has one row per image."""


class Query(NamedTuple):
    source: str
    frame: Frame
    box: Box | None
    """The frame's location in the full image, or None if it is not a crop."""


def read_queries(request: Request, min_frame_size: int) -> list[Query]:
    """Return a query for each row of `request`, downscaled to no less than `min_frame_size` pixels."""
    input_names = [name for name in IMAGE_INPUT_NAMES if name in request.tensors]
    if len(input_names) != 1:
        raise RequestError(
            f"a request requires exactly one of the inputs {', '.join(IMAGE_INPUT_NAMES)}; it has {len(input_names)}"
        )
    (input_name,) = input_names
    rows = request.tensors[input_name]
    boxes = request.tensors.get("box")
    source = request.id or input_name
    order: ChannelOrder = "rgb" if input_name == "rgb" else "bgr"

    def read_query(index: int) -> Query:
        image_name = source if len(rows) == 1 else f"{source}, row {index}"
        image = OpenFile(image_name, io.BytesIO(rows[index].tobytes())) if input_name == "encoded" else rows[index]
        if boxes is None:
            return Query(source, load_frame(image, min_frame_size, order), None)
        crop, box = crop_to_box(load_full_frame(image, order), boxes[index].tolist())
        # Copy, because a view would keep the full image in memory until its batch has been processed.
        return Query(source, load_frame(crop._replace(pixels=crop.pixels.copy()), min_frame_size), box)

    try:
        return [read_query(index) for index in range(len(rows))]
    except TcldsError as error:
        raise RequestError(str(error)) from error
