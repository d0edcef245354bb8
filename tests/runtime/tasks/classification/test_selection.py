import cv2
import pytest

from tclds_rt import TcldsError


def test_selection_map_covers_the_common_object(classifier, compose_scene, load_sample_image):
    boxes = {"grass": (100, 60, 420, 300), "brick": (220, 180, 540, 420), "gravel": (220, 60, 540, 300)}
    classifier.enroll(
        "rocket", [compose_scene([("rocket", 1, box)], ground=ground) for ground, box in boxes.items()], "rgb"
    )
    for image_id, (left, top, right, bottom) in zip(classifier.photo_ids["rocket"], boxes.values(), strict=True):
        values = cv2.resize(classifier.selection(image_id), (640, 480))
        assert 0 <= values.min() < values.max() <= 1
        assert values[top:bottom, left:right].mean() > 2 * values.mean()
    classifier.enroll_background(load_sample_image("grass"))
    assert not classifier.selection(classifier.background_ids[0]).any()
    with pytest.raises(TcldsError, match="no image with id 999"):
        classifier.selection(999)
