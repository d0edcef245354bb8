"""`evaluate` on real files and a real gallery. A fake classifier returns preset results, so each metric is known."""

import dataclasses
import json
import os
import shutil
from contextlib import closing
from types import SimpleNamespace

import numpy as np
import pytest
from PIL import Image

from tclds_rt import Boxed, Candidate, Detection, TcldsError
from tclds_rt.cli.charts import draw_confusion_matrix, draw_mistakes_sheet, draw_recall_curve
from tclds_rt.drawing import GREEN, RED
from tclds_rt.gallery.store import Gallery, NewImage
from tclds_rt.images.annotations.records import LabelledBox
from tclds_rt.images.annotations.writing import write_dataset
from tclds_rt.images.boxes import Box, crop_to_box
from tclds_rt.images.frames import Frame
from tclds_rt.images.reading import load_full_frame
from tclds_rt.quality.evaluation import evaluate
from tclds_rt.recognition.enrollment import reduce_image
from tclds_rt.recognition.origin import Origin

LEFT_BOX = Box(0.1, 0.1, 0.4, 0.4)
RIGHT_BOX = Box(0.6, 0.1, 0.9, 0.4)
BOTTOM_BOX = Box(0.1, 0.6, 0.4, 0.9)
ENROLLED_CAT_SEED = 1000
ENROLLED_CUP_SEED = 1001


def create_noise(seed):
    return np.random.default_rng(seed).integers(0, 256, (40, 40, 3), np.uint8)


class FakeClassifier:
    """Returns preset results for the files of a data set in `directory`. Its gallery has the classes cat and cup."""

    threshold = None
    threads = 2
    origin = Origin()

    def __init__(self, directory):
        self.dataset_directory = directory / "data"
        self.gallery_path = directory / "gallery"
        self.results_by_path = {}
        self.detections_by_stem = {}
        self.kept_thresholds = {}
        self.enroll_images(cat=create_noise(ENROLLED_CAT_SEED), cup=create_noise(ENROLLED_CUP_SEED))

    def enroll_images(self, **images):
        reduced = {name: reduce_image(image, "rgb") for name, image in images.items()}
        new_images = {name: [NewImage(*image[:3], b"", image.context)] for name, image in reduced.items()}
        with closing(Gallery(self.gallery_path)) as gallery:
            gallery.add_images(new_images, "model")
            self.classes = gallery.count_images()

    def add_sample(self, subdirectory, label="cat", confidence=0.9, empty=False, image=None, suffix=".png"):
        """Write `image` or noise to `subdirectory`, preset its top-1 `label` and `confidence`, and return its path."""
        index = len(self.results_by_path)
        path = self.dataset_directory / subdirectory / f"{index}{suffix}"
        path.parent.mkdir(parents=True, exist_ok=True)
        (image or Image.fromarray(create_noise(index))).save(path)
        self.results_by_path[path] = SimpleNamespace(
            label=None if empty or confidence < 0.5 else label,
            confidence=confidence,
            empty=empty,
            candidates=[Candidate(label, confidence)],
        )
        return path

    def classify_batch(self, paths):
        return [self.results_by_path[path] for path in paths]

    def find(self, path):
        detections = self.detections_by_stem.get(path.stem, [])
        return [detection for detection in detections if detection.confidence >= self.threshold]

    def evaluate_dataset(self, **options):
        return evaluate(self, self.dataset_directory, self.gallery_path, **options)


@pytest.fixture
def fake_classifier(tmp_path):
    return FakeClassifier(tmp_path)


def test_classification_metrics_count_each_image_once(fake_classifier):
    samples = [
        ("cat", "cat", 0.9),
        ("cat", "cup", 0.7),
        ("cup", "cup", 0.8),
        ("cup", "cup", 0.3),
        ("unknown", "cat", 0.95),
        ("unknown/nested", "cat", 0.2),
    ]
    paths = [fake_classifier.add_sample(*sample) for sample in samples]
    fake_classifier.add_sample("unknown", "cat", 0.6, empty=True)
    report = fake_classifier.evaluate_dataset()
    assert (report.accuracy, report.recall, report.precision) == pytest.approx((400 / 7, 50, 50))
    assert report.false_accepts == pytest.approx(100 / 3)
    assert [(score.label, score.count) for score in report.classes] == [("cat", 2), ("cup", 2), (None, 3)]
    assert (report.confusion["cat", "cup"], report.confusion[None, None]) == (1, 2)
    assert [mistake.source for mistake in report.mistakes] == [paths[4], paths[1], paths[3]]
    curve = {point.threshold: (point.recall, round(point.false_accepts)) for point in report.curve}
    assert (curve[0.1], curve[0.5], curve[1]) == ((75, 67), (50, 33), (0, 0))
    assert sum("too few" in note for note in report.notes) == 2


