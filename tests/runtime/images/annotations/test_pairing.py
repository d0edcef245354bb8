"""Matching annotations to images, and rejecting ambiguous data sets."""

import sys
import unicodedata

import pytest

from tclds_rt import TcldsError
from tclds_rt.images.annotations.reading import read_dataset
from tests.runtime.images.annotations.datasets import (
    EXPECTED,
    NAMES,
    OTHER_YOLO,
    SIZED_VOC,
    YAML,
    YOLO,
    create_coco,
    create_files,
    create_labelme,
    read_objects,
)

OTHER_COCO = create_coco("a.jpg", items=[{"category_id": 0}])
LAYOUTS = {  # Each returns the annotation files for `images/<directory>/f.jpg`.
    "yolo": lambda directories: {f"labels/{name}/f.txt": YOLO for name in directories} | {"data.yaml": YAML},
    "yolo next to images": lambda directories: (
        {f"images/{name}/f.txt": YOLO for name in directories} | {"data.yaml": YAML}
    ),
    "yolo in another tree": lambda directories: (
        {f"out/{name}/f.txt": YOLO for name in directories} | {"data.yaml": YAML}
    ),
    "voc": lambda directories: {f"Annotations/{name}/f.xml": SIZED_VOC for name in directories},
    "labelme": lambda directories: {f"images/{name}/f.json": create_labelme("f.jpg") for name in directories},
    "coco": lambda directories: {"annotations/all.json": create_coco(*(f"{name}/f.jpg" for name in directories))},
    "coco with absolute paths": lambda directories: {
        "all.json": create_coco(*(f"D:\\set\\images\\{name}\\f.jpg" for name in directories))
    },
    "coco in each directory": lambda directories: {
        f"images/{name}/all.json": create_coco("f.jpg") for name in directories
    },
}


@pytest.mark.parametrize(
    "other_files",
    [
        {"labels_old/a.txt": OTHER_YOLO},
        {"runs/detect/predict/labels/a.txt": OTHER_YOLO, "runs/detect/predict/labels/b.txt": OTHER_YOLO},
        {"coco8.yaml": "path: coco8\ntrain: images\nnames: [person, bicycle]"},
    ],
)
def test_yolo_uses_its_own_files(tmp_path, other_files):
    files = {"labels/a.txt": YOLO, "parts.yaml": YAML} | other_files
    root = create_files(tmp_path / "parts", "images/a.jpg images/b.jpg runs/detect/predict/a.jpg", files)
    assert read_objects(root) == {"images/a.jpg": EXPECTED}


def test_coco_uses_instances_file(tmp_path):
    files = {f"annotations/{task}_val.json": OTHER_COCO for task in ("person_keypoints", "stuff")}
    create_files(tmp_path, "val/a.jpg", files | {"annotations/instances_val.json": create_coco("a.jpg")})
    assert read_objects(tmp_path) == {"val/a.jpg": EXPECTED}


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({"v1.json": create_coco("a.jpg"), "v2.json": OTHER_COCO}, r"v1\.json and .*v2\.json"),
        ({"v1/a.txt": YOLO, "v2/a.txt": OTHER_YOLO, "data.yaml": YAML}, r"v1/a\.txt and .*v2/a\.txt"),
        ({"images/a.xml": SIZED_VOC, "labels/a.txt": OTHER_YOLO, "data.yaml": YAML}, r"a\.xml and .*a\.txt"),
        ({"labels/a.txt": YOLO, "coco8.yaml": "names: [x, y]", "set.yaml": YAML}, r"coco8\.yaml, .*set\.yaml"),
        ({"labels/a.txt": YOLO, "coco8.yaml": "names: [x, y]", "classes.txt": NAMES}, r"coco8\.yaml, .*classes\.txt"),
        ({"labels/a.txt": YOLO, "data.yaml": YAML, "images/a.png": ""}, r"a\.jpg, .*a\.png"),
        ({"labels/a.txt": YOLO, "data.yaml": f"test: held.txt\n{YAML}"}, r"held\.txt, is missing"),
        ({"all.xml": "<annotations><version>1.1</version></annotations>"}, r"CVAT's own XML.*all\.xml"),
        ({"all.json": create_coco("b.jpg")}, r"image is missing.*b\.jpg"),
    ],
)
def test_ambiguous_or_unusable_annotations_are_rejected(tmp_path, files, message):
    with pytest.raises(TcldsError, match=message):
        read_dataset(create_files(tmp_path, "images/a.jpg", files))


