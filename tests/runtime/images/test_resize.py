import tracemalloc

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tclds_rt.images.frames import resize
from tclds_rt.images.reading import STORED_IMAGE_SIZE, load_downscaled_image, load_frame, load_image


@pytest.mark.parametrize("shape", [(1, 1_000_000), (1_000_000, 1)])
def test_narrow_image_memory_is_proportional_to_pixel_count(shape):
    image = np.zeros((*shape, 3), np.uint8)
    tracemalloc.start()
    try:
        assert load_image(image, 224).shape == (224, 224, 3)
        _, peak_bytes = tracemalloc.get_traced_memory()
        assert peak_bytes < 2 * image.nbytes
    finally:
        tracemalloc.stop()


@settings(max_examples=60, deadline=None, derandomize=True)
@given(width=st.integers(1, 1500), height=st.integers(1, 1500))
def test_resize_does_not_crop(width, height):
    frame = np.zeros((height, width, 3), np.uint8)
    frame[-(height // 10 + 1) :, -(width // 10 + 1) :] = 200
    resized = resize(frame, 64)
    assert resized.shape == (64, 64, 3)
    assert resized[-1, -1, 0] > 150
    assert max(load_downscaled_image(frame, 100).shape[:2]) == min(100, max(width, height))


def test_resize_does_not_alias():
    stripes = np.tile(np.uint8([0, 255])[None, :, None], (1080, 960, 3))
    assert np.ptp(resize(stripes, 224)) <= 2


@pytest.mark.parametrize("size", [84, 224])
def test_only_frames_taller_than_stored_images_are_subsampled(size):
    rng = np.random.default_rng(0)
    stored_image = rng.integers(0, 256, (STORED_IMAGE_SIZE, 400, 3), np.uint8)
    tall_frame = rng.integers(0, 256, (1080, 400, 3), np.uint8)
    np.testing.assert_array_equal(load_image(stored_image, size, "rgb"), resize(stored_image, size))
    np.testing.assert_array_equal(load_image(tall_frame, size, "rgb"), resize(tall_frame[::2], size))


@settings(max_examples=30, deadline=None, derandomize=True)
@given(width=st.integers(1, 5000), height=st.integers(1, 5000), min_size=st.sampled_from([84, 361, 720]))
def test_load_frame_is_idempotent(width, height, min_size):
    """Clients call `load_frame` on their own threads first, and that must not change the library's results."""
    frame = load_frame(np.zeros((height, width, 1), np.uint8), min_size)
    assert load_frame(frame, min_size) is frame
    assert min(frame.pixels.shape[:2]) >= min(width, height, min_size)
