"""The tracker's motion model: a Gaussian mixture over an object's displacement since its last detection.

At a few frames per second, an object's consecutive boxes do not overlap, so IoU cannot associate them.
Boxes are (left, top, right, bottom) in normalized coordinates, and velocities are in those coordinates per second.
"""

from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np


@dataclass(frozen=True)
class MotionConfig:
    max_occlusion_seconds: float = 3.0
    """How long an object can go undetected and still be extrapolated."""
    max_occlusion_frames: int = 4
    """The same limit in frames, which applies if it is the longer one."""
    velocity_window_seconds: float = 0.3
    """The interval over which velocity is measured. Over a shorter one, box jitter dominates."""
    min_velocity_window_seconds: float = velocity_window_seconds / 3
    """The shortest interval that gives a new object its first velocity estimate."""
    max_history_length: int = 64
    """The maximum number of positions stored for the velocity estimate."""
    border_margin: float = 0.01
    """A box edge within this distance of the frame's border may be truncated. Also the minimum box size."""
    truncated_edge_weight: float = 1e-6
    """The weight of such an edge in the displacement, where other edges have weight 1."""
    min_moving_speed: float = 0.5
    """The speed, in box sizes per second, above which an object is moving."""
    min_moving_displacement: float = 0.3
    """The displacement, in box sizes, that is more than jitter, and shows motion over an interval of any length."""
    jump_size_tolerance: float = 0.5
    """A box is a jump if it misses its predicted position by this fraction of its size, plus the next tolerance."""
    jump_displacement_tolerance: float = 0.3
    """A fraction of the predicted displacement."""
    jitter_std: float = 0.15
    """The standard deviation of a box's position, as a fraction of its size."""
    longitudinal_std: float = 0.25
    """The standard deviation on each axis, as a fraction of the predicted displacement on that axis."""
    isotropic_std: float = 0.05
    """The standard deviation in every direction, as a fraction of the predicted distance."""
    random_walk_std_per_second: float = 0.6
    """The growth of the standard deviation under the random-walk hypothesis."""
    min_random_walk_std: float = 0.06
    """That standard deviation at a high frame rate."""
    max_random_walk_std: float = 0.25
    """The limit of that standard deviation."""
    log_size_scale: float = 0.35
    """The scale of the Cauchy kernel on the logarithm of the ratio of two box sizes."""


class _Hypothesis(NamedTuple):
    """One mixture component: a motion since the last detection, and its prior probability in each object state."""

    velocity_weight: float = 0
    """The multiple of the object's own velocity."""
    flow_weight: float = 0
    """The multiple of the typical velocity of the moving objects."""
    random_walk_weight: float = 0
    """1 if the direction of motion is unknown."""
    prior_moving: float = 0
    prior_stationary: float = 0
    prior_new: float = 0
    """For an object without a velocity estimate."""
    prior_new_without_flow: float = 0
    """For such an object, before any object has moved."""
    prior_lost: float = 0
    """For an object that has been missed for too long to be extrapolated."""


MOTION_CONFIG = MotionConfig()
_HYPOTHESES = (
    _Hypothesis(velocity_weight=1, prior_moving=0.7),
    _Hypothesis(velocity_weight=0.5, prior_moving=0.07),
    _Hypothesis(velocity_weight=1.5, prior_moving=0.05),
    _Hypothesis(prior_moving=0.05, prior_stationary=0.4, prior_new=0.15, prior_new_without_flow=0.1, prior_lost=1),
    _Hypothesis(flow_weight=1, prior_moving=0.09, prior_stationary=0.35, prior_new=0.6),
    _Hypothesis(flow_weight=0.5, prior_moving=0.03, prior_stationary=0.2, prior_new=0.1),
    _Hypothesis(
        random_walk_weight=1, prior_moving=0.01, prior_stationary=0.05, prior_new=0.15, prior_new_without_flow=0.9
    ),
)
_COLUMNS = dict(zip(_Hypothesis._fields, np.array(_HYPOTHESES).T, strict=True))
"""Each field of `_HYPOTHESES` as an array of shape (hypotheses,)."""