def test_metrics_use_chosen_threshold(fake_classifier):
    for index in range(60):
        label = "cat" if index % 2 else "cup"
        fake_classifier.add_sample("unknown", "cat", index / 70)
        fake_classifier.add_sample(label, label, 0.6 if index < 6 else 0.99)
    report = fake_classifier.evaluate_dataset(false_accepts=0.05)
    assert 57 / 70 < report.threshold < 0.99
    assert (report.recall, report.false_accepts) == (90, 0)
    assert not any("too few" in note for note in report.notes)
    assert any("requires 299" in note for note in fake_classifier.evaluate_dataset(false_accepts=0.01).notes)


@pytest.mark.parametrize(
    ("confidences", "expected_reason"), [([0.6, 0.7, 0.95], "recall of 33.3%"), ([], "not measured"), ([0.7, 0.95], "")]
)
def test_threshold_with_low_or_unmeasured_recall_is_rejected(fake_classifier, confidences, expected_reason):
    fake_classifier.add_sample("unknown", confidence=0.8)
    for confidence in confidences:
        fake_classifier.add_sample("cat", confidence=confidence)
    rejection = fake_classifier.evaluate_dataset(false_accepts=0.05).threshold_rejection
    assert expected_reason in rejection if expected_reason else rejection is None
    assert fake_classifier.evaluate_dataset().threshold_rejection is None


def test_biased_and_invalid_samples_are_excluded_and_reported(fake_classifier, load_sample_image):
    fake_classifier.enroll_images(cat=load_sample_image("chelsea"), cup=Boxed(load_sample_image("coffee"), LEFT_BOX))
    add_sample = fake_classifier.add_sample
    enrolled_paths = [
        add_sample("cat", image=load_sample_image("chelsea").resize((300, 200)), suffix=".jpg"),
        add_sample("cup", image=load_sample_image("coffee"), suffix=".jpg"),
        add_sample("unknown", image=Image.fromarray(create_noise(ENROLLED_CAT_SEED))),
    ]
    (edited_image := load_sample_image("chelsea")).paste("white", (200, 100, 208, 108))
    scored_paths = [add_sample("cat", image=image) for image in (load_sample_image("chelsea", 1), edited_image)]
    duplicate_path = shutil.copy(scored_paths[0], scored_paths[0].with_name("duplicate.png"))
    (unreadable_path := add_sample("cup")).write_text("not an image")
    add_sample("Cat")
    unlabeled_path = add_sample(".")
    report = fake_classifier.evaluate_dataset()
    assert report.photos == 2
    assert report.as_dict()["left_out"] == {
        "enrolled": list(map(str, enrolled_paths)),
        "repeated": [str(duplicate_path)],
        "unlabelled": [str(unlabeled_path)],
        "unreadable": [str(unreadable_path)],
        "untaught": {"Cat": 1},
    }
    assert sum(note.startswith("excluded") for note in report.notes) == 5


@pytest.mark.parametrize(
    ("split_names", "expected_split"),
    [(["train", "valid", "test"], "test"), (["train", "valid"], "val"), (["train"], None)],
)
def test_held_out_split_includes_unknown_directory(fake_classifier, split_names, expected_split):
    for name in split_names:
        fake_classifier.add_sample(f"{name}/cat", "cat" if name == split_names[-1] else "cup")
    fake_classifier.add_sample("unknown", confidence=0.1)
    report = fake_classifier.evaluate_dataset()
    assert (report.split, report.photos, report.accuracy) == (expected_split, 2, 100)


def test_dataset_of_only_enrolled_images_is_rejected(fake_classifier):
    fake_classifier.add_sample("cat", image=Image.fromarray(create_noise(ENROLLED_CAT_SEED)))
    with pytest.raises(TcldsError, match=r"no samples remain.*enrolled"):
        fake_classifier.evaluate_dataset()


