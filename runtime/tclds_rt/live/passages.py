"""Counts one object's crossings of a line, including those that happen as it enters or leaves the view.

Near the view's edge, an object is truncated or undetected, so its box's center is never seen on both sides of a line.
"""

from typing import NamedTuple

import numpy as np

from tclds_rt.images.boxes import Box
from tclds_rt.live.lines import CrossingDetector, Line
from tclds_rt.live.motion import Trajectory

MAX_EXTRAPOLATED_FRAMES = 2
"""For how many frames a path is extended, before the first detection and after the last one."""
_EDGE_TOLERANCE = 0.25  # A box within this fraction of its size from the view's edge has reached the edge.
_MIN_TRAVEL = 0.5  # In box sizes. Jitter alone must not extend a path.


class View(NamedTuple):
    """The geometry in which crossings are counted."""

    line: Line
    """In pixels."""
    width: int
    height: int
    roi: Box
    """The normalized part of the frame in which objects are detected."""


class PassageCounter:
    """Collects the crossings of the object whose first box is `first_box`.

    `entry_seconds` is how long the object may have been in view before that box.
    """

    def __init__(self, first_box: np.ndarray, entry_seconds: float) -> None:
        self.pending_directions: list[str] = []
        """The directions of the crossings that have not been reported."""
        self._detector = CrossingDetector()
        self._has_position = False
        self._has_travelled = False
        self._first_box = first_box
        self.entry_seconds = entry_seconds

    def add_position(self, trajectory: Trajectory, view: View) -> None:
        """Add the crossings in `view` that the latest box of `trajectory` completes."""
        box = trajectory.box
        if not self._has_position:
            self._has_position = True
            self._add_box(self._detector, Box(*self._first_box.tolist()), view)
        if not self._has_travelled and trajectory.is_moving and _is_beyond_jitter(box, self._first_box):
            self._has_travelled = True
            edge_point = _find_edge_point(self._first_box, -trajectory.velocity * self.entry_seconds, view.roi)
            if edge_point:
                entry_detector = CrossingDetector()
                center = (self._first_box[:2] + self._first_box[2:]) / 2
                self._add_box(entry_detector, edge_point, view)
                self._add_box(entry_detector, Box(*center, *center), view)
        self._add_box(self._detector, Box(*box.tolist()), view)

    def add_exit(self, trajectory: Trajectory, missed_seconds: float, view: View) -> None:
        """Add a crossing between the latest box and the edge of `view`, if `missed_seconds` suffice to reach it."""
        if (
            self._has_travelled
            and trajectory.is_moving
            and (edge_point := _find_edge_point(trajectory.box, trajectory.velocity * missed_seconds, view.roi))
        ):
            self._add_box(self._detector, edge_point, view)

    def _add_box(self, detector: CrossingDetector, box: Box, view: View) -> None:
        if direction := detector.update(box, view.line, view.width, view.height):
            self.pending_directions.append(direction)


def _is_beyond_jitter(box: np.ndarray, other_box: np.ndarray) -> bool:
    distances = abs(box - other_box).reshape(2, 2).max(0)
    return bool((distances > _MIN_TRAVEL * (box[2:] - box[:2])).any())


def _find_edge_point(box: np.ndarray, displacement: np.ndarray, roi: Box) -> Box | None:
    """Return the point, as an empty box, at which the center of `box` leaves `roi` in the direction of `displacement`.

    Return None if `displacement` does not take the box to that edge.
    """
    if not displacement.any():
        return None
    center = (box[:2] + box[2:]) / 2
    distances = abs(np.where(displacement > 0, roi[2:], roi[:2]) - center)
    multiples = np.divide(distances, abs(displacement), out=np.full(2, np.inf), where=displacement != 0)
    axis = multiples.argmin()
    if distances[axis] > abs(displacement[axis]) + (0.5 + _EDGE_TOLERANCE) * (box[2 + axis] - box[axis]):
        return None
    point = center + multiples[axis] * displacement
    return Box(*point, *point)
