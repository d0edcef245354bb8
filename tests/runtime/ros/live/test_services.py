import json

import pytest
from PIL import Image as PillowImage
from rclpy.parameter import Parameter

from tclds_rt import Classifier

pytestmark = pytest.mark.slow
CLASS_NAME = "猫 a/b 007"


def test_class_is_enrolled_in_empty_gallery_and_removed(robot, start_node, load_sample_image, tmp_path, capfd):
    path = tmp_path / "new.gallery"
    start_node(gallery=str(path), enroll_photos=2, allow_remove=True)
    assert [robot.request_label(load_sample_image("chelsea")) for _ in range(5)] == [None] * 5
    assert capfd.readouterr().err.count("[WARN]") == 1

    views = [load_sample_image("chelsea", view) for view in range(4)]
    assert robot.call_service("enroll", CLASS_NAME, images=views).success
    assert robot.request_label(load_sample_image("chelsea", 5)) == CLASS_NAME
    with Classifier(path, backend="cpu", threads=1, warm_up=False) as other_classifier:
        assert json.loads(robot.call_service("classes").message) == other_classifier.classes
        assert other_classifier.classes[CLASS_NAME] <= 2

    assert robot.call_service("remove", CLASS_NAME).success
    assert robot.request_label(load_sample_image("chelsea")) is None


def test_remove_services_require_allow_remove_at_startup(robot, start_node):
    node = start_node()
    assert "read-only" in robot.set_node_parameter("allow_remove", True).message
    service_names = {service.srv_name.rpartition("/")[2] for service in node.services}
    assert "enroll" in service_names
    assert not service_names & {"remove", "remove_background"}


def test_background_is_enrolled_and_removed(robot, start_node, load_sample_image):
    start_node(allow_remove=True)
    image = load_sample_image("coffee", 3)
    assert robot.request_label(image) == "coffee"
    assert robot.call_service("enroll_background", images=[image]).success
    assert robot.request_label(image) is None
    assert "only the background" in robot.call_service("enroll", "mug", images=[image]).message
    assert robot.call_service("remove_background").success
    assert robot.request_label(image) == "coffee"


def test_enrollment_without_images_fails_while_simulation_is_paused(robot, start_node):
    node = start_node(use_sim_time=True)
    response = robot.call_service("enroll", "mug")
    assert not response.success
    assert f"{robot.get_namespace()}/image delivered no frames" in response.message
    assert "mug" not in node.classifier.classes


def test_recording_node_classifies_and_rejects_second_enrollment(robot, start_node, load_sample_image):
    start_node(enroll_seconds=600)
    first_call = robot.start_call("enroll", "mug")
    assert robot.request_label(load_sample_image("chelsea")) == "cat"
    response = robot.call_service("enroll", "cup")
    assert not response.success
    assert "in progress" in response.message
    assert not first_call.done()


def test_invalid_requests_are_rejected_with_reason(robot, start_node):
    node = start_node(allow_remove=True)
    for request, expected_reason in [
        (["enroll"], "name one class"),
        (["remove", "cat", "coffee"], "name one class"),
        (["enroll", Parameter("class", value="mug")], "no value"),
        (["enroll", " "], "not blank"),
        (["remove", ""], "not blank"),
        (["remove", "mug"], "no class 'mug'"),
        (["remove_background"], "no background"),
    ]:
        response = robot.call_service(*request)
        assert not response.success
        assert expected_reason in response.message
    assert "blank" in robot.call_service("enroll", "mug", images=[PillowImage.new("RGB", (8, 8))]).message
    assert node.classifier.classes == {"cat": 1, "coffee": 1}
