import numpy as np
import pytest

from tclds_rt.live.smoothing import Smoother
from tclds_rt.recognition.task import DEFAULT_THRESHOLD
from tclds_rt.tasks.classification.attribution import Attribution
from tclds_rt.tasks.classification.prediction import Prediction
from tclds_rt.tasks.classification.result import build_result

# The probabilities of class A, class B and optionally the background.
CLASS_A = (0.99, 0, 0)
CLASS_B = (0, 0.99, 0)
UNKNOWN = (0.02, 0.02, 0)
EMPTY = (0, 0, 0.99)


def smooth_results(probabilities, period_seconds=1 / 30, threshold=DEFAULT_THRESHOLD):
    """Return the smoothed result for each row of `probabilities`."""
    results = []
    for row in np.array(probabilities).tolist():
        candidates = sorted(enumerate(row[:2]), key=lambda pair: -pair[1])
        background = sum(row[2:])
        prediction = Prediction(candidates, background, background > max(row[:2]), Attribution(None, None, None))
        results.append(build_result(prediction, "AB", threshold, None))
    smoother = Smoother()
    return [smoother.update(result, index * period_seconds) for index, result in enumerate(results)]


def smooth_labels(probabilities, **options):
    """Return one character for each row of `probabilities`: its smoothed label, or "-" for unknown."""
    return "".join(result.label or "-" for result in smooth_results(probabilities, **options))


def test_label_changes_after_two_frames_but_not_one():
    frames = [{"A": CLASS_A, "B": CLASS_B, "-": UNKNOWN}[label] for label in "ABAA-AABBB--"]
    assert smooth_labels(frames) == "AAAAAAAABBB-"


def test_time_gap_resets_smoother():
    assert smooth_labels([CLASS_A, CLASS_B, CLASS_A], period_seconds=5) == "ABA"


def test_near_tie_does_not_flicker():
    noise = np.random.default_rng(0).normal(0, 0.03, 60)
    for probabilities in (np.c_[0.45 + noise, 0.45 - noise], np.c_[0.5 + noise, 0 * noise]):
        assert len(set(smooth_labels(probabilities))) == 1


def test_persistent_small_margin_changes_label():
    assert smooth_labels([(0.9, 0)] + [(0.4, 0.55)] * 8).endswith("BB")


@pytest.fixture
def drop_below_threshold():
    return [(0.97, 0)] * 3 + [(0.77, 0)] * 30


def test_label_below_threshold_expires(drop_below_threshold):
    assert smooth_labels(drop_below_threshold, threshold=0.8) == "A" * 10 + "-" * 23
    assert smooth_labels(drop_below_threshold, period_seconds=0.6, threshold=0.8) == "A" * 4 + "-" * 29


def test_stable_label_has_current_confidence(drop_below_threshold):
    assert {result.confidence for result in smooth_results(drop_below_threshold, threshold=0.8)[4:]} == {0.77}


def test_stable_label_is_first_candidate():
    result = smooth_results([(0.5, 0.4), (0.44, 0.46), (0.43, 0.47)])[-1]
    assert (result.label, result.confidence) == ("A", 0.43)
    assert [candidate.label for candidate in result.candidates] == ["A", "B"]


def test_empty_flag_is_smoothed():
    frames = [EMPTY, UNKNOWN, EMPTY, CLASS_A, EMPTY, EMPTY, EMPTY, UNKNOWN, UNKNOWN, UNKNOWN, EMPTY, UNKNOWN]
    assert [result.empty for result in smooth_results(frames)] == [True] * 9 + [False] * 3
