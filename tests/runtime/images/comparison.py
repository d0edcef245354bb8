"""Compares images as a model receives them."""

import numpy as np

from tclds_rt.images.reading import load_image

INPUT_SIZE = 96


def compute_mean_error(image, expected, **options):
    """Return the mean absolute difference between `image`, loaded with `options`, and `expected`, in 8-bit levels."""
    return np.abs(load_image(image, INPUT_SIZE, **options).astype(int) - load_image(expected, INPUT_SIZE)).mean()
