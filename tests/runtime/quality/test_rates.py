"""Confidence bounds, average precision and threshold selection."""

import numpy as np
import pytest
from scipy import stats

from tclds_rt import TcldsError
from tclds_rt.quality.rates import (
    choose_threshold,
    compute_average_precision,
    compute_lower_bound,
    compute_min_sample_count,
    compute_upper_bound,
)


@pytest.mark.parametrize(("count", "total"), [(0, 1), (0, 59), (3, 40), (40, 40), (9_000, 100_000)])
def test_bounds_match_exact_binomial_test(count, total):
    expected_lower = stats.binomtest(count, total, alternative="greater").proportion_ci().low
    expected_upper = stats.binomtest(count, total, alternative="less").proportion_ci().high
    assert compute_lower_bound(count, total) == pytest.approx(expected_lower, abs=1e-6)
    assert compute_upper_bound(count, total) == pytest.approx(expected_upper, abs=1e-6)


@pytest.mark.parametrize("rate", [0.001, 0.05, 0.3])
def test_min_sample_count_is_smallest_that_bounds_rate(rate):
    sample_count = compute_min_sample_count(rate)
    assert compute_upper_bound(0, sample_count) <= rate < compute_upper_bound(0, sample_count - 1)


def test_average_precision_uses_envelope_and_counts_misses():
    is_correct = np.array([True, False, False, True, True])
    assert compute_average_precision(is_correct, 4) == pytest.approx((1 + 0.6 + 0.6) / 4)
    assert compute_average_precision(np.array([], bool), 2) == 0


@pytest.mark.parametrize("unknown_count", [19, 45, 200])
def test_chosen_threshold_meets_target_rate_with_max_recall(unknown_count):
    rng = np.random.default_rng(unknown_count)
    true_rates = []
    for _ in range(500):
        false_confidences = rng.random(unknown_count)
        correct_confidences = rng.random(2000) ** 0.3
        threshold = choose_threshold(false_confidences, correct_confidences, 0.05, 0.5)
        highest_rejected = false_confidences[false_confidences < threshold].max()
        assert (false_confidences >= threshold).mean() <= 0.05
        assert (correct_confidences >= threshold).sum() == (correct_confidences > highest_rejected).sum()
        true_rates.append(1 - threshold)  # The false confidences are uniform.
    assert 0.035 < np.mean(true_rates) < 0.055


def test_too_few_unknown_samples_never_lower_threshold():
    assert choose_threshold(np.array([0.1, 0.2]), np.array([0.3, 0.9]), 0.05, 0.6) == 0.6
    assert choose_threshold(np.array([0.1, 0.7]), np.array([0.3, 0.9]), 0.05, 0.6) == 0.8


def test_false_accepts_with_full_confidence_raise_error():
    with pytest.raises(TcldsError, match="no threshold"):
        choose_threshold(np.ones(30), np.ones(3), 0.05, 0.5)
