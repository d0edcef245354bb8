"""Derives the GPU resize's filter weights from `plan_resize`, so that the resize has a single definition."""

import functools
from typing import NamedTuple

import numpy as np

from tclds_rt.bundle.reading import Network
from tclds_rt.images.crops import Crops, PixelBox
from tclds_rt.images.frames import MAX_FRAME_SIZE, Size, cv2, plan_resize
from tclds_rt.images.patches import PatchPreprocessor

CHANNEL_COUNT = 3


class Canvas(NamedTuple):
    """A static input shape of the resize graph. A frame occupies its top left corner.

    Its `repr`, including the class and field names, is part of the resize engines' cache key.
    """

    height: int
    width: int
    tap_count: int
    """The maximum number of source pixels per output pixel along one axis. It divides `height` and `width`."""

    @property
    def graph_name(self) -> str:
        return f"resize-{self.width}x{self.height}"

    def fits(self, crops: Crops) -> bool:
        """Return whether the frame of `crops` fits, and `tap_count` is enough for each of its boxes."""
        height, width = crops.frame.pixels.shape[:2]
        if height > self.height or width > self.width:
            return False
        # A shrink by under 2^(n + 1) takes n halvings and a bilinear step, which read under 2^(n + 2) pixels.
        max_width = crops.size[0] * self.tap_count // 2
        max_height = crops.size[1] * self.tap_count // 2
        for left, top, right, bottom in crops.boxes:
            if right - left >= max_width or bottom - top >= max_height:
                return False
        return True


CANVASES = (Canvas(640, 640, 32), Canvas(1088, MAX_FRAME_SIZE, 64))
"""Smallest first. The device's work grows with the canvas, so a VGA frame has its own."""


def get_canvases(network: Network, batch_size: int) -> list[Canvas]:
    """Return the canvases for `network` at `batch_size`. A batch has only the smallest, as others take gigabytes."""
    if batch_size == 1:
        return list(CANVASES)
    smallest = CANVASES[0]  # It must also hold an image that the host has resized.
    return [smallest] if network.preprocessor.side <= min(smallest.height, smallest.width) else []


def get_input_shapes(network: Network, canvas: Canvas, batch_size: int) -> dict[str, tuple[int, ...]]:
    """Return the shape of each of the resize graph's inputs. `frames` is uint8, and the others are float32."""
    preprocessor = network.preprocessor
    shapes: dict[str, tuple[int, ...]] = {
        "frames": (batch_size, canvas.height, canvas.width, CHANNEL_COUNT),
        "filters": (batch_size, preprocessor.crop_count, 2, preprocessor.side, canvas.tap_count + 1),
        "is_bgr": (batch_size,),
    }
    if isinstance(preprocessor, PatchPreprocessor):
        shapes["patch_table"] = preprocessor.build_patch_table(preprocessor.packer.crop_size).shape
    return shapes


@functools.lru_cache(8)  # Enough for the full frames of a few cameras. Crop boxes rarely repeat.
def measure_filters(box: PixelBox, frame_size: Size, size: Size, tap_count: int) -> tuple[np.ndarray, np.ndarray]:
    """Return the filters that resize `box` of a frame to `size`: (width, tap_count + 1) and (height, tap_count + 1).

    A filter's last value is its center in the frame. Source pixel `i`, if within `tap_count / 2` of that center, has
    the weight at `i % tap_count`. The resize is linear and separable, so resizing a comb of impulses gives both.
    """
    left, top, right, bottom = box
    steps = plan_resize((right - left, bottom - top), size)
    filters = []
    for axis, (start, stop) in enumerate(((left, right), (top, bottom))):
        comb = _build_comb(tap_count)[: frame_size[axis]]
        is_inside = start >= 0 and stop <= len(comb)
        response = comb[start:stop] if is_inside else comb.take(np.arange(start, stop), 0, mode="clip")
        for step_size, interpolation in steps:
            response = cv2.resize(response, (tap_count + 1, step_size[axis]), interpolation=interpolation)
        filters.append(response)
    return filters[0], filters[1]


@functools.cache
def _build_comb(tap_count: int) -> np.ndarray:
    positions = np.arange(MAX_FRAME_SIZE)
    return np.column_stack([np.eye(tap_count)[positions % tap_count], positions]).astype(np.float32)
