"""A counting line, and the detection of an object that crosses it."""

import math
from collections.abc import Iterable
from typing import Any, NamedTuple

from tclds_rt.errors import TcldsError
from tclds_rt.images.boxes import FULL_FRAME_BOX, Box

# Hysteresis: how far past the line a box's center must be, as a fraction of its size, so that jitter is not counted.
_FIRST_CROSSING_MARGIN = 0.2
_RETURN_CROSSING_MARGIN = 0.5


class Line(NamedTuple):
    """A line segment, with all four coordinates in pixels or all normalized to the frame."""

    x1: float
    y1: float
    x2: float
    y2: float

    def to_pixels(self, width: int, height: int) -> "Line":
        """Return the line in pixels of a `width` x `height` frame."""
        if max(self) < 2 and min(self) > -1:  # The same rule identifies a normalized box.
            return Line(self.x1 * width, self.y1 * height, self.x2 * width, self.y2 * height)
        return self

    def validate(self, width: int, height: int, roi: Box) -> None:
        """Raise `TcldsError` unless the line enters the normalized `roi` of a `width` x `height` frame."""
        line = self.to_pixels(width, height)
        start = 0.0  # The part of the line that is inside `roi`, from 0 to 1 between the endpoints.
        stop = 1.0
        for first, last, low, high in (
            (line.x1 / width, line.x2 / width, roi.left, roi.right),
            (line.y1 / height, line.y2 / height, roi.top, roi.bottom),
        ):
            if first != last:
                bounds = ((low - first) / (last - first), (high - first) / (last - first))
                start = max(start, min(bounds))
                stop = min(stop, max(bounds))
            elif not low < first < high:
                stop = 0
        if start >= stop:
            coordinates = ",".join(f"{coordinate:g}" for coordinate in self)
            region = "the frame" if roi == FULL_FRAME_BOX else "the region of interest in the frame"
            raise TcldsError(f"the line {coordinates} is outside {region} of {width} x {height} pixels, or on its edge")


def parse_line(coordinates: Iterable[Any]) -> Line:
    """Return `coordinates` as a `Line`. Raise `TcldsError` unless they are two distinct, finite points."""
    try:
        line = Line(*map(float, coordinates))
    except (TypeError, ValueError) as error:
        raise TcldsError(f"{coordinates!r} is not a line: expected four numbers, x1, y1, x2 and y2") from error
    if not all(map(math.isfinite, line)) or (line.x1, line.y1) == (line.x2, line.y2):
        raise TcldsError(f"{coordinates!r} is not a line: expected two distinct, finite points, x1, y1 and x2, y2")
    return line


class CrossingDetector:
    """Detects when one object crosses a line segment."""

    def __init__(self) -> None:
        self._side = 0.0
        """The sign of the offset on the object's confirmed side of the line, or 0 before the first update."""
        self._margin = _FIRST_CROSSING_MARGIN
        self._previous_offset = 0.0
        self._previous_position = 0.0
        self._crossed_within_segment = False

    def update(self, box: Box, line: Line, width: int, height: int) -> str | None:
        """Return the direction (left, right, up or down) of the crossing that `box` completes, or None.

        `box` is normalized, and `line` is in pixels of a `width` x `height` frame.
        """
        dx = line.x2 - line.x1
        dy = line.y2 - line.y1
        x = (box.left + box.right) / 2 * width - line.x1
        y = (box.top + box.bottom) / 2 * height - line.y1
        offset = x * dy - y * dx  # The signed distance from the line, times the line's length.
        position = (x * dx + y * dy) / (dx**2 + dy**2)  # From 0 to 1 between the endpoints.
        if not self._side:
            self._side = math.copysign(1, offset)
        elif self._previous_offset * self._side >= 0 > offset * self._side:
            step = (position - self._previous_position) * self._previous_offset / (self._previous_offset - offset)
            self._crossed_within_segment = 0 <= self._previous_position + step <= 1
        self._previous_offset = offset
        self._previous_position = position

        box_extent = (box.right - box.left) * width * abs(dy) + (box.bottom - box.top) * height * abs(dx)
        if offset * self._side >= -self._margin * box_extent:
            return None
        self._side = -self._side
        if not self._crossed_within_segment:
            return None
        self._margin = _RETURN_CROSSING_MARGIN
        if abs(dy) >= abs(dx):
            return "right" if self._side * dy > 0 else "left"
        return "up" if self._side * dx > 0 else "down"