@pytest.mark.parametrize(
    ("rate", "expected_message"), [(0.05, "59 or more"), (5, "fraction"), (float("nan"), "fraction")]
)
def test_unmeasurable_false_accept_rate_is_rejected(fake_classifier, rate, expected_message):
    fake_classifier.add_sample("cat")
    with pytest.raises(TcldsError, match=expected_message):
        fake_classifier.evaluate_dataset(false_accepts=rate)


def test_mismatched_gallery_is_rejected(fake_classifier, tmp_path):
    fake_classifier.add_sample("cat")
    with pytest.raises(TcldsError, match="not the classifier's gallery"):
        evaluate(fake_classifier, fake_classifier.dataset_directory, tmp_path / "other")


def test_gallery_change_during_evaluation_raises_error(fake_classifier):
    fake_classifier.add_sample("cat")
    classify_batch = fake_classifier.classify_batch

    def change_origin_and_classify(paths):
        fake_classifier.origin = Origin("", "new")
        return classify_batch(paths)

    fake_classifier.classify_batch = change_origin_and_classify
    with pytest.raises(TcldsError, match="changed"):
        fake_classifier.evaluate_dataset()


@pytest.fixture(params=["yolo", "voc", "coco"])
def scene_paths(request, fake_classifier):
    """Six annotated scenes: three with preset detections, two that are enrolled, and one that is unreadable."""
    cat = LabelledBox("cat", LEFT_BOX)
    ground_truth = [
        [cat, LabelledBox("cup", RIGHT_BOX), LabelledBox("dog", BOTTOM_BOX)],
        [cat],
        [],
        [cat],
        [cat],
        [cat],
    ]
    scenes = [(Frame(create_noise(seed), "rgb"), (40, 40), boxes) for seed, boxes in enumerate(ground_truth)]
    write_dataset(fake_classifier.dataset_directory, request.param, scenes, ["cat", "cup", "dog"])
    paths = sorted(fake_classifier.dataset_directory.rglob("*.jpg"))
    fake_classifier.enroll_images(
        cup=Boxed(paths[3], RIGHT_BOX), cat=crop_to_box(load_full_frame(paths[4]), LEFT_BOX)[0]
    )
    paths[5].write_text("not an image")
    fake_classifier.detections_by_stem = {
        paths[0].stem: [
            Detection("cat", 0.9, LEFT_BOX),
            Detection("cat", 0.8, LEFT_BOX),
            Detection("cat", 0.7, RIGHT_BOX),
        ],
        paths[1].stem: [Detection("cat", 0.2, LEFT_BOX)],
        paths[2].stem: [Detection("cup", 0.6, BOTTOM_BOX)],
    }
    return paths


def test_enrolled_and_unreadable_scenes_are_excluded(fake_classifier, scene_paths):
    report = fake_classifier.evaluate_dataset()
    assert report.left_out.enrolled == scene_paths[3:5]
    assert list(report.left_out.unreadable) == scene_paths[5:]
    assert (report.photos, report.left_out.untaught) == (3, {"dog": 1})


def test_detection_metrics_match_each_box_once(fake_classifier, scene_paths):
    report = fake_classifier.evaluate_dataset()
    assert fake_classifier.threshold is None
    assert [score.ap50 for score in report.classes] == [75, 0]
    assert (report.ap50, report.recall, report.precision) == pytest.approx((37.5, 100 / 3, 25))
    pairs = [("cat", "cat"), (None, "cat"), ("cup", "cat"), ("cat", None), (None, "cup")]
    assert report.confusion == dict.fromkeys(pairs, 1)
    assert report.false_accepts == pytest.approx(200 / 3)


def test_chosen_detection_threshold_leaves_ap_unchanged(fake_classifier, scene_paths):
    report = fake_classifier.evaluate_dataset(false_accepts=0.05)
    assert (report.threshold, report.false_accepts, report.ap50) == (0.85, 0, 37.5)


def test_mistakes_sheet_shows_detection_mistakes(fake_classifier, scene_paths):
    report = fake_classifier.evaluate_dataset()
    assert draw_mistakes_sheet(report).height > draw_mistakes_sheet(dataclasses.replace(report, mistakes=[])).height


def write_coco_split(classifier, split, unknown_paths=()):
    """Write a `split` with one cat in `LEFT_BOX`, whose annotations list `unknown_paths`. Return the cat's image."""
    path = classifier.add_sample(split)
    file_names = [os.path.relpath(image_path, path.parent) for image_path in (path, *unknown_paths)]
    coco = {
        "images": [{"id": index, "file_name": file_name} for index, file_name in enumerate(file_names)],
        "categories": [{"id": 1, "name": "cat"}],
        "annotations": [{"id": 1, "image_id": 0, "category_id": 1, "bbox": [4, 4, 12, 12]}],
    }
    (path.parent / "_annotations.coco.json").write_text(json.dumps(coco))
    return path


