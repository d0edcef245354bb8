"""The images on which an export verifies its graphs and measures their activation ranges."""

import itertools
from pathlib import Path

from tclds_rt.images.directories import list_files
from tclds_rt.images.frames import Pixels
from tclds_rt.images.reading import load_frame
from tclds_rt.images.views import View

REFERENCE_IMAGE_DIRECTORY = Path(__file__).parent / "photos"
# One mirrored view of almost the full image, and a 3 x 3 grid of half-size crops.
_VIEWS = [View(0.9, True), *(View(0.5, x > y, x, y) for x, y in itertools.product((0, 0.5, 1), repeat=2))]


def load_calibration_images(image_size: int) -> list[Pixels]:
    """Return ten views of each reference image, as RGB squares of `image_size` pixels."""
    return [
        load_frame(path, 2 * image_size).render_view(view, image_size)
        for path in list_files(REFERENCE_IMAGE_DIRECTORY)
        for view in _VIEWS
    ]
