"""Converts pixel values of any bit depth to 8 bits, without saturating or darkening the image."""

import numpy as np
from numpy.typing import NDArray

from tclds_rt.errors import TcldsError

_UNIT_FLOAT_RANGE = (-0.1, 1.5)  # Filters make values in 0..1 overshoot at both ends.
_SENSOR_BIT_DEPTHS = (8, 10, 12, 14)  # Stored in the low bits of 16-bit values.
_VALUES_PER_OUTLIER = 2000
# A small image may have ten RGB outlier pixels, but at most one outlier in 50 values.
_SMALL_IMAGE_MAX_OUTLIERS = 30
_SMALL_IMAGE_VALUES_PER_OUTLIER = 50


def to_uint8(array: np.ndarray) -> NDArray[np.uint8]:
    """Return `array` as uint8, scaled by the smallest range that contains all but a few outliers, which are clipped."""
    if array.dtype == np.uint8:
        return array
    if array.shape[2:] == (4,):  # An opaque alpha channel must not determine the color channels' bit depth.
        return np.dstack([to_uint8(array[..., :3]), to_uint8(array[..., 3])])
    if is_16_bit(array):
        bit_depth = next((depth for depth in _SENSOR_BIT_DEPTHS if _has_few_outliers(array >= 1 << depth)), 16)
        return np.minimum(array >> (bit_depth - 8), 255).astype(np.uint8)
    if array.dtype.kind not in "fiu":
        raise TcldsError(f"an array of {array.dtype} is not an image: expected uint8, uint16 or a float type")
    if array.dtype.kind == "f" and _is_in_range(array, *_UNIT_FLOAT_RANGE):
        levels = np.clip(array, 0, 1) * 255
    elif _is_in_range(array, 0, 255):
        levels = np.clip(array.astype(np.float32), 0, 255)
    else:
        raise TcldsError(
            f"an array of {array.dtype} must have values in 0..1 or 0..255, got {array.min():g}..{array.max():g}"
        )
    return np.rint(np.fmax(levels, 0)).astype(np.uint8)  # `fmax` maps NaN to black.


def is_16_bit(array: np.ndarray) -> bool:
    """Return whether `array` is uint16, in either byte order."""
    return (array.dtype.kind, array.dtype.itemsize) == ("u", 2)


def normalize_range(values: np.ndarray) -> NDArray[np.uint8]:
    """Return the `values` of a 32-bit integer or float file as uint8.

    Such files declare no range. Unless the values lie in 0..1 or 0..255, their own range without outliers is used.
    """
    values = np.nan_to_num(values.astype(np.float32), posinf=0, neginf=0)
    if _is_in_range(values, 0, 255):
        return to_uint8(values)
    outlier_count = _get_max_outlier_count(values)
    ranks = [outlier_count, values.size - 1 - outlier_count]
    low, high = map(float, np.partition(values.ravel(), ranks)[ranks])
    low = min(low, 0)
    return to_uint8(np.clip((values - low) / ((high - low) or 1), 0, 1))


def _is_in_range(array: np.ndarray, low: float, high: float) -> bool:
    """Return whether all but a few values of `array` lie between `low` and `high`. NaN counts as an outlier."""
    return _has_few_outliers(~((array >= low) & (array <= high)))


def _has_few_outliers(outlier_mask: np.ndarray) -> bool:
    return bool(np.count_nonzero(outlier_mask) <= _get_max_outlier_count(outlier_mask))


def _get_max_outlier_count(array: np.ndarray) -> int:
    small_image_count = min(_SMALL_IMAGE_MAX_OUTLIERS, array.size // _SMALL_IMAGE_VALUES_PER_OUTLIER)
    return max(array.size // _VALUES_PER_OUTLIER, small_image_count)
