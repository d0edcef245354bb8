"""Judges a source's frame intervals for the tracker, and warns when they are too long to associate detections."""

import logging
import math
import statistics
from collections import deque
from collections.abc import Sequence

_MIN_OUTAGE_SECONDS = 5.0
_MIN_OUTAGE_INTERVAL_RATIO = 4  # An outage is also this many times longer than every recent interval.
_INTERVAL_HISTORY_LENGTH = 8
# The failure score is a decaying count of the frames in which association fails.
_FAILURE_SCORE_DECAY = 0.95
_MAX_FAILURE_SCORE = 4
_FULL_WEIGHT_INTERVAL_SECONDS = 0.5  # At shorter intervals, an unassociated box is more likely a false positive.
_MAX_STEP = 0.25  # As a fraction of the view. A faster object is in so few frames that one miss loses it.
_MAX_FRAME_WEIGHT = 1.5
_SUCCESS_WEIGHT = 0.5

log = logging.getLogger(__name__)


class FrameRateMonitor:
    """Tells an outage from a low frame rate. Its warnings name `source_name`."""

    def __init__(self, source_name: str) -> None:
        self._source_name = source_name
        self._intervals: deque[float] = deque(maxlen=_INTERVAL_HISTORY_LENGTH)
        self._failure_score = 0.0
        self._has_warned = False

    def add_interval(self, seconds: float) -> bool:
        """Record that a frame came `seconds` after the previous one, and return whether that was an outage."""
        is_outage = seconds < 0 or (
            seconds > _MIN_OUTAGE_SECONDS
            and seconds > _MIN_OUTAGE_INTERVAL_RATIO * max(self._intervals, default=math.inf)
        )
        self._intervals.append(seconds)
        return is_outage

    def warn_of_outage(self) -> None:
        """Log that the latest interval ended the tracks."""
        log.warning(
            "%s gave no frame for %.1f s, so its tracks ended, and crossings in that time are not counted",
            self._source_name,
            abs(self._intervals[-1]),
        )

    def add_associations(self, box_count: int, predicted_count: int, steps: Sequence[float]) -> None:
        """Record that `predicted_count` of a frame's `box_count` boxes continued a track, and warn once if few do.

        `steps` has the distance, as a fraction of the view, that each moving one of those covered.
        """
        if self._has_warned or not self._intervals:
            return
        self._failure_score *= _FAILURE_SCORE_DECAY
        if steps and statistics.median(steps) > _MAX_STEP:
            self._failure_score += _MAX_FRAME_WEIGHT
        elif (excess_count := box_count - predicted_count - len(steps)) > 0:  # Stationary objects do not offset it.
            weight = min(self._intervals[-1] / _FULL_WEIGHT_INTERVAL_SECONDS, 1)
            self._failure_score += min(weight * excess_count, _MAX_FRAME_WEIGHT)
        elif predicted_count:
            self._failure_score = max(self._failure_score - _SUCCESS_WEIGHT, 0)
        if self._failure_score >= _MAX_FAILURE_SCORE:
            self._has_warned = True
            log.warning(
                "The frame rate of %s is too low to track its objects, so ids and counts are unreliable. With results "
                "%.2g s apart, an object moves too far: it should be detected in at least four frames",
                self._source_name,
                self._intervals[-1],
            )
