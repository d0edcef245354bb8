import importlib.util
import shutil

import cv2
import numpy as np
import pytest

from tclds_rt import Classifier
from tests.runtime.video.servers import Server

SAMPLE_IMAGE_NAMES = {
    "cat": "chelsea",
    "cup": "coffee",
    "rocket": "rocket",
    "bike": "motorcycle_left",
    "person": "camera",
}


@pytest.fixture(scope="session")
def load_views(load_sample_image):
    return lambda name, *views: [load_sample_image(SAMPLE_IMAGE_NAMES[name], view) for view in views]


@pytest.fixture(scope="session")
def sample_directory(tmp_path_factory, load_sample_image, default_bundle):
    """A directory with cat.jpg, cup.jpg, rocket.jpg, and a gallery that has the classes cat and cup."""
    directory = tmp_path_factory.mktemp("scenes")
    for name in ("cat", "cup", "rocket"):
        load_sample_image(SAMPLE_IMAGE_NAMES[name]).save(directory / f"{name}.jpg")
    with Classifier(directory / "gallery") as classifier:
        classifier.enroll_classes({name: [load_sample_image(SAMPLE_IMAGE_NAMES[name], 1)] for name in ("cat", "cup")})
    return directory


@pytest.fixture
def select_engine(monkeypatch):
    """Force the CPU back end to use `engine`. OpenVINO is only slower on a CPU without VNNI."""

    def select(engine):
        if engine == "OpenVINO" and not importlib.util.find_spec("openvino"):
            pytest.skip("OpenVINO is installed only on x86-64")
        monkeypatch.setattr("tclds_rt.backends.openvino.backbone.has_avx512_vnni", lambda: engine == "OpenVINO")

    return select


@pytest.fixture
def gallery(sample_directory, tmp_path, monkeypatch):
    monkeypatch.setenv("TCLDS_GALLERY", str(tmp_path / "gallery"))
    return shutil.copy(sample_directory / "gallery", tmp_path / "gallery")


@pytest.fixture
def classifier(gallery):
    with Classifier(gallery, threads=1) as opened:
        yield opened


@pytest.fixture(params=["rtsp", "http"])
def server(request, sample_directory):
    started = Server(request.param).start(sample_directory / "cat.jpg")
    yield started
    started.stop()


@pytest.fixture
def compose_frame(sample_directory):
    """Return a BGR frame of the sample images `names`, side by side."""
    return lambda *names: np.hstack(
        [cv2.resize(cv2.imread(str(sample_directory / f"{name}.jpg")), (320, 240)) for name in names]
    )


@pytest.fixture
def write_video(tmp_path):
    def write(frames):
        path = tmp_path / "clip.avi"
        size = frames[0].shape[1::-1]
        writer = cv2.VideoWriter(str(path), cv2.VideoWriter_fourcc(*"MJPG"), 10, size)
        for frame in frames:
            writer.write(frame)
        writer.release()
        return path

    return write
