"""Detection with the default model, in scenes composed of real images."""

import shutil

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import ImageOps

from tclds_rt import Classifier, TcldsError
from tclds_rt.gallery.store import Gallery
from tclds_rt.tasks.detection.geometry import apply_nms, compute_iou

OBJECTS = [
    ("chelsea", 7, (60, 300, 150, 370)),
    ("coffee", 7, (400, 60, 480, 120)),
    ("chelsea", 8, (450, 320, 505, 365)),
]
UNKNOWN_OBJECT = ("rocket", 1, (220, 150, 310, 220))


@pytest.fixture(scope="module")
def enrolled(tmp_path_factory, compose_scene, load_sample_image, default_bundle):
    """A classifier with the cat enrolled from boxes, beside an unlabeled cup, and the cup from close-ups."""
    with Classifier(tmp_path_factory.mktemp("finding") / "gallery") as classifier:
        for view, box in ((1, (100, 80, 200, 155)), (2, (380, 250, 450, 305))):
            scene = compose_scene([("chelsea", view, box), ("coffee", view, (240, 360, 330, 430))])
            classifier.enroll("cat", scene, "rgb", box=box)
            classifier.enroll("cup", ImageOps.expand(load_sample_image("coffee", view), 90, "white"))
        yield classifier


def assert_detected(detections, objects, size):
    names = {"chelsea": "cat", "coffee": "cup"}
    assert detections.labels == sorted(names[name] for name, _, _ in objects)
    for name, _, box in objects:
        class_boxes = np.array([detection.box for detection in detections if detection.label == names[name]])
        assert compute_iou(class_boxes * (size * 2), np.array(box))[0].max() > 0.55


def test_only_enrolled_objects_get_one_tight_box(enrolled, compose_scene):
    detections = enrolled.find(compose_scene([*OBJECTS, UNKNOWN_OBJECT]), "rgb")
    assert_detected(detections, OBJECTS, (640, 480))
    assert [detection.confidence for detection in detections] == sorted(
        (detection.confidence for detection in detections), reverse=True
    )


@pytest.mark.parametrize(("size", "scale"), [((1920, 1080), 2.6), ((480, 854), 1.15)])
def test_objects_are_detected_at_any_aspect_ratio(enrolled, compose_scene, size, scale):
    positions = [(0.1, 0.7), (0.7, 0.1), (0.6, 0.6)]
    objects = []
    for (name, view, box), position in zip(OBJECTS, positions, strict=True):
        corner = np.multiply(position, size)
        objects.append((name, view, np.r_[corner, corner + np.subtract(box[2:], box[:2]) * scale].astype(int).tolist()))
    assert_detected(enrolled.find(compose_scene(objects, size), "rgb"), objects, size)


def test_scene_without_enrolled_objects_has_no_detections(enrolled, compose_scene, load_sample_image):
    noise = np.random.default_rng(0).integers(0, 256, (240, 320, 3), np.uint8)
    for frame in (
        compose_scene([]),
        load_sample_image("astronaut"),
        noise,
        noise[:1, :1],
        np.zeros((2, 5000), np.uint8),
    ):
        assert enrolled.find(frame) == []


def test_roi_detections_use_full_frame_coordinates(enrolled, compose_scene):
    assert_detected(enrolled.find(compose_scene(OBJECTS), "rgb", box=(320, 0, 640, 240)), OBJECTS[1:2], (640, 480))


def test_threshold_filters_detections(enrolled, compose_scene):
    enrolled.threshold = 1
    try:
        assert enrolled.find(compose_scene(OBJECTS), "rgb") == []
    finally:
        enrolled.threshold = None


def test_stored_records_are_reused_and_follow_removals(enrolled, compose_scene, tmp_path, monkeypatch):
    expected = enrolled.find(compose_scene(OBJECTS), "rgb")
    monkeypatch.delattr("tclds_rt.tasks.detection.prototypes.extract_example_record")
    with Classifier(shutil.copy(enrolled._gallery.path, tmp_path)) as classifier:
        assert classifier.find(compose_scene(OBJECTS), "rgb") == expected
        assert classifier.classify(compose_scene(OBJECTS), "rgb", box=OBJECTS[0][2]).label == "cat"
        classifier.remove("cup")
        assert_detected(classifier.find(compose_scene(OBJECTS), "rgb"), OBJECTS[::2], (640, 480))
        classifier.remove("cat")
        with pytest.raises(TcldsError, match="empty"):
            classifier.find(compose_scene(OBJECTS))


def test_enrolled_box_may_be_tiny_or_almost_full_frame(tmp_path, default_bundle, load_sample_image):
    cat = load_sample_image("chelsea")
    with Classifier(tmp_path / "gallery", threshold=0, quick_start=True) as classifier:
        classifier.enroll("cat", cat, box=(1, 0, *cat.size))
        classifier.enroll("speck", cat, box=(0, 0, 2, 2))
        classifier.enroll_background(load_sample_image("grass"))
        assert classifier.find(cat)[0].label == "cat"


def test_model_without_detector_raises(tmp_path, conv4_bundle, load_sample_image):
    with Classifier(tmp_path / "gallery", conv4_bundle.directory) as classifier:
        classifier.enroll("cat", load_sample_image("chelsea"), box=(10, 10, 200, 200))
        with pytest.raises(TcldsError, match="cannot find objects"):
            classifier.find(load_sample_image("chelsea"))
        assert classifier.classify(load_sample_image("chelsea")).candidates[0].label == "cat"
    assert Gallery(tmp_path / "gallery").get_context(1)


@settings(derandomize=True, max_examples=30, deadline=None)
@given(st.integers(0, 999), st.integers(0, 20))
def test_nms_drops_exactly_the_boxes_that_a_better_kept_box_overlaps(seed, count):
    rng = np.random.default_rng(seed)
    corners = rng.random((count, 2))
    scores = rng.random(count)
    boxes = np.hstack([corners, corners + rng.uniform(0.1, 0.6, (count, 2))])
    kept_indices = apply_nms(boxes, scores, 0.3)
    ious = compute_iou(boxes[:, None], boxes)[0]
    for index in range(count):
        assert (index in kept_indices) != any(
            ious[index, other] > 0.3 and scores[other] > scores[index] for other in kept_indices
        )
