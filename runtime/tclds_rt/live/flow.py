"""Estimates the flow: the typical velocity of a source's moving objects, such as the speed of a conveyor.

At a low frame rate, the nearest box is often another object, so velocities from tracks can be consistently wrong.
All pairs of boxes in consecutive frames therefore vote: only the true velocity recurs for every object and frame.
"""

from collections import deque
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from tclds_rt.tasks.detection.result import Detection

# The tracks' velocities enter an exponential moving average.
_TIME_CONSTANT_SECONDS = 1.0
_MAX_UPDATE_WEIGHT = 0.5
_VOTING_FRAME_COUNT = 6
_MAX_VOTING_BOXES = 12  # For each frame. The cost grows with the fourth power of this.
_MIN_VOTING_DISPLACEMENT = 0.5  # In box sizes. A nearer pair is associated correctly without the flow.
_VOTE_STD = 0.15  # In box sizes.
_MIN_VOTE_MARGIN = 1.5  # By how many votes a velocity must exceed the current flow to replace it.
_MIN_VOTE_RATIO = 1.5


class _BoxPairs(NamedTuple):
    """The pairs of boxes with equal labels in two consecutive frames. Each field has the shape (pairs, 2)."""

    velocities: np.ndarray
    sizes_per_second: np.ndarray
    """The box's size divided by the frame interval."""


class FlowEstimator:
    """Averages the velocities of the tracks, and lets the boxes of recent frames overrule that average."""

    def __init__(self) -> None:
        self.velocity: np.ndarray | None = None
        """In normalized coordinates per second, or None if no object has moved."""
        self._frame_pairs: deque[tuple[Sequence[Detection], Sequence[Detection], float]] = deque(
            maxlen=_VOTING_FRAME_COUNT
        )

    def add_velocities(self, velocities: Sequence[np.ndarray], elapsed_seconds: float) -> None:
        """Average in the `velocities` of the moving objects in a frame, `elapsed_seconds` after the previous one."""
        if velocities:
            median = np.median(velocities, 0)
            weight = min(elapsed_seconds / _TIME_CONSTANT_SECONDS, _MAX_UPDATE_WEIGHT)
            self.velocity = median if self.velocity is None else self.velocity + weight * (median - self.velocity)

    def add_frame(self, previous: Sequence[Detection], current: Sequence[Detection], elapsed_seconds: float) -> None:
        """Store the detections of two frames that are `elapsed_seconds` apart, for `correct_by_vote`."""
        if previous and current and elapsed_seconds > 0:
            self._frame_pairs.append((previous[:_MAX_VOTING_BOXES], current[:_MAX_VOTING_BOXES], elapsed_seconds))

    def correct_by_vote(self) -> np.ndarray | None:
        """Adopt and return a velocity that fits clearly more pairs of recent boxes than the flow, or return None."""
        if not self._frame_pairs:
            return None
        frames = [_pair_boxes(*frame_pair) for frame_pair in self._frame_pairs]
        latest = frames[-1]
        candidates = latest.velocities[
            (abs(latest.velocities) > _MIN_VOTING_DISPLACEMENT * latest.sizes_per_second).any(1)
        ]
        if not len(candidates):
            return None
        velocities, sizes_per_second = map(np.concatenate, zip(*frames, strict=True))
        candidates = np.vstack([np.zeros(2) if self.velocity is None else self.velocity, candidates])
        errors = (velocities - candidates[:, None]) / (_VOTE_STD * sizes_per_second)
        votes = np.exp(-(errors**2).sum(-1) / 2)  # (candidates, pairs)
        current_score, *_ = scores = votes.sum(1)
        best = scores.argmax()
        if scores[best] < max(current_score + _MIN_VOTE_MARGIN, current_score * _MIN_VOTE_RATIO):
            return None
        self.velocity = np.average(velocities, 0, votes[best])
        return self.velocity


def _pair_boxes(previous: Sequence[Detection], current: Sequence[Detection], elapsed_seconds: float) -> _BoxPairs:
    pairs = [(first.box, second.box) for first in previous for second in current if first.label == second.label]
    corners = np.reshape(pairs, (-1, 2, 2, 2)) / elapsed_seconds  # (pairs, frames, corners, axes)
    centers = corners.mean(2)
    return _BoxPairs(centers[:, 1] - centers[:, 0], (corners[:, :, 1] - corners[:, :, 0]).max(1))
