import tarfile
from contextlib import ExitStack
from pathlib import Path

import numpy as np
import pytest

from tclds_rt import Classifier


@pytest.fixture(scope="session")
def sample_bundle_directory(tmp_path_factory):
    """The small convolutional bundle from the format samples, which needs no export."""
    directory = tmp_path_factory.mktemp("samples")
    with tarfile.open(Path(__file__).parents[2] / "formats" / "version-1.tar.xz") as archive:
        archive.extractall(directory, filter="data")
    return directory / "bundle"


@pytest.fixture
def gallery_path(tmp_path):
    return tmp_path / "primary"


@pytest.fixture
def open_classifier(tmp_path, gallery_path, sample_bundle_directory, monkeypatch):
    """A function that opens a classifier on the gallery `name` in `tmp_path`, or on `gallery_path` by default."""
    monkeypatch.setenv("TCLDS_CACHE", str(tmp_path / "cache"))
    with ExitStack() as stack:
        yield lambda name=gallery_path, model=sample_bundle_directory, **options: stack.enter_context(
            Classifier(tmp_path / name, model, **{"backend": "cpu", "threads": 1} | options)
        )


@pytest.fixture(scope="session")
def generate_images():
    """A function that returns one small noise image for each of `seeds`."""
    return lambda *seeds: [np.random.default_rng(seed).integers(0, 256, (16, 16, 3), np.uint8) for seed in seeds]


@pytest.fixture
def long_refresh_timeout(monkeypatch):
    """Inference waits for every gallery refresh, so that results do not depend on the machine's load."""
    monkeypatch.setattr("tclds_rt.gallery.refresher.REFRESH_TIMEOUT_SECONDS", 60)