class _TimedPosition(NamedTuple):
    timestamp: float
    position: np.ndarray


class Trajectory:
    """An object's latest box, and its velocity over its recent boxes."""

    def __init__(self, box: np.ndarray, timestamp: float) -> None:
        self.box = box
        self.timestamp = timestamp
        """When the object was last observed."""
        self.velocity = np.zeros(2)
        self.has_velocity = False
        self.is_moving = False
        self.missed_frame_count = 0
        """The frames since then, including unchanged ones."""
        self._history = deque([_TimedPosition(timestamp, np.zeros(2))], maxlen=MOTION_CONFIG.max_history_length)

    def add_box(self, box: np.ndarray, timestamp: float) -> None:
        """Record that the object was at `box` at `timestamp`, in seconds, and update its velocity."""
        config = MOTION_CONFIG
        # An edge that the frame truncates stays in place while the object moves.
        is_truncated = np.maximum(abs(box - 0.5), abs(self.box - 0.5)) > 0.5 - config.border_margin
        weights = np.where(is_truncated, config.truncated_edge_weight, 1).reshape(2, 2)
        position = self._history[-1].position + (weights * (box - self.box).reshape(2, 2)).sum(0) / weights.sum(0)
        if is_occlusion_over_limit(timestamp - self.timestamp, self.missed_frame_count):
            self._history.clear()  # The scene stood still meanwhile, so the velocity from before it still applies.
        self.box = box
        self.timestamp = timestamp
        self.missed_frame_count = 0
        self._history.append(_TimedPosition(timestamp, position))
        while len(self._history) > 1 and timestamp - self._history[1].timestamp >= config.velocity_window_seconds:
            self._history.popleft()
        oldest = self._history[0]
        elapsed_seconds = timestamp - oldest.timestamp
        displacement = position - oldest.position
        relative_displacement = (abs(displacement) / _compute_sizes(box[None])).max()
        is_fast = elapsed_seconds > 0 and relative_displacement > config.min_moving_displacement
        if is_fast or elapsed_seconds >= config.min_velocity_window_seconds:
            self.velocity = displacement / elapsed_seconds
            self.has_velocity = True
            self.is_moving = bool(is_fast or relative_displacement > config.min_moving_speed * elapsed_seconds)

    def discard_velocity_unlike(self, flow: np.ndarray) -> None:
        """Forget a moving object's velocity if it is far from `flow`: it may have been measured between two objects."""
        tolerance = MOTION_CONFIG.jump_displacement_tolerance * np.linalg.norm(flow)
        if self.is_moving and np.linalg.norm(self.velocity - flow) > tolerance:
            self.velocity = np.zeros(2)
            self.has_velocity = False
            self.is_moving = False
            self._history = deque([self._history[-1]], maxlen=MOTION_CONFIG.max_history_length)

    def is_consistent(self, box: np.ndarray, timestamp: float, velocity: np.ndarray | None) -> bool:
        """Return whether the object reaches about `box` at `timestamp` if it moves at `velocity`, which may be None."""
        if velocity is None:
            return False
        config = MOTION_CONFIG
        previous = self.box.tolist()  # For two axes, Python's arithmetic is several times faster than numpy's.
        current = box.tolist()
        for start, speed in enumerate(velocity):
            stop = start + 2
            predicted = float(speed) * (timestamp - self.timestamp)
            size = max(current[stop] - current[start], previous[stop] - previous[start])
            # One edge of a truncated box is enough.
            error = min(abs(current[edge] - previous[edge] - predicted) for edge in (start, stop))
            if error > config.jump_size_tolerance * size + config.jump_displacement_tolerance * abs(predicted):
                return False
        return True

    def is_jump(self, box: np.ndarray, timestamp: float, flow: np.ndarray | None) -> bool:
        """Return whether the object reaches `box` at `timestamp` neither by keeping its velocity nor by stopping.

        An object without a velocity estimate is assumed to have the velocity `flow`.
        """
        velocities = (self.velocity if self.has_velocity else flow, np.zeros(2))
        return not any(self.is_consistent(box, timestamp, velocity) for velocity in velocities)


