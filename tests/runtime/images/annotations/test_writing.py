"""Writing data sets."""

import errno
import json
import sys
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image

from tclds_rt import TcldsError
from tclds_rt.images.annotations.reading import read_dataset
from tclds_rt.images.annotations.records import LabelledBox
from tclds_rt.images.annotations.writing import write_dataset
from tclds_rt.images.boxes import Box
from tclds_rt.images.frames import Frame
from tests.runtime.images.annotations.datasets import BOX, EXPECTED, SIZE, create_files, list_objects

FRAME = Frame(np.zeros((*SIZE[::-1], 3), np.uint8), "bgr")
SCENE = (FRAME, SIZE, [LabelledBox("no", BOX)])
AWKWARD_STEMS = ["a", "A", "a-2", "a.jpg", "a.b", "labels", "classes", "test", "data", ".hidden", " a ", "a\nb", "a\\b"]
AWKWARD_STEMS += ["caf\u00e9", "cafe\u0301", "螺丝", "C:", "#1 [x]*", "0 .5 .5 .5 .5", "é" * 120, "\udce9"]
AWKWARD_LABELS = ["no", "007", "null", "<café> & 'x'", "a: b #c", "螺丝", "0 .5 .5 .5 .5", "test", '"shapes"']
with_each_format = pytest.mark.parametrize("format", ["yolo", "voc", "coco"])


@st.composite
def draw_object(draw):
    """An object whose corners are at whole pixels, which every format stores exactly."""
    left, top = (draw(st.integers(0, length - 2)) for length in SIZE)
    right, bottom = (draw(st.integers(start + 2, length)) for start, length in zip((left, top), SIZE, strict=True))
    return LabelledBox(draw(st.sampled_from(AWKWARD_LABELS)), Box(*np.divide((left, top, right, bottom), SIZE * 2)))


@pytest.mark.slow
@with_each_format
@settings(derandomize=True, max_examples=30, deadline=None)
@given(
    samples=st.lists(
        st.tuples(
            st.sampled_from(AWKWARD_STEMS),
            st.sampled_from([".png", ".JPG", ".bmp"]),
            st.lists(draw_object(), max_size=3),
            st.sampled_from([None, "train", "val", "test"]),
        ),
        min_size=1,
        max_size=8,
    )
)
def test_any_written_dataset_reads_back(tmp_path_factory, format, samples):
    root = tmp_path_factory.mktemp("round_trip")
    gray_step = 30  # An image's gray level identifies it, whatever its name becomes.
    scenes = []
    for index, (stem, suffix, objects, split) in enumerate(samples):
        (path := root / str(index) / f"{stem}{suffix}").parent.mkdir()
        Image.new("L", SIZE, index * gray_step).save(path)
        scenes.append((path, SIZE, objects, split))
    write_dataset(root / "out", format, scenes, AWKWARD_LABELS[:2])
    images = read_dataset(root / "out", with_empty=True)
    indices = [round(np.mean(Image.open(image.path)) / gray_step) for image in images]
    assert sorted(indices) == list(range(len(samples)))
    for index, image in zip(indices, images, strict=True):
        *_, objects, split = samples[index]
        assert list_objects(image) == [(item.label, pytest.approx(item.box, abs=1e-6)) for item in objects]
        assert image.split == (split or ("train" if format == "yolo" else None))


@with_each_format
def test_files_and_frames_are_written_only_to_empty_directory(tmp_path, format):
    create_files(tmp_path, "one/a.b.jpg two/a.b.png", {})
    scenes = [(image, *SCENE[1:]) for image in (tmp_path / "one/a.b.jpg", tmp_path / "two/a.b.png", FRAME)]
    write_dataset(tmp_path / "out", format, scenes, ["cup", "no"])
    assert list(map(list_objects, read_dataset(tmp_path / "out"))) == [EXPECTED] * 3
    with pytest.raises(TcldsError, match="not empty"):
        write_dataset(tmp_path / "out", format, scenes, ["cup", "no"])


