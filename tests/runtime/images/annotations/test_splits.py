"""Assigning annotated images to splits."""

import pytest

from tests.runtime.images.annotations.datasets import NAMES, YAML, YOLO, create_coco, create_files, read_splits

SPLITS = {"images/a/f.jpg": "train", "images/b/f.jpg": "val", "images/c/f.jpg": "test"}
LABELS = {f"labels/{name}/f.txt": YOLO for name in "abc"}
LIST_YAML = "train: a.txt\nval: b.txt\ntest: c.txt\n" + YAML


@pytest.mark.parametrize(
    "config",
    [
        "train: images/a\nval: images/b\ntest: images/c",
        "train: [images/a]\nvalidation: [images/b]\ntest: [images/missing, ./images/c/]",
        "train: images\\a\nval: .\\Images\\b\ntest: D:\\sets\\parts\\images\\c",
        "train: /home/test/parts/images/a\nval: /home/test/parts/images/b\ntest: /home/test/parts/images/c",
        "path: ../datasets/parts\ntrain: images/a\nval: images/b\ntest: images/c",
        "path: images\ntrain: a\nval: b\ntest: c",
        "train: ../images/a\nval: ../images/b\ntest: ../images/c",
        "train: images\nval: images/b\ntest: images/c/f.jpg",
    ],
)
def test_yaml_declares_split_directories(tmp_path, config):
    assert read_splits(create_files(tmp_path, " ".join(SPLITS), LABELS | {"data.yaml": f"{config}\n{YAML}"})) == SPLITS


@pytest.mark.parametrize(
    "line", ["./images/{}/f.jpg", "images\\{}\\f.jpg\r\n", "/mnt/old/images/{}/f.jpg", "data/images/{}/f.jpg"]
)
@pytest.mark.parametrize(
    "config",
    [
        {"data.yaml": LIST_YAML},
        {"obj.names": NAMES, "obj.data": "train = data/a.txt\nvalid = b.txt\ntest=data/c.txt\nnames = data/obj.names"},
    ],
)
def test_config_declares_split_lists(tmp_path, config, line):
    lists = {f"{name}.txt": line.format(name) for name in "abc"}
    assert read_splits(create_files(tmp_path, " ".join(SPLITS), LABELS | lists | config)) == SPLITS


def test_image_outside_declared_splits_is_reported(tmp_path, caplog):
    files = LABELS | {"data.yaml": LIST_YAML, "a.txt": "./images/a/f.jpg", "b.txt": "./images/b/f.jpg"}
    assert list(read_splits(create_files(tmp_path, " ".join(SPLITS), files))) == list(SPLITS)[:2]
    assert "images/c/f.jpg" in caplog.text


def test_missing_test_directory_is_not_matched_by_its_last_name(tmp_path):
    files = {"labels/a.txt": YOLO, "data.yaml": f"test: ../test/images\n{YAML}"}
    assert read_splits(create_files(tmp_path, "images/a.jpg", files)) == {"images/a.jpg": None}


@pytest.mark.parametrize("root_name", ["", "test", "test/parts"])
def test_parent_directory_named_test_is_not_a_split(tmp_path, root_name):
    files = {"train/a.txt": YOLO, "test/a.txt": YOLO, "data.yaml": f"train: train\ntest: test\n{YAML}"}
    create_files(tmp_path / "test/parts", "train/a.jpg test/a.jpg", files)
    assert list(read_splits(tmp_path / root_name).values()) == ["test", "train"]


def test_dataset_directory_named_test_keeps_its_splits(tmp_path):
    files = LABELS | {"data.yaml": f"train: images/a\nval: images/b\ntest: images/c\n{YAML}"}
    assert read_splits(create_files(tmp_path / "test", " ".join(SPLITS), files)) == SPLITS


def test_test_directory_passed_alone_has_no_split(tmp_path):
    files = {"test/labels/a.txt": YOLO, "data.yaml": f"train: ../train/images\ntest: ../test/images\n{YAML}"}
    assert read_splits(create_files(tmp_path, "test/images/a.jpg", files) / "test") == {"images/a.jpg": None}


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("parts-test", "test"),
        ("partsTest2", "test"),
        ("test_rig_train", "train"),
        ("my valid", "val"),
        ("latest", None),
    ],
)
def test_coco_file_name_declares_split(tmp_path, name, expected):
    create_files(tmp_path, "images/a.jpg", {f"{name}.json": create_coco("a.jpg")})
    assert read_splits(tmp_path) == {"images/a.jpg": expected}
