"""The logistic regressions that calibrate confidence, for fitting. The ranking graph applies them to frames."""

import numpy as np
from numpy.typing import ArrayLike

from tclds_rt.bundle.manifest import get_coefficient_shape

_CERTAIN_LOG_ODDS = 8.0


def create_default_calibration(has_patches: bool = False) -> list[list[float]]:
    """Return calibration coefficients under which every regression predicts a probability of almost 1.

    Each row holds one regression's weights, then its bias. The rows predict that the image is in the gallery's domain,
    that the top class is then correct, and, if the model `has_patches`, that the view is not empty.
    """
    regression_count, coefficient_count = get_coefficient_shape(has_patches)
    return [[0.0] * (coefficient_count - 1) + [_CERTAIN_LOG_ODDS]] * regression_count


def sigmoid(log_odds: np.ndarray) -> np.ndarray:
    return 0.5 + 0.5 * np.tanh(0.5 * log_odds)


def apply_calibration(features: np.ndarray, coefficients: ArrayLike) -> np.ndarray:
    """Return the probability (B, regressions) that each row of `coefficients` gives for `features` (B, n)."""
    rows = np.asarray(coefficients)
    return sigmoid(features @ rows[:, :-1].T + rows[:, -1])
