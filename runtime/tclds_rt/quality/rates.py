"""Confidence bounds on rates, average precision, and the threshold for a target false-accept rate."""

import math

import numpy as np

from tclds_rt.errors import TcldsError

_SIGNIFICANCE_LEVEL = 0.05  # Each bound holds with 95% confidence.
_BISECTION_STEPS = 30
_ROUNDING_EPSILON = 1e-9
_THRESHOLD_DIGITS = range(2, 9)  # A chosen threshold has the fewest decimal digits that keep it near its exact value.


def compute_upper_bound(count: int, total: int) -> float:
    """Return the one-sided Clopper-Pearson upper bound, 0 to 1, on the rate of `count` events in `total` trials."""
    if count >= total:
        return 1.0
    counts = np.arange(count + 1)
    log_binomials = np.concatenate([[0], np.cumsum(np.log((total - counts[:-1]) / counts[1:]))])
    low = count / total
    high = 1.0
    for _ in range(_BISECTION_STEPS):
        rate = (low + high) / 2
        probability = np.exp(log_binomials + counts * math.log(rate) + (total - counts) * math.log1p(-rate)).sum()
        if probability > _SIGNIFICANCE_LEVEL:
            low = rate
        else:
            high = rate
    return high


def compute_lower_bound(count: int, total: int) -> float:
    """Return the one-sided Clopper-Pearson lower bound, 0 to 1, on the rate of `count` events in `total` trials."""
    return 1 - compute_upper_bound(total - count, total)


def compute_min_sample_count(rate: float) -> int:
    """Return the number of samples without a false accept that brings the upper bound down to `rate`."""
    return math.ceil(math.log(_SIGNIFICANCE_LEVEL) / math.log1p(-rate))


def compute_average_precision(is_correct: np.ndarray, object_count: int) -> float:
    """Return the area under the precision envelope (Pascal VOC 2010), 0 to 1, for `object_count` true objects.

    `is_correct` has one flag for each detection, in order of descending confidence.
    """
    precision = np.cumsum(is_correct) / np.arange(1, len(is_correct) + 1)
    envelope = np.maximum.accumulate(precision[::-1])[::-1]
    return float(envelope[is_correct].sum() / object_count)


def choose_threshold(
    false_confidences: np.ndarray, correct_confidences: np.ndarray, target_rate: float, current_threshold: float
) -> float:
    """Return the threshold with the highest recall whose expected false-accept rate is at most `target_rate`.

    Args:
        false_confidences: For each image that can have a false accept, its highest false confidence, or 0.
        correct_confidences: The confidences of the correct predictions.
        target_rate: The probability, 0 to 1, of a false accept on a new image.
        current_threshold: The minimum result if there are too few `false_confidences` for `target_rate`.
    """
    # A new image has any of n + 1 ranks with equal probability, so it counts as one of the allowed false accepts.
    allowed_count = math.floor(target_rate * (len(false_confidences) + 1) + _ROUNDING_EPSILON) - 1
    rejected_rank = min(max(allowed_count, 0), len(false_confidences) - 1)
    highest_rejected = float(np.sort(false_confidences)[::-1][rejected_rank])
    if allowed_count < 0 and highest_rejected < current_threshold:
        return current_threshold
    if highest_rejected >= 1:
        raise TcldsError(
            f"no threshold gives a false-accept rate of {target_rate}, because too many false accepts have a "
            "confidence of 1: check their labels, or enroll them with `tclds-rt enroll --background`"
        )
    # The midpoint to the next correct prediction loses no recall, and tolerates another back end's rounding errors.
    gap = float(correct_confidences[correct_confidences > highest_rejected].min(initial=1)) - highest_rejected
    midpoint = highest_rejected + gap / 2
    candidates = (round(midpoint, digits) for digits in _THRESHOLD_DIGITS)
    return next((candidate for candidate in candidates if abs(candidate - midpoint) < gap / 4), midpoint)
