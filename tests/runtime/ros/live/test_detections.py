import json
from unittest.mock import Mock

import numpy as np
import pytest
from PIL import Image as PillowImage
from std_msgs.msg import String
from vision_msgs.msg import Classification, Detection2DArray

from tclds_rt import Classifier, TcldsError

pytestmark = pytest.mark.slow


def collect_messages(robot, message_type, topic, messages):
    """Subscribe to the node's `topic`, wait for its publisher, and return `messages`, the list that receives them."""
    subscription = robot.create_subscription(message_type, f"tclds/{topic}", messages.append, 100)
    robot.spin_until(lambda: robot.count_publishers(subscription.topic_name))
    return messages


@pytest.fixture(scope="module")
def scene_gallery(tmp_path_factory, compose_scene):
    path = tmp_path_factory.mktemp("scenes") / "gallery"
    box = (60, 40, 220, 160)
    with Classifier(path, backend="cpu", warm_up=False) as classifier:
        classifier.enroll("cat", compose_scene([("chelsea", 1, box)]), "rgb", box=box)
    return str(path)


@pytest.fixture
def create_cat_message(robot, compose_scene):
    """A function of x that returns a 320 x 240 image message, with an 80 x 60 cat centered at (x, 130)."""
    return lambda x: robot.create_message(
        PillowImage.fromarray(compose_scene([("chelsea", 2, (2 * x - 80, 200, 2 * x + 80, 320))]))
    )


def test_detection_has_image_header_and_full_frame_pixels(robot, start_node, scene_gallery, create_cat_message):
    start_node(job="find", gallery=scene_gallery, roi=[0.25, 0.0, 1.0, 1.0])
    collect_messages(robot, Detection2DArray, "detections", robot.received)
    image = create_cat_message(200)
    (detection,) = robot.request_result(image).detections
    assert (detection.header, detection.id, detection.results[0].hypothesis.class_id) == (image.header, "", "cat")
    box = detection.bbox
    center = box.center.position
    np.testing.assert_allclose([center.x, center.y, box.size_x, box.size_y], [200, 130, 80, 60], atol=10)


def test_tracked_object_keeps_id_and_crosses_once(robot, start_node, scene_gallery, create_cat_message, monkeypatch):
    monkeypatch.setattr("tclds_rt.ros.node.time", clock := Mock())  # Independent of the machine's speed.
    start_node(job="track", gallery=scene_gallery, line=[160, 0, 160, 240])
    collect_messages(robot, Detection2DArray, "detections", robot.received)
    crossings = collect_messages(robot, String, "crossings", [])
    images = [create_cat_message(x) for x in (120, 155, 190, 225)]
    track_ids = []
    for index, image in enumerate(images):
        clock.monotonic.return_value = index / 5
        track_ids += [detection.id for detection in robot.request_result(image).detections]
    robot.spin_until(lambda: crossings)
    (crossing,) = (json.loads(message.data) for message in crossings)
    assert (track_ids, crossing["id"], crossing["label"], crossing["direction"]) == (["1"] * 4, 1, "cat", "right")
    assert (crossing["stamp"]["sec"], crossing["frame_id"]) == (images[2].header.stamp.sec, "caméra")


def test_line_without_tracking_is_rejected(start_node):
    with pytest.raises(TcldsError, match="job:=track"):
        start_node(line=[0.5, 0.0, 0.5, 1.0])


def test_verdict_distinguishes_empty_view_from_unknown_object(robot, start_node, load_sample_image):
    node = start_node()
    node.classifier.enroll_background(load_sample_image("brick"))
    verdicts = collect_messages(robot, Classification, "verdict", [])
    for name, verdict in [("chelsea", "taught"), ("brick", "empty"), ("rocket", "untaught")]:
        robot.spin_until(
            lambda expected=verdict: verdicts and verdicts[-1].results[0].class_id == expected,
            [load_sample_image(name)],
        )
    assert {message.header.frame_id for message in verdicts} == {"caméra"}
