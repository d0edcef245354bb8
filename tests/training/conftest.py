from pathlib import Path

import numpy as np
import pytest
from PIL import Image


def _draw_classes(root: Path, class_sizes: dict[str, int], image_size: int = 32) -> Path:
    """Write `class_sizes[name]` images of stripes to each `root / name`, and return `root`.

    Each class has its own stripe angle and frequency. Color, phase and noise are random, so a model must be trained to
    separate the classes.
    """
    rng = np.random.default_rng(0)
    y, x = np.mgrid[:image_size, :image_size]
    for name, image_count in class_sizes.items():
        (root / name).mkdir(parents=True)
        angle = rng.uniform(0, np.pi / 2)
        frequency = rng.uniform(0.5, 2)
        for index in range(image_count):
            wave = np.sin(frequency * (x * np.cos(angle) + y * np.sin(angle)) + rng.uniform(0, 7))
            pixels = rng.uniform(70, 180, 3) + 30 * wave[..., None] + rng.normal(0, 12, (image_size, image_size, 3))
            Image.fromarray(pixels.clip(0, 255).astype(np.uint8)).save(root / name / f"{index}.png")
    return root


@pytest.fixture(scope="session")
def draw_classes():
    """A function that writes a synthetic data set of stripes."""
    return _draw_classes


@pytest.fixture(scope="session")
def stripes_dataset(tmp_path_factory):
    """The directory of a synthetic data set with twenty classes of unequal size."""
    class_sizes = {f"class {index}": 7 + index % 4 for index in range(20)}
    return _draw_classes(tmp_path_factory.mktemp("stripes"), class_sizes)


@pytest.fixture(scope="session")
def tiny_overrides():
    """Overrides that make a convolutional recipe small enough for a test."""
    return [
        *("model.image_size=32", "pretraining.batch=24", "episodes.batch=1", "episodes.shot=2", "episodes.queries=2"),
        *("validation_episodes=20", "pretraining.steps=6", "episodes.steps=6", "validate_every=3"),
    ]