@pytest.mark.parametrize("layout", LAYOUTS)
def test_annotation_of_deleted_image_is_reported(tmp_path, caplog, layout):
    create_files(
        tmp_path, "images/1/1/f.jpg images/2/1/f.jpg images/2/f.jpg images/f.jpg", LAYOUTS[layout](["1/1", "1/2"])
    )
    assert read_objects(tmp_path) == {"images/1/1/f.jpg": EXPECTED}
    assert "1/2/" in caplog.text


@pytest.mark.parametrize("layout", LAYOUTS)
def test_paths_that_differ_only_in_order_are_distinct(tmp_path, layout):
    create_files(tmp_path, "images/1/2/f.jpg images/2/1/f.jpg", LAYOUTS[layout](["1/2", "2/1"]))
    assert read_objects(tmp_path) == {"images/1/2/f.jpg": EXPECTED, "images/2/1/f.jpg": EXPECTED}


@pytest.mark.slow
@pytest.mark.parametrize("layout", LAYOUTS)
def test_call_count_is_linear_in_repeated_names(tmp_path, layout):
    def count_calls(image_count):
        names = list(map(str, range(image_count)))
        image_names = " ".join(f"images/{name}/f.jpg" for name in names)
        root = create_files(tmp_path / str(image_count), image_names, LAYOUTS[layout](names))
        assert len(read_dataset(root)) == image_count  # Also performs the lazy imports.
        events = []
        sys.setprofile(lambda frame, event, argument: events.append(event))
        try:
            read_dataset(root)
        finally:
            sys.setprofile(None)
        return len(events)

    assert count_calls(40) < 4.2 * count_calls(10)


@pytest.mark.parametrize(("name", "content"), [("all.json", create_coco("f.jpg")), ("out/f.xml", SIZED_VOC)])
def test_directory_whose_only_image_is_deleted_is_reported(tmp_path, caplog, name, content):
    create_files(tmp_path, "1/f.jpg 2/f.jpg", {f"{directory}/{name}": content for directory in "123"})
    assert list(read_objects(tmp_path)) == ["1/f.jpg", "2/f.jpg"]
    assert f"3/{name}" in caplog.text


@pytest.mark.parametrize("stray_name", ["cat/a.xml", "a.xml"])
def test_stray_annotation_among_class_directories_is_rejected(tmp_path, stray_name):
    create_files(tmp_path, "cat/a.jpg cat/b.jpg dog/c.jpg dog/d.jpg", {stray_name: SIZED_VOC})
    with pytest.raises(TcldsError, match=r"class directories cat, dog.*a\.xml"):
        read_dataset(tmp_path)


def test_unannotated_batch_directory_is_skipped(tmp_path):
    create_files(tmp_path, "1/a.jpg 1/b.jpg 2/c.jpg 2/d.jpg 2/e.jpg", {"1/a.xml": SIZED_VOC, "1/b.xml": SIZED_VOC})
    assert list(read_objects(tmp_path)) == ["1/a.jpg", "1/b.jpg"]


@pytest.mark.parametrize("caption", ["a cat on a mat", "2024 01 05 12 30 cat", "lot 12 34", "7", ""])
def test_captions_in_class_directories_are_not_labels(tmp_path, caption):
    files = {"cat/a.txt": caption, "dog/b.txt": "a dog", "labels.txt": "cat\ndog\n"}
    assert read_dataset(create_files(tmp_path, "cat/a.jpg dog/b.jpg", files), with_empty=True) == []


@pytest.mark.parametrize(("stored_form", "written_form"), [("NFC", "NFD"), ("NFD", "NFC")])
def test_file_names_match_in_either_unicode_form(tmp_path, stored_form, written_form):
    stored_name = unicodedata.normalize(stored_form, "é/café.jpg")
    create_files(tmp_path, stored_name, {"all.json": create_coco(unicodedata.normalize(written_form, stored_name))})
    assert read_objects(tmp_path) == {stored_name: EXPECTED}


@pytest.mark.parametrize("stem", ["labels", "classes", "test"])
def test_label_file_with_reserved_name_is_not_a_list(tmp_path, stem):
    create_files(tmp_path, f"images/{stem}.jpg", {f"labels/{stem}.txt": YOLO, "data.yaml": YAML})
    assert read_objects(tmp_path) == {f"images/{stem}.jpg": EXPECTED}
