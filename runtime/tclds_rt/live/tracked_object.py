"""The state of one tracked object: its trajectory, its label, and the evidence that its detections are one object."""

import copy

import numpy as np

from tclds_rt.live.motion import Trajectory, is_occlusion_over_limit
from tclds_rt.live.passages import PassageCounter
from tclds_rt.live.tracks import Track
from tclds_rt.tasks.detection.result import Detection

_MAX_COUNTED_CONSECUTIVE_MISSES = 3  # A longer run of misses is an occlusion, and is not penalized further.
_MAX_MISSES_PER_HIT = 2
_UNCOUNTED_HITS = 2  # This many detections with a miss between them may be unrelated false positives.
# A jump that no steady motion follows is accepted after the object was seen in this many frames, and for this long.
_JUMP_CONFIRMATION_FRAMES = 3
_JUMP_CONFIRMATION_SECONDS = 0.3


class TrackedObject:
    """One object, first detected at the normalized `box` at `timestamp`.

    A jump, which is a box that the object's motion does not predict, may be another object or a false positive. The
    object's previous state is therefore saved, and its crossings are withheld, until later frames confirm the jump.
    """

    def __init__(self, track_id: int, box: np.ndarray, timestamp: float, entry_seconds: float) -> None:
        self.track_id = track_id
        self.trajectory = Trajectory(box, timestamp)
        self.counter = PassageCounter(box, entry_seconds)
        self.label_votes: dict[str, tuple[float, int]] = {}
        """The sum of confidences and the frame count of each label."""
        self.label = ""
        self.hit_count = 0
        self.miss_count = 0
        self.consecutive_miss_count = 0
        self.missed_seconds = 0.0
        self.was_predicted = False
        """Whether the latest detection followed directly from the previous one, in position and in label."""
        self.before_jump: TrackedObject | None = None
        """The object's state before a jump that is not yet confirmed."""
        self._jump_timestamp = 0.0
        self._frames_since_jump = 0

    @property
    def is_confirmed(self) -> bool:
        """False during an unconfirmed jump, and for an unknown object that is occasionally detected as a class."""
        return not self.before_jump and self.miss_count <= _MAX_MISSES_PER_HIT * (self.hit_count - _UNCOUNTED_HITS)

    @property
    def is_established(self) -> bool:
        """Whether more than one detection shows that the object exists."""
        return self.hit_count > 1

    @property
    def has_ended(self) -> bool:
        """Whether the object has been missed for too long. The limit is shorter after a single detection."""
        if not self.is_established and self.consecutive_miss_count > _MAX_COUNTED_CONSECUTIVE_MISSES:
            return True
        return is_occlusion_over_limit(self.missed_seconds, self.consecutive_miss_count)

    def can_match(self, label: str, box: np.ndarray, timestamp: float, flow: np.ndarray | None) -> bool:
        """Return whether a detection with `label` and `box` at `timestamp` may continue the track.

        `flow` is the typical velocity of moving objects, or None. A jump that it does not explain needs the same label
        and, unless the track is reliable, no missed frame.
        """
        is_reliable = self.is_established and not self.before_jump
        return (
            (label == self.label and (is_reliable or not self.consecutive_miss_count))
            or self.trajectory.is_consistent(box, timestamp, flow)
            or not self.trajectory.is_jump(box, timestamp, flow)
        )

    def move_to(self, label: str, box: np.ndarray, timestamp: float, flow: np.ndarray | None) -> None:
        """Extend the track to a detection with `label` and `box` at `timestamp`. `flow` is as for `can_match`."""
        trajectory = self.trajectory
        is_jump = trajectory.is_jump(box, timestamp, flow)
        self.was_predicted = not (is_jump or self.consecutive_miss_count) and label == self.label
        if self.before_jump and self.is_in_steady_motion(box, timestamp):
            self.before_jump = None
        elif self.before_jump:
            if self._frames_since_jump == 1 and not self.before_jump.is_established:
                # One box before the jump may have been a false positive, so the path starts after it.
                self.counter = PassageCounter(trajectory.box, self.counter.entry_seconds)
            if self.before_jump.is_established or not is_jump:
                self._count_frame_after_jump(timestamp)
        elif is_jump:
            self.before_jump = copy.deepcopy(self)
            self._jump_timestamp = timestamp
            self._frames_since_jump = 1
        trajectory.add_box(box, timestamp)

    def is_in_steady_motion(self, box: np.ndarray, timestamp: float) -> bool:
        """Return whether `box` at `timestamp` fits the object's velocity, and does not fit a stationary object."""
        trajectory = self.trajectory
        return trajectory.is_consistent(box, timestamp, trajectory.velocity) and not trajectory.is_consistent(
            box, timestamp, np.zeros(2)
        )

    def repeat_frame(self, timestamp: float) -> None:
        """Record that the scene at `timestamp` is unchanged."""
        if self.consecutive_miss_count:
            self.trajectory.missed_frame_count += 1
        else:
            self.trajectory.timestamp = timestamp
            if self.before_jump:
                self._count_frame_after_jump(timestamp)

    def add_miss(self, elapsed_seconds: float) -> None:
        """Record a frame without a detection, `elapsed_seconds` after the previous frame."""
        self.consecutive_miss_count += 1
        self.missed_seconds += elapsed_seconds
        self.trajectory.missed_frame_count += 1

    def add_detection(self, detection: Detection) -> Track:
        """Count `detection` as a vote for its label, and return the track with the leading label."""
        confidence_sum, frame_count = self.label_votes.get(detection.label, (0, 0))
        self.label_votes[detection.label] = confidence_sum + detection.confidence, frame_count + 1
        self.label = max(self.label_votes, key=self.label_votes.__getitem__)
        self.hit_count += 1
        self.miss_count += min(self.consecutive_miss_count, _MAX_COUNTED_CONSECUTIVE_MISSES)
        self.consecutive_miss_count = 0
        self.missed_seconds = 0
        confidence_sum, frame_count = self.label_votes[self.label]
        return Track(self.label, confidence_sum / frame_count, detection.box, self.track_id)

    def _count_frame_after_jump(self, timestamp: float) -> None:
        self._frames_since_jump += 1
        if (
            self._frames_since_jump >= _JUMP_CONFIRMATION_FRAMES
            and timestamp - self._jump_timestamp >= _JUMP_CONFIRMATION_SECONDS
        ):
            self.before_jump = None
