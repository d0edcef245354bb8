import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tclds_rt import TcldsError
from tclds_rt.images.boxes import crop_to_box
from tclds_rt.images.frames import Frame

FRAME = Frame(np.zeros((100, 100)), "rgb")


@settings(derandomize=True)
@given(*[st.floats(0, 1)] * 4, st.integers(1, 50), st.integers(1, 50))
def test_crop_is_non_empty_and_matches_returned_box(x0, x1, y0, y1, height, width):
    pixels = np.arange(height * width).reshape(height, width)
    try:
        crop, box = crop_to_box(Frame(pixels, "rgb"), (min(x0, x1), min(y0, y1), max(x0, x1), max(y0, y1)))
    except TcldsError:
        assert min(abs(x0 - x1) * width, abs(y0 - y1) * height) < 3
        return
    assert crop.pixels.size > 0
    assert np.array_equal(crop.pixels, pixels[box.to_slices(height, width)])


@pytest.mark.parametrize(
    "corners", [(-50, -50, 1, 1), (50, 50, 50, 50), (50, 10, 51, 90), (0.5, 0.5, 0.501, 0.501), (100, 0, 200, 50)]
)
def test_degenerate_box_is_rejected(corners):
    with pytest.raises(TcldsError, match="box"):
        crop_to_box(FRAME, corners)


@pytest.mark.parametrize("corners", [(-0.1, -0.1, 0.5, 1.1), (-50, -50, 50, 150)])
def test_box_is_clipped_to_frame(corners):
    assert crop_to_box(FRAME, corners)[1] == (0, 0, 0.5, 1)
