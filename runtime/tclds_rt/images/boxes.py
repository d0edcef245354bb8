"""Bounding boxes: validation, coordinate conversion and cropping."""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple, TypeAlias

from tclds_rt.errors import TcldsError

if TYPE_CHECKING:
    from tclds_rt.images.frames import Frame

Corners: TypeAlias = Iterable[Any]
"""A user's left, top, right and bottom: all in pixels, or all in normalized coordinates."""

# Exclusive bounds of normalized coordinates. They are not 0 and 1, because a detector's box may extend past the frame.
_MIN_NORMALIZED = -1
_MAX_NORMALIZED = 2
_MIN_BOX_PIXELS = 2


class Box(NamedTuple):
    """A named tuple of `left`, `top`, `right` and `bottom`. In results, these are normalized coordinates, 0 to 1."""

    left: float
    top: float
    right: float
    bottom: float

    def to_slices(self, height: int, width: int) -> tuple[slice, slice]:
        """Return the row and column slices of this normalized box in a frame of `height` x `width` pixels."""
        return _to_pixel_slice(self.top, self.bottom, height), _to_pixel_slice(self.left, self.right, width)

    def to_frame_coordinates(self, roi: "Box") -> "Box":
        """Return this box, which is normalized relative to `roi`, in the coordinates of the full frame."""
        width = roi.right - roi.left
        height = roi.bottom - roi.top
        return Box(
            roi.left + self.left * width,
            roi.top + self.top * height,
            roi.left + self.right * width,
            roi.top + self.bottom * height,
        )

    def has_min_size(self, height: int, width: int) -> bool:
        """Return whether the box covers two rows and two columns of a `height` x `width` frame, if it has as many."""
        rows, columns = self.to_slices(height, width)
        row_count = rows.stop - rows.start
        column_count = columns.stop - columns.start
        return row_count >= min(_MIN_BOX_PIXELS, height) and column_count >= min(_MIN_BOX_PIXELS, width)


FULL_FRAME_BOX = Box(0, 0, 1, 1)


@dataclass(frozen=True)
class Boxed:
    """An image with its own box, for enrolling several annotated images in one call.

    Args:
        image: A path, a PIL image or a numpy array.
        box: Left, top, right and bottom, in pixels, or in normalized coordinates if all are between -1 and 2.
    """

    image: Any
    box: Corners


def validate_box(corners: Corners) -> Box:
    """Return `corners` as a `Box` in the same units. Raise `TcldsError` unless they are finite and ordered."""
    try:
        box = Box(*map(float, corners))
    except (TypeError, ValueError) as error:
        raise TcldsError(f"{corners!r} is not a box: expected four numbers (left, top, right, bottom)") from error
    if not (all(map(math.isfinite, box)) and box.left < box.right and box.top < box.bottom):
        raise TcldsError(f"{box} is not a box: expected finite left < right and top < bottom, not a width and a height")
    return box


def crop_to_box(frame: "Frame", corners: Corners) -> tuple["Frame", Box]:
    """Return a view of `frame` at `corners`, clipped to the frame, and the normalized box of the view's pixels."""
    box = validate_box(corners)
    height, width = frame.pixels.shape[:2]
    if max(box) >= _MAX_NORMALIZED or min(box) <= _MIN_NORMALIZED:
        box = Box(box.left / width, box.top / height, box.right / width, box.bottom / height)
    if max(box.left, box.top) > 1 or min(box.right, box.bottom) < 0:
        raise TcldsError(f"the box {corners!r} lies outside the frame of {width} x {height} pixels")
    if not box.has_min_size(height, width):
        raise TcldsError(f"the box {corners!r} covers fewer than two rows or columns of the {width} x {height} frame")
    rows, columns = box.to_slices(height, width)
    clipped_box = Box(columns.start / width, rows.start / height, columns.stop / width, rows.stop / height)
    return frame._replace(pixels=frame.pixels[rows, columns]), clipped_box


def _to_pixel_slice(start: float, stop: float, length: int) -> slice:
    """Return the normalized interval from `start` to `stop` as a non-empty slice within `length` pixels."""
    first_index = min(max(round(start * length), 0), length - 1)
    return slice(first_index, min(max(round(stop * length), first_index + 1), length))