def is_occlusion_over_limit(seconds: float, frame_count: int) -> bool:
    """Return whether an object that was missed for `seconds` and `frame_count` frames is past extrapolation."""
    return seconds > MOTION_CONFIG.max_occlusion_seconds and frame_count > MOTION_CONFIG.max_occlusion_frames


def compute_densities(
    trajectories: Sequence[Trajectory], flow: np.ndarray | None, boxes: np.ndarray, timestamp: float
) -> np.ndarray:
    """Return the probability density of each of `boxes` as the continuation of each of `trajectories` at `timestamp`.

    The shape is (trajectories, boxes). `flow` is the typical velocity of moving objects, or None if none has moved.
    """
    config = MOTION_CONFIG
    previous_boxes = np.array([trajectory.box for trajectory in trajectories])
    elapsed_seconds = np.array([timestamp - trajectory.timestamp for trajectory in trajectories])[:, None, None]
    velocities = np.array([trajectory.velocity for trajectory in trajectories])[:, None]
    priors = np.array([_get_priors(trajectory, flow, timestamp) for trajectory in trajectories])
    previous_sizes = _compute_sizes(previous_boxes)[:, None]
    sizes = _compute_sizes(boxes)

    predicted_displacements = elapsed_seconds * (  # (trajectories, hypotheses, 2)
        _COLUMNS["velocity_weight"][:, None] * velocities
        + _COLUMNS["flow_weight"][:, None] * (0 if flow is None else flow)
    )
    random_walk_std = (config.random_walk_std_per_second * elapsed_seconds).clip(
        config.min_random_walk_std, config.max_random_walk_std
    )
    variances = (
        (config.jitter_std * previous_sizes) ** 2
        + (config.longitudinal_std * predicted_displacements) ** 2
        + config.isotropic_std**2 * (predicted_displacements**2).sum(-1, keepdims=True)
        + _COLUMNS["random_walk_weight"][:, None] * random_walk_std**2
    )[:, None]

    displacements = _compute_centers(boxes) - _compute_centers(previous_boxes)[:, None]  # (trajectories, boxes, 2)
    # A partly occluded box keeps one edge, so its center moves by half of the change in size.
    tolerances = abs(sizes - previous_sizes)[:, :, None] / 2
    errors = (abs(displacements[:, :, None] - predicted_displacements[:, None]) - tolerances).clip(0)
    densities = np.exp(-(errors**2 / variances).sum(-1) / 2) / (2 * np.pi * np.sqrt(variances.prod(-1)))
    size_similarities = 1 / (1 + (np.log(sizes / previous_sizes) / config.log_size_scale) ** 2).prod(-1)
    return (densities * priors[:, None]).sum(-1) * np.sqrt(size_similarities)


def _compute_sizes(boxes: np.ndarray) -> np.ndarray:
    return (boxes[:, 2:] - boxes[:, :2]).clip(MOTION_CONFIG.border_margin)


def _compute_centers(boxes: np.ndarray) -> np.ndarray:
    return (boxes[:, :2] + boxes[:, 2:]) / 2


def _get_priors(trajectory: Trajectory, flow: np.ndarray | None, timestamp: float) -> np.ndarray:
    if is_occlusion_over_limit(timestamp - trajectory.timestamp, trajectory.missed_frame_count):
        return _COLUMNS["prior_lost"]
    if not trajectory.has_velocity:
        return _COLUMNS["prior_new_without_flow" if flow is None else "prior_new"]
    return _COLUMNS["prior_moving" if trajectory.is_moving else "prior_stationary"]
