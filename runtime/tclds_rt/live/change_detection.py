"""Distinguishes a changed scene from sensor noise and compression artifacts."""

from itertools import repeat
from typing import NamedTuple

import numpy as np

from tclds_rt.images.frames import Frame, cv2, resize


class _Grid(NamedTuple):
    column_count: int
    row_count: int
    max_difference: int
    """The largest change of a cell's mean, in 8-bit levels, that counts as noise in a frame with full contrast."""
    min_luma_difference: int
    """The change of a cell's luma that counts as noise at any contrast. Compression alone causes as much."""


_SAMPLE_SIZE = (320, 240)  # Unlike averaging every pixel, sampling has the same cost at every frame size.
# Larger cells average out more noise, so they have a lower threshold.
_GRIDS = (
    _Grid(column_count=80, row_count=60, max_difference=12, min_luma_difference=5),
    _Grid(column_count=20, row_count=15, max_difference=5, min_luma_difference=2),
)
_FULL_CONTRAST = 100  # In 8-bit levels. Below it, the thresholds for luma shrink in proportion.
_CONTRAST_OUTLIER_FRACTION = 0.05  # At each end of the range, so that a lamp or a caption does not set the contrast.
_LUMA_CONVERSIONS = {"bgr": cv2.COLOR_BGR2GRAY, "rgb": cv2.COLOR_RGB2GRAY}
_MAX_REFERENCE_AGE_SECONDS = 5.0  # Bounds how long a change below the thresholds goes unnoticed.


class ChangeDetector:
    """Compares each frame with the last one that it reported as changed, so that slow changes accumulate."""

    def __init__(self) -> None:
        self._reference_context: object = None
        self._reference_means: list[np.ndarray] = []
        self._reference_timestamp = 0.0
        self._reference_contrast: int | None = None

    def has_changed(self, frame: Frame, state: object, timestamp: float) -> bool:
        """Return whether `frame` or `state` differs from the reference, and if so make them the new reference.

        A reference that has expired by `timestamp`, in seconds, also counts as different.
        """
        context = (frame.pixels.shape, frame.order, state)
        grid_means = []
        means = cv2.resize(frame.pixels, _SAMPLE_SIZE)
        for grid in _GRIDS:
            means = resize(means, grid.column_count, grid.row_count)
            grid_means.append(means)
        if (
            context == self._reference_context
            and abs(timestamp - self._reference_timestamp) < _MAX_REFERENCE_AGE_SECONDS
            and all(map(self._is_noise, grid_means, self._reference_means, _GRIDS, repeat(frame.order)))
        ):
            return False
        self._reference_context = context
        self._reference_means = grid_means
        self._reference_timestamp = timestamp
        self._reference_contrast = None
        return True

    def _is_noise(self, means: np.ndarray, reference_means: np.ndarray, grid: _Grid, order: str) -> bool:
        """Return whether the difference between `means` and `reference_means` is within the thresholds of `grid`."""
        difference = cv2.norm(means, reference_means, cv2.NORM_INF)
        if difference <= grid.min_luma_difference:
            return True
        if difference > grid.max_difference:
            return False
        if self._reference_contrast is None:  # Few frames get here, so it is computed on demand.
            self._reference_contrast = _compute_contrast(self._reference_means[-1])
        threshold = grid.max_difference * self._reference_contrast / _FULL_CONTRAST
        if difference <= threshold:
            return True
        # Codecs quantize chroma more coarsely, so only luma can be compared at a lower threshold.
        if means.ndim == 3:
            luma = cv2.cvtColor(means, _LUMA_CONVERSIONS[order])
            difference = cv2.norm(luma, cv2.cvtColor(reference_means, _LUMA_CONVERSIONS[order]), cv2.NORM_INF)
        return difference <= max(threshold, grid.min_luma_difference)


def _compute_contrast(means: np.ndarray) -> int:
    """Return the range of the levels in `means`, without outliers."""
    levels = np.sort(means, axis=None, kind="stable")  # For 8-bit values, this is a radix sort.
    outlier_count = int(_CONTRAST_OUTLIER_FRACTION * levels.size)
    return int(levels[-1 - outlier_count] - levels[outlier_count])
