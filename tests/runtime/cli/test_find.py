"""The `find` subcommand."""

import shutil

import cv2
import numpy as np
import pytest
from PIL import Image

from tclds_rt.images.annotations.reading import read_dataset
from tests.runtime.cli.commands import parse_json_lines, run_cli
from tests.runtime.images.annotations.datasets import create_coco, create_files

CAT_BOX = (400, 300, 500, 375)
FRAME_SIZE = (640, 480)
pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def work_directory(tmp_path_factory, compose_scene, default_bundle):
    """A directory with a gallery enrolled from a YOLO data set, two query scenes, and a video of those scenes."""
    directory = tmp_path_factory.mktemp("find")
    for name in ("dataset/images", "dataset/labels", "scenes"):
        (directory / name).mkdir(parents=True)
    (directory / "dataset/classes.txt").write_text("cat\n")
    for view in (1, 2):
        scene = compose_scene([("chelsea", view, (64, 48, 192, 144))])
        Image.fromarray(scene).save(directory / f"dataset/images/{view}.jpg")
        (directory / f"dataset/labels/{view}.txt").write_text("0 0.2 0.2 0.2 0.2\n")
    writer = cv2.VideoWriter(str(directory / "clip.avi"), cv2.VideoWriter_fourcc(*"MJPG"), 10, FRAME_SIZE)
    for name, objects in (("cat", [("chelsea", 5, CAT_BOX)]), ("empty", [])):
        scene = compose_scene(objects)
        Image.fromarray(scene).save(directory / f"scenes/{name}.jpg")
        writer.write(scene[..., ::-1].copy())
    writer.release()
    assert run_cli("enroll", "dataset", "--gallery", "gallery", cwd=directory).returncode == 0
    return directory


def test_find_on_files_saves_overlays_and_labels(work_directory):
    options = ["--gallery", "gallery", "--json", "--save", "overlays", "--save-labels", "labels", "--format", "coco"]
    process = run_cli("find", "scenes", "missing.jpg", *options, cwd=work_directory)
    (cat,), empty_scene_detections = (result["detections"] for result in parse_json_lines(process))
    assert process.returncode == 1
    assert "missing.jpg" in process.stderr
    assert (cat["label"], empty_scene_detections) == ("cat", [])
    np.testing.assert_allclose(cat["box"], np.divide(CAT_BOX, FRAME_SIZE * 2), atol=0.03)
    assert sorted(path.name for path in (work_directory / "overlays").iterdir()) == ["cat.jpg", "empty.jpg"]
    (saved,) = read_dataset(work_directory / "labels")[0].boxes
    assert (saved.label, saved.box) == ("cat", pytest.approx(cat["box"], abs=0.005))


def test_find_on_camera_saves_video(work_directory):
    options = ["--gallery", "gallery", "--save-video", "out.avi"]
    first, second = run_cli("find", "--camera", "clip.avi", *options, cwd=work_directory).stdout.splitlines()
    assert first.startswith("clip.avi frame 0: cat (")
    assert second == "clip.avi frame 1: nothing"
    assert cv2.VideoCapture(str(work_directory / "out.avi")).get(cv2.CAP_PROP_FRAME_COUNT) == 2


def test_saved_labels_keep_splits_below_input_directory(work_directory, tmp_path):
    for split in ("valid", "test"):
        (tmp_path / "train" / split).mkdir(parents=True)
        shutil.copy(work_directory / "scenes/cat.jpg", tmp_path / "train" / split)
    run_cli("find", "train", "--gallery", work_directory / "gallery", "--save-labels", "out", cwd=tmp_path)
    assert [image.split for image in read_dataset(tmp_path / "out")] == ["test", "val"]


def test_dataset_without_boxes_is_not_enrolled_as_classes(tmp_path):
    create_files(
        tmp_path, "images/default/a.jpg", {"annotations/instances_default.json": create_coco("a.jpg", items=[])}
    )
    process = run_cli("enroll", ".", "--gallery", "gallery", cwd=tmp_path)
    assert (process.returncode, "contain no boxes" in process.stderr) == (1, True)
