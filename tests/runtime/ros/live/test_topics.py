from unittest.mock import Mock

import numpy as np
import pytest
from PIL import Image as PillowImage
from rclpy.parameter import Parameter
from rclpy.qos import qos_profile_sensor_data
from rclpy.serialization import serialize_message
from sensor_msgs.msg import Image

from tclds_rt.ros import messages
from tclds_rt.ros.encodings import decode_image

pytestmark = pytest.mark.slow


def test_classification_matches_library_and_unknown_has_no_hypotheses(robot, start_node, load_sample_image):
    node = start_node()
    image = robot.create_message(load_sample_image("chelsea", 1))
    message = robot.request_result(image)
    expected = node.classifier.classify(decode_image(image))
    assert expected.label == "cat"
    assert [(hypothesis.class_id, hypothesis.score) for hypothesis in message.results] == [
        (candidate.label, pytest.approx(candidate.probability)) for candidate in expected.candidates
    ]
    assert robot.request_result(robot.create_message(load_sample_image("brick"))).results == []


def test_busy_node_processes_only_newest_frame(robot, start_node, load_sample_image):
    start_node()
    robot.request_label(cat := load_sample_image("chelsea"))
    burst = [robot.create_message(cat) for _ in range(10)]
    for image in burst:  # The node does not spin during this loop, as if it were busy.
        robot.camera.publish(image)
    robot.spin_until(lambda: robot.received[-1].header == burst[-1].header)
    assert not [result for result in robot.received if result.header in [image.header for image in burst[:-1]]]


def test_overlay_is_drawn_only_for_subscriber(robot, start_node, load_sample_image, monkeypatch):
    monkeypatch.setattr(messages, "draw_overlay", draw := Mock(wraps=messages.draw_overlay))
    node = start_node()
    overlays = []
    assert robot.request_label(load_sample_image("chelsea")) == "cat"
    draw.assert_not_called()

    robot.create_subscription(Image, "tclds/overlay", overlays.append, qos_profile_sensor_data)
    robot.spin_until(lambda: node.count_subscribers(f"{robot.get_namespace()}/tclds/overlay"))
    image = robot.create_message(load_sample_image("coffee"))
    robot.request_result(image)
    robot.spin_until(lambda: overlays and overlays[-1].header == image.header)
    expected = draw(pixels := decode_image(image).to_rgb(), node.classifier.classify(pixels, "rgb"))
    np.testing.assert_array_equal(decode_image(overlays[-1]).to_rgb(), expected)


def test_invalid_messages_are_skipped_with_one_warning(robot, start_node, load_sample_image, capfd):
    start_node()
    robot.request_label(cat := load_sample_image("chelsea"))
    invalid_images = []
    for field, value in [("encoding", "32FC1"), ("step", 1), ("height", 9999), ("width", 0), ("data", [])] * 2:
        invalid_images.append(robot.create_message(cat))
        setattr(invalid_images[-1], field, value)
    for image in [*invalid_images, serialize_message(invalid_images[0]).replace(b"32FC1", b"\xff" * 5)]:
        robot.camera.publish(image)
        assert robot.call_service("classes").success  # The node has processed the image by then.
    assert robot.request_label(cat) == "cat"
    assert not [result for result in robot.received if result.header in [image.header for image in invalid_images]]
    warnings = [line for line in capfd.readouterr().err.splitlines() if "[WARN]" in line]
    assert len(warnings) == 1
    assert "'32FC1' is not supported" in warnings[0]


@pytest.mark.parametrize(("has_publisher", "advice"), [(True, "Large images"), (False, "has no publisher")])
def test_missing_images_cause_one_warning_with_advice(robot, start_node, monkeypatch, capfd, has_publisher, advice):
    monkeypatch.setattr("tclds_rt.ros.node._FIRST_IMAGE_TIMEOUT_SECONDS", 0.001)
    if not has_publisher:
        robot.destroy_publisher(robot.camera)
    start_node(wait_for_subscription=False)
    for _ in range(3):
        robot.call_service("classes")
    (warning,) = [line for line in capfd.readouterr().err.splitlines() if "[WARN]" in line]
    assert advice in warning


def test_parameter_changes_apply_at_runtime(robot, start_node, load_sample_image):
    start_node()
    two_objects = PillowImage.new("RGB", (640, 240))
    for left, name in [(0, "chelsea"), (320, "coffee")]:
        two_objects.paste(load_sample_image(name).resize((320, 240)), (left, 0))
    for roi, label in [([0.0, 0.0, 0.5, 1.0], "cat"), ([160, 0, 320, 240], "coffee")]:
        assert robot.set_node_parameter("roi", roi).success
        assert robot.request_label(two_objects) == label
    for threshold, label in [(1, None), ("auto", "coffee")]:
        assert robot.set_node_parameter("threshold", threshold).success
        assert robot.request_label(two_objects) == label


def test_invalid_parameter_changes_nothing(robot, start_node):
    node = start_node()
    original_settings = node.settings
    for name, value, reason in [
        ("threshold", 1.5, "from 0 to 1"),
        ("roi", [1, 2, 3], "four numbers"),
        ("enroll_seconds", float("nan"), "up to 600"),
        ("smooth", None, "true"),
        ("gallery", "other.gallery", "read-only"),
    ]:
        response = robot.set_node_parameter(name, value)
        assert not response.success
        assert reason in response.message
    valid_and_invalid = Parameter("threshold", value=0.5), Parameter("enroll_photos", value=0)
    assert not robot.call_service("set_parameters_atomically", *valid_and_invalid).success
    assert (node.settings, node.classifier.threshold) == (original_settings, None)


def test_smoothing_suppresses_one_outlier_frame(robot, start_node, load_sample_image, monkeypatch):
    monkeypatch.setattr("tclds_rt.ros.node.time", Mock(monotonic=lambda: 0))  # Independent of the machine's speed.
    start_node(smooth=True)
    labels = [robot.request_label(load_sample_image(name)) for name in ("chelsea", "coffee", "coffee")]
    assert labels == ["cat", "cat", "coffee"]


def list_reliabilities(node):
    return [subscription.qos_profile.reliability.name for subscription in node.subscriptions]


@pytest.mark.parametrize(("reliable", "policy"), [(False, "BEST_EFFORT"), (True, "RELIABLE")])
def test_reliable_parameter_fixes_reliability(robot, start_node, reliable, policy):
    robot.destroy_publisher(robot.camera)
    robot.camera = robot.create_publisher(Image, "image", 1)
    assert list_reliabilities(start_node(reliable=reliable)) == [policy]


def test_reliability_follows_publishers(robot, start_node, load_sample_image):
    node = start_node()
    cat = load_sample_image("chelsea")
    assert list_reliabilities(node) == ["BEST_EFFORT"]
    robot.destroy_publisher(robot.camera)
    robot.camera = robot.create_publisher(Image, "image", 10)
    robot.spin_until(lambda: list_reliabilities(node) == ["RELIABLE"])
    assert robot.request_label(cat) == "cat"
    robot.camera = robot.create_publisher(Image, "image", qos_profile_sensor_data)  # The reliable one remains.
    assert robot.request_label(cat) == "cat"
