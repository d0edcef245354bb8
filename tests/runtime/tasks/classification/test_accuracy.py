"""The default model's accuracy on real images, with lower bounds slightly below its measured values.

Each class has one support image. The queries are hard enough to expose a broken graph or calibration.
"""

import numpy as np
import pytest
from PIL import Image, ImageFilter, ImageOps

from tclds_rt import Classifier
from tests.runtime.backends.cases import CPU_ENGINES

ENROLLED_NAMES = [
    "astronaut",
    "camera",
    "chelsea",
    "coffee",
    "coins",
    "horse",
    "motorcycle_left",
    "retina",
    "rocket",
    "page",
]
UNKNOWN_NAMES = [
    "brick",
    "cell",
    "clock_motion",
    "color",
    "grass",
    "hubble_deep_field",
    "ihc",
    "logo",
    "moon",
    "phantom",
]


def crop_close_up(image, rng):
    left, top = rng.uniform(0.1, 0.4, 2)
    return ImageOps.mirror(image.crop(tuple(np.array([left, top, left + 0.5, top + 0.5]) * (image.size * 2))))


def degrade_image(image, rng):
    blurred = np.asarray(image.rotate(20).resize((120, 90)).filter(ImageFilter.BoxBlur(1)))
    return Image.fromarray((0.6 * blurred + rng.normal(0, 5, blurred.shape)).clip(0, 255).astype(np.uint8))


def paste_small(image, background, rng):
    scene = background.resize((640, 480))
    scene.paste(image.resize((280, 210)), tuple(rng.integers(0, (360, 270)).tolist()))
    return scene


@pytest.mark.parametrize("engine", CPU_ENGINES)
def test_one_shot_accuracy_rejection_and_confidence(tmp_path, default_bundle, load_sample_image, select_engine, engine):
    select_engine(engine)
    rng = np.random.default_rng(0)
    background = load_sample_image("gravel")
    queries = []
    for image in map(load_sample_image, ENROLLED_NAMES):
        queries += [crop_close_up(image, rng), degrade_image(image, rng), paste_small(image, background, rng)]
    blanks = [Image.new("RGB", (640, 480), shade) for shade in ("black", "grey", "white")]
    with Classifier(tmp_path / "gallery", backend="cpu") as classifier:
        classifier.enroll_classes({name: load_sample_image(name, 1) for name in ENROLLED_NAMES})
        known = classifier.classify_batch(queries)
        unknown = classifier.classify_batch([*map(load_sample_image, UNKNOWN_NAMES), *blanks])
    expected = np.repeat(ENROLLED_NAMES, 3)
    is_correct = expected == [result.candidates[0].label for result in known]
    outcomes = np.r_[is_correct, np.zeros(len(unknown))]
    brier = np.mean(np.square(outcomes - [result.confidence for result in known + unknown]))
    assert is_correct.sum() >= 29  # of 30
    assert (expected == [result.label or "" for result in known]).sum() >= 26
    assert sum(result.label is None for result in unknown) >= 11  # of 13
    assert brier < 0.06