@pytest.mark.parametrize("is_annotated", [False, True])
@pytest.mark.parametrize("split", ["test", "valid"])
@pytest.mark.parametrize("directory", ["unknown", "test/unknown", "test/images/unknown/nested", "test/Unknown"])
def test_unknown_images_beside_boxes_raise_threshold(fake_classifier, directory, split, is_annotated):
    unknown_path = fake_classifier.add_sample(directory)
    fake_classifier.add_sample("train/unknown")
    write_coco_split(fake_classifier, "train")
    path = write_coco_split(fake_classifier, split, [unknown_path] * (is_annotated and directory.startswith(split)))
    fake_classifier.detections_by_stem = {
        path.stem: [Detection("cat", 0.9, LEFT_BOX)],
        unknown_path.stem: [Detection("cat", 0.7, LEFT_BOX)],
    }
    report = fake_classifier.evaluate_dataset(false_accepts=0.05)
    assert (report.photos, report.threshold) == (2, 0.8)


@pytest.mark.parametrize("box", [Box(0.25, 0.1, 0.55, 0.4), Box(0.2, 0.2, 0.25, 0.25), Box(0, 0, 1, 1)])
def test_poorly_overlapping_box_is_one_localization_error(fake_classifier, box):
    path = write_coco_split(fake_classifier, "test")
    fake_classifier.detections_by_stem = {path.stem: [Detection("cat", 0.9, box)]}
    report = fake_classifier.evaluate_dataset()
    (mistake,) = report.mistakes
    assert (mistake.truth, mistake.label, mistake.box) == ("cat", "cat", box)
    assert mistake.truth_box == pytest.approx(LEFT_BOX)
    assert (report.recall, report.precision, report.false_accepts, report.ap50) == (0, 0, 100, 0)
    assert (report.confusion, report.classes[0].accuracy) == ({}, 0)
    tile_pixels = np.asarray(draw_mistakes_sheet(report))[50:260]
    for color in (RED, GREEN):
        assert (tile_pixels == color).all(-1).sum() > 50
    assert (np.asarray(draw_confusion_matrix(report)) == RED).all(-1).any()


@pytest.mark.parametrize(("label", "box"), [("cat", RIGHT_BOX), ("cup", Box(0.25, 0.1, 0.55, 0.4))])
def test_unrelated_detection_is_not_localization_error(fake_classifier, label, box):
    path = write_coco_split(fake_classifier, "test")
    fake_classifier.detections_by_stem = {path.stem: [Detection(label, 0.9, box)]}
    assert fake_classifier.evaluate_dataset().confusion == {(None, label): 1, ("cat", None): 1}


def test_detection_in_crowd_is_ignored(fake_classifier):
    path = fake_classifier.add_sample(".")
    boxes = [{"bbox": [4, 4, 12, 12]}, {"bbox": [20, 0, 20, 40], "iscrowd": 1}]
    coco = {
        "images": [{"id": 1, "file_name": path.name}],
        "categories": [{"id": 1, "name": "cat"}],
        "annotations": [{"image_id": 1, "category_id": 1} | box for box in boxes],
    }
    (fake_classifier.dataset_directory / "labels.json").write_text(json.dumps(coco))
    fake_classifier.detections_by_stem = {
        path.stem: [Detection("cat", 0.9, RIGHT_BOX), Detection("cat", 0.8, LEFT_BOX)]
    }
    report = fake_classifier.evaluate_dataset()
    assert (report.ap50, report.false_accepts) == (100, 0)


@pytest.mark.slow
def test_chart_size_is_bounded_for_many_classes_and_long_names(fake_classifier):
    names = ["猫", "кошка", "a\nb", "x" * 200, *map(str, range(50))]
    fake_classifier.enroll_images(**{name: create_noise(2000 + index) for index, name in enumerate(names)})
    for name in names:
        fake_classifier.add_sample(name, names[0])
    report = fake_classifier.evaluate_dataset()
    for draw_chart in (draw_confusion_matrix, draw_recall_curve, draw_mistakes_sheet):
        chart = draw_chart(report)
        assert max(chart.size) < 2500
        assert np.asarray(chart).std() > 5
