"""`Classifier.check`, which cross-validates the gallery."""

import numpy as np
import pytest

from tclds_rt import Classifier
from tclds_rt.gallery.store import Gallery
from tests.runtime.video.recordings import FRAME_SIZE, add_camera_effects, create_plain_scene, paste_object

pytestmark = pytest.mark.slow


@pytest.fixture
def mislabeled_classifier(tmp_path, load_views):
    """A classifier with four cats, three cups, one rocket, and a cup that is enrolled as a cat."""
    with Classifier(tmp_path / "gallery", backend="cpu") as classifier:
        classifier.enroll_classes(
            {"cat": load_views("cat", 1, 2, 3, 4), "cup": load_views("cup", 1, 2, 3), "rocket": load_views("rocket", 1)}
        )
        classifier.enroll("cat", load_views("cup", 4))
        yield classifier


def test_classification_tolerates_mislabeled_image(mislabeled_classifier, load_views):
    results = mislabeled_classifier.classify_batch(load_views("cat", 9) + load_views("cup", 9))
    assert [result.label for result in results] == ["cat", "cup"]


def test_check_reports_mislabeled_image_until_removed(mislabeled_classifier):
    report = mislabeled_classifier.check()
    (outlier,) = (image for row in report.classes for image in row.photos if image.odd)
    assert outlier.looks_like == "cup"
    assert [row.accuracy for row in report.classes] == [pytest.approx(0.8), 1, None]
    assert [(confusion.labels, confusion.photos) for confusion in report.confusions] == [(("cat", "cup"), 1)]
    assert "add 4 more" in report.classes[2].advice
    mislabeled_classifier.remove_photo(outlier.id)
    assert [row.accuracy for row in mislabeled_classifier.check().classes] == [1, 1, None]


@pytest.mark.parametrize("object_count", [0, 2])
@pytest.mark.parametrize("scene_name", ["plain", "brick"])
def test_check_reports_images_of_background(tmp_path, load_sample_image, scene_name, object_count):
    is_plain = scene_name == "plain"
    scene = create_plain_scene() if is_plain else np.asarray(load_sample_image(scene_name).resize(FRAME_SIZE))
    objects = [paste_object(scene, load_sample_image("coffee"), angle=30 * index) for index in range(object_count)]
    with Classifier(tmp_path / "gallery", backend="cpu") as classifier:
        classifier.enroll("cup", add_camera_effects([scene] * 5 + objects), "rgb")
        if not is_plain:
            classifier.enroll_background(scene, "rgb")
        (row,) = classifier.check().classes
    assert "no object" in row.advice
    assert [image.odd for image in row.photos] == [bool(object_count) or not is_plain] * 5 + [False] * object_count


@pytest.mark.parametrize("threshold", [None, 0.995])
def test_held_out_prediction_matches_classify(tmp_path, compose_scene, threshold):
    boxes = [(40, 30, 260, 200), (150, 100, 500, 400)]
    images = {
        name: [
            compose_scene([(name, view, box)], ground=background)
            for view, (box, background) in enumerate(zip(boxes, backgrounds, strict=True), 1)
        ]
        for name, backgrounds in {"chelsea": ("grass", "page"), "coffee": ("brick", "grass")}.items()
    }
    with Classifier(tmp_path / "gallery", backend="cpu", threshold=threshold) as classifier:
        classifier.enroll_classes(images, "rgb")
        check_labels = {image.id: image.looks_like for row in classifier.check().classes for image in row.photos}
        held_out_ids = [image_id for _, image_id, _ in Gallery(tmp_path / "gallery").list_images()][::2]
        held_out_images = list(map(classifier.photo, held_out_ids))
        for image_id in held_out_ids:
            classifier.remove_photo(image_id)
        labels = [result.label for result in classifier.classify_batch(held_out_images, "rgb")]
        assert labels == [check_labels[image_id] for image_id in held_out_ids]