@pytest.mark.slow
@with_each_format
def test_supervision_reads_export_exactly(tmp_path, format):
    dataset_type = pytest.importorskip("supervision").DetectionDataset
    objects = {
        "labels": [("<café>", (0, 0, 100, 50)), ("no", (10, 10, 50, 40))],
        "b": [],
        "c": [("007", (97, 1, 99, 3))],
    }
    create_files(tmp_path, " ".join(f"{stem}.jpg" for stem in objects), {})
    scenes = [
        (tmp_path / f"{stem}.jpg", SIZE, [LabelledBox(label, Box(*np.divide(box, SIZE * 2))) for label, box in items])
        for stem, items in objects.items()
    ]
    write_dataset(out := tmp_path / "out", format, scenes, ["no", "007", "<café>"])
    load_dataset, *paths = {
        "yolo": (dataset_type.from_yolo, "images/train", "labels/train", "data.yaml"),
        "voc": (dataset_type.from_pascal_voc, "JPEGImages", "Annotations"),
        "coco": (dataset_type.from_coco, "images", "annotations/instances_default.json"),
    }[format]
    dataset = load_dataset(*(str(out / path) for path in paths))
    assert {
        Path(path).stem: [
            (dataset.classes[index], tuple(box)) for index, box in zip(items.class_id, items.xyxy, strict=True)
        ]
        for path, items in dataset.annotations.items()
    } == {stem: [(label, pytest.approx(box, abs=1e-3)) for label, box in items] for stem, items in objects.items()}


def test_coco_annotations_have_segmentation_key(tmp_path):
    write_dataset(tmp_path, "coco", [SCENE], ["no"])
    content = json.loads((tmp_path / "annotations/instances_default.json").read_text())
    assert content["annotations"][0]["segmentation"] == []


@pytest.mark.slow
@with_each_format
def test_dataset_is_valid_after_each_image(tmp_path, caplog, format):
    def generate_scenes():
        for count in range(1, 30):  # Enough boxes to exhaust the padding of a COCO file.
            yield FRAME, SIZE, [LabelledBox(f"class {count // 10}", BOX)] * 4
            assert [len(image.boxes) for image in read_dataset(tmp_path)] == [4] * count

    write_dataset(tmp_path, format, generate_scenes(), ["class 0"])
    assert not caplog.text


@pytest.mark.skipif(sys.platform != "linux", reason="uses RLIMIT_FSIZE")
@pytest.mark.slow
@with_each_format
def test_dataset_is_valid_after_write_failure(tmp_path, format):
    import resource

    noise = Frame(np.random.default_rng(0).integers(0, 255, (200, 400, 3), np.uint8), "bgr")
    original_limits = resource.getrlimit(resource.RLIMIT_FSIZE)

    def generate_scenes():
        yield from [SCENE] * 2
        resource.setrlimit(resource.RLIMIT_FSIZE, (100, original_limits[1]))  # Like a full disk, it truncates writes.
        yield noise, *SCENE[1:]

    try:
        with pytest.raises(OSError, match=str(errno.EFBIG)):
            write_dataset(tmp_path, format, generate_scenes(), ["no"])
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, original_limits)
    assert list(map(list_objects, read_dataset(tmp_path))) == [EXPECTED] * 2
    assert len([*tmp_path.rglob("*.jpg"), *tmp_path.rglob("*.partial")]) == 2


@pytest.mark.slow
def test_coco_bytes_written_are_linear_in_image_count(tmp_path, monkeypatch):
    sizes = []
    write_bytes = Path.write_bytes
    monkeypatch.setattr(Path, "write_bytes", lambda path, content: sizes.append(write_bytes(path, content)))
    write_dataset(tmp_path, "coco", [SCENE] * 300, ["no"])
    assert sum(sizes) < 3 * sum(path.stat().st_size for path in tmp_path.rglob("*.*"))
