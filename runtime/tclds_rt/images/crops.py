"""A backbone's input described as regions of a frame, so that either the host or a GPU can crop and resize them."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple, TypeAlias

import numpy as np

from tclds_rt.images.frames import Frame, Pixels, Size, cv2, resize
from tclds_rt.images.views import View

PixelBox: TypeAlias = tuple[int, int, int, int]
"""Left, top, right and bottom in pixels. Outside the frame, its border is replicated."""


class Crops(NamedTuple):
    """Regions of `frame`, each to be resized to `size` and converted to RGB."""

    frame: Frame
    boxes: tuple[PixelBox, ...]
    size: Size
    frame_token: object
    """Identifies the frame's content, so that a GPU uploads it once for several passes."""

    @classmethod
    def from_frame(cls, frame: Frame, size: Size) -> "Crops":
        """Return one crop that covers `frame`, to be resized to `size`."""
        height, width = frame.pixels.shape[:2]
        return cls(frame, ((0, 0, width, height),), size, object())

    def select_view(self, view: View) -> "Crops":
        """Return one crop of the same frame and size, at `view`, which must not be mirrored."""
        rows, columns = view.to_slices(*self.frame.pixels.shape[:2])
        return self._replace(boxes=((columns.start, rows.start, columns.stop, rows.stop),))

    def select_regions(self, regions: np.ndarray, size: Size) -> "Crops":
        """Return crops of the same frame at `regions` (n, 4), in normalized coordinates, resized to `size`."""
        height, width = self.frame.pixels.shape[:2]
        corners = np.rint(regions * (width, height, width, height)).astype(int).tolist()
        boxes = tuple((left, top, max(right, left + 1), max(bottom, top + 1)) for left, top, right, bottom in corners)
        return self._replace(boxes=boxes, size=size)

    def resize_on_host(self) -> list[Pixels]:
        """Return each crop as RGB pixels."""
        pixels, order = self.frame
        return [Frame(resize(_crop_with_padding(pixels, box), *self.size), order).to_rgb() for box in self.boxes]


NetworkInput: TypeAlias = Pixels | Crops
"""An array in the backbone's input shape, or the crops to build one from."""


@dataclass(frozen=True)
class Preprocessor:
    """Builds the input of a backbone that takes one RGB image (side, side, 3).

    `hash_device_graph` hashes this object's `repr`, so renaming the class or a field invalidates cached engines.
    """

    side: int
    """The maximum width and height of a resized crop, in pixels."""
    crop_count: int = 1
    """The number of crops in one input."""

    def crop_frame(self, frame: Frame) -> Crops:
        """Return the crops that cover all of `frame`."""
        return Crops.from_frame(frame.subsample_rows(self.side), (self.side, self.side))

    def pack_crops(self, crops: Sequence[Pixels]) -> Pixels:
        """Return resized `crops` in the backbone's input shape."""
        return crops[0]

    def prepare_on_host(self, network_input: NetworkInput) -> Pixels:
        """Return `network_input` in the backbone's input shape."""
        return self.pack_crops(network_input.resize_on_host()) if isinstance(network_input, Crops) else network_input


def _crop_with_padding(pixels: Pixels, box: PixelBox) -> Pixels:
    height, width = pixels.shape[:2]
    left, top, right, bottom = box
    first_column = min(max(left, 0), width - 1)
    first_row = min(max(top, 0), height - 1)
    crop = pixels[first_row : max(bottom, first_row + 1), first_column : max(right, first_column + 1)]
    padding = (max(-top, 0), max(bottom - height, 0), max(-left, 0), max(right - width, 0))
    return cv2.copyMakeBorder(crop, *padding, cv2.BORDER_REPLICATE | cv2.BORDER_ISOLATED) if any(padding) else crop
