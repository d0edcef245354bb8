"""Sample frames for the benchmarks."""

import numpy as np
import skimage.data

from tclds_rt.images.frames import resize

FRAME_SIZES = {"640 x 480": (640, 480), "1920 x 1080": (1920, 1080)}
EXAMPLE_SIZE = (800, 600)


def load_sample_frames(size: tuple[int, int]) -> list[np.ndarray]:
    """Return five scikit-image photographs as BGR frames of `size` (width, height)."""
    data = skimage.data
    images = (data.chelsea(), data.coffee(), data.rocket(), data.astronaut(), data.stereo_motorcycle()[0])
    return [resize(np.ascontiguousarray(image[..., ::-1]), *size) for image in images]


def load_sample_classes() -> dict[str, np.ndarray]:
    """Return five one-shot classes for `Classifier.enroll_classes`."""
    return {str(index): frame for index, frame in enumerate(load_sample_frames(EXAMPLE_SIZE))}
