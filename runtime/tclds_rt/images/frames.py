"""Decoded frames, and the resize routine that training, calibration, enrollment and inference share."""

from typing import Literal, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from tclds_rt.errors import require_module
from tclds_rt.images.views import FULL_VIEW, View

cv2 = require_module("cv2")

Pixels: TypeAlias = NDArray[np.uint8]
ChannelOrder: TypeAlias = Literal["bgr", "rgb"]
Size: TypeAlias = tuple[int, int]
"""Width and height, in pixels."""

MAX_FRAME_SIZE = 1920  # Frames with a greater width or height are halved when they are loaded.
_MIN_SUBSAMPLED_HEIGHT = 896  # Taller than a gallery's images, so subsampling never changes stored descriptors.
_MIN_SUBSAMPLED_RATIO = 4  # Frame height over model input size: the resize still averages two rows afterwards.


class Frame(NamedTuple):
    """Upright grayscale or color pixels. Channels are reordered after resizing, when that is cheapest."""

    pixels: Pixels
    order: ChannelOrder

    def render_view(self, view: View, size: int) -> Pixels:
        """Return `view` of this frame as a model input: RGB (size, size, 3)."""
        pixels = self.subsample_rows(size).pixels
        pixels = resize(pixels if view == FULL_VIEW else pixels[view.to_slices(*pixels.shape[:2])], size)
        return Frame(cv2.flip(pixels, 1) if view.mirrored else pixels, self.order).to_rgb()

    def subsample_rows(self, input_size: int) -> "Frame":
        """Return a view of every other row if the frame is much taller than a model input of `input_size` pixels.

        That halves the copy to a GPU. Every back end does it, so that all receive the same pixels.
        """
        height = len(self.pixels)
        if height < _MIN_SUBSAMPLED_HEIGHT or height < _MIN_SUBSAMPLED_RATIO * input_size:
            return self
        return Frame(self.pixels[::2], self.order)

    def to_rgb(self) -> Pixels:
        """Return the pixels as a contiguous RGB array (height, width, 3), which may share their memory."""
        if self.pixels.ndim == 2 or self.pixels.shape[2] == 1:
            return cv2.cvtColor(self.pixels, cv2.COLOR_GRAY2RGB)
        if self.order == "bgr":
            return cv2.cvtColor(self.pixels, cv2.COLOR_BGR2RGB)
        return np.ascontiguousarray(self.pixels)


def resize(pixels: Pixels, width: int, height: int | None = None) -> Pixels:
    """Return `pixels` resized to `width` x `height` (square by default), without cropping and with antialiasing."""
    for size, interpolation in plan_resize((pixels.shape[1], pixels.shape[0]), (width, height or width)):
        pixels = cv2.resize(pixels, size, interpolation=interpolation)
    return pixels


def plan_resize(source: Size, target: Size) -> list[tuple[Size, int]]:
    """Return the `cv2.resize` steps from `source` to `target`, each as an output size and an interpolation flag.

    This is the only definition of the resize. A GPU's filter weights are derived from it.
    """
    width, height = source
    target_width, target_height = target
    if width < target_width and height < target_height:
        return [(target, cv2.INTER_CUBIC)]
    # OpenCV's area filter is fast only at 2:1, where it equals the bilinear one. Halving leaves a last step under 2:1.
    # A dimension is enlarged only in that step, or a narrow image would use many times its own memory.
    steps = []
    while width // 2 > target_width or height // 2 > target_height:
        width = max(min(target_width, width), width // 2)
        height = max(min(target_height, height), height // 2)
        steps.append(((width, height), cv2.INTER_LINEAR))
    return steps if (width, height) == target else [*steps, (target, cv2.INTER_LINEAR)]
