import os
import shutil
from pathlib import Path

import pytest
from PIL import Image

from tclds_rt import Classifier
from tests.runtime.triton.replica import Replica


@pytest.fixture(scope="session")
def repositories_directory():
    """The directory of the repositories `default` and `trained`, which scripts/check-triton exports."""
    return Path(os.environ["TCLDS_TEST_REPOSITORIES"])


@pytest.fixture(scope="session")
def image_directory(tmp_path_factory, load_sample_image, compose_scene):
    directory = tmp_path_factory.mktemp("image_directory")
    for name, source in {"cat": "chelsea", "cup": "coffee", "rocket": "rocket"}.items():
        load_sample_image(source).save(directory / f"{name}.jpg")
    scene = compose_scene([("chelsea", 7, (60, 300, 150, 370)), ("coffee", 7, (400, 60, 480, 120))])
    Image.fromarray(scene).save(directory / "scene.png")
    return directory


@pytest.fixture(scope="session")
def served_gallery(tmp_path_factory, repositories_directory, compose_scene, load_sample_image):
    """The path of a gallery with the classes cat and cup."""
    gallery = tmp_path_factory.mktemp("served") / "gallery"
    with Classifier(gallery, repositories_directory / "default/classify/1/bundle") as classifier:
        for name, source in {"cat": "chelsea", "cup": "coffee"}.items():
            box = (100, 80, 200, 155)
            classifier.enroll(name, compose_scene([(source, 1, box)]), "rgb", box=box)
            classifier.enroll(name, load_sample_image(source, 2))
    return gallery


@pytest.fixture(scope="session")
def reference_classifier(repositories_directory, served_gallery):
    """A classifier with the same bundle and gallery as the server."""
    with Classifier(served_gallery, repositories_directory / "default/classify/1/bundle") as classifier:
        yield classifier


@pytest.fixture(scope="module")
def replica(repositories_directory, served_gallery):
    with Replica(repositories_directory / "default", served_gallery) as server:
        yield server.wait_until_ready()


@pytest.fixture
def trained_repository(repositories_directory, tmp_path):
    """A copy of the repository `trained`, whose settings a test may change."""
    return shutil.copytree(repositories_directory / "trained", tmp_path / "repository")
