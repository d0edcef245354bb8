"""The node as a separate process."""

import array
import io
import os
import re
import signal
import subprocess
import sys
from pathlib import Path

import psutil
import pytest
import yaml
from sensor_msgs.msg import CompressedImage

from tclds_rt.ros.middleware import PROFILE_PATH
from tclds_rt.ros.settings import Settings

pytestmark = pytest.mark.slow
ROOT = Path(__file__).parents[4]
EXAMPLE_PARAMS_FILE = ROOT / "ros/tclds.yaml"


@pytest.fixture
def start_process(robot, gallery):
    processes = []

    def start(*arguments, env=None):
        command = [sys.executable, "-m", "tclds_rt.ros", "--ros-args", "--params-file", EXAMPLE_PARAMS_FILE]
        for setting in (f"gallery:={gallery}", "backend:=cpu", "threads:=1", "enroll_seconds:=600"):
            command += ["-p", setting]
        command += ["-r", f"__ns:={robot.get_namespace()}", *arguments]
        processes.append(
            subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, env=env)
        )
        return processes[-1]

    yield start
    for process in processes:
        process.kill()
        process.communicate()


def assert_clean_exit(process):
    output = process.communicate(timeout=60)[0]
    assert [line for line in output.splitlines() if not line.startswith("[INFO]")] == []
    assert process.returncode == 0


def test_result_has_image_header_and_node_binds_only_loopback(robot, start_process, load_sample_image):
    process = start_process()
    image = robot.create_message(load_sample_image("chelsea", 1))
    result = robot.request_result(image)
    assert (result.header.frame_id, result.header.stamp) == ("caméra", image.header.stamp)
    assert result.results[0].class_id == "cat"
    assert {socket.laddr.ip for socket in psutil.Process(process.pid).net_connections("udp")} == {"127.0.0.1"}
    process.terminate()
    assert_clean_exit(process)


@pytest.mark.parametrize("signal_number", [signal.SIGINT, signal.SIGTERM])
def test_signal_during_enrollment_exits_cleanly(robot, start_process, load_sample_image, signal_number):
    process = start_process()
    cat = load_sample_image("chelsea")
    robot.request_label(cat)
    robot.start_call("enroll", "mug")
    assert any("Recording" in line for line in process.stdout)
    robot.spin_until(lambda: len(robot.received) > 5, images=[cat])
    process.send_signal(signal_number)
    process.send_signal(signal_number)  # `ros2 launch` sends it twice.
    assert_clean_exit(process)


@pytest.mark.parametrize(
    ("setting", "reason"),
    [("threshold:=2", "from 0 to 1"), ("model:=nowhere", "nowhere"), ("treshold:=0.9", "use threshold")],
)
def test_invalid_parameter_prints_one_error_line(start_process, setting, reason):
    process = start_process("-p", setting)
    (line,) = process.communicate(timeout=60)[0].splitlines()
    assert line.startswith("error: ")
    assert reason in line
    assert process.returncode == 1


def test_missing_params_file_is_an_error(start_process):
    process = start_process("--params-file", "nowhere.yaml")
    assert re.search(r"^error: .*nowhere\.yaml", process.communicate(timeout=60)[0], re.MULTILINE)
    assert process.returncode == 1


def test_compressed_images_on_image_topic_are_classified(robot, start_process, load_sample_image):
    process = start_process("-r", "image:=jpegs")
    assert any("(Image, best effort)" in line for line in process.stdout)
    robot.camera = robot.create_publisher(CompressedImage, "jpegs", 10)
    (cat := load_sample_image("chelsea")).save(file := io.BytesIO(), "JPEG")
    image = CompressedImage(
        header=robot.create_message(cat).header, format="jpeg", data=array.array("B", file.getvalue())
    )
    assert robot.request_result(image).results[0].class_id == "cat"


def create_default_buffer_environment(path, with_node_profile=False):
    """Write a loopback profile with the default Fast DDS buffer sizes to `path`, and return an environment for it."""
    text = re.sub("<segment_size>.*", "", Path(os.environ["FASTRTPS_DEFAULT_PROFILES_FILE"]).read_text())
    if with_node_profile:
        settings = re.search("<rtps>(.*)</rtps>", PROFILE_PATH.read_text(), re.DOTALL)[1]
        # This setting applies only to the built-in transport, so copy it to the loopback transport.
        size = re.search(r"<listenSocketBufferSize>(\d+)", settings)[1]
        text = text.replace("</rtps>", f"{settings}</rtps>")
        text = text.replace("UDPv4</type>", f"UDPv4</type><receiveBufferSize>{size}</receiveBufferSize>")
    path.write_text(text)
    return os.environ | {"FASTRTPS_DEFAULT_PROFILES_FILE": str(path)}


@pytest.mark.parametrize("reliability", ["RELIABLE", "BEST_EFFORT"])
def test_large_frames_arrive_with_default_camera_buffers(robot, start_process, tmp_path, reliability):
    if (is_best_effort := reliability == "BEST_EFFORT") and int(
        Path("/proc/sys/net/core/rmem_max").read_text()
    ) < 1 << 22:
        pytest.skip("net.core.rmem_max is too small for a frame")
    robot.destroy_publisher(robot.camera)
    process = start_process(
        env=create_default_buffer_environment(tmp_path / "node.xml", with_node_profile=is_best_effort)
    )
    assert any("Subscribed" in line for line in process.stdout)
    cases = [
        f"{image_format}:{reliability}:{size}" for image_format in ("raw", "jpeg") for size in ("640:480", "1920:1080")
    ]
    command = [sys.executable, "-m", "tests.runtime.ros.live.camera", robot.get_namespace(), *cases]
    environment = create_default_buffer_environment(tmp_path / "camera.xml")
    counts = subprocess.check_output(command, cwd=ROOT, env=environment, text=True, timeout=300)
    assert [int(count) >= 18 for count in counts.split()] == [True] * len(cases), counts
    assert {socket.laddr.ip for socket in psutil.Process(process.pid).net_connections("udp")} == {"127.0.0.1"}


def test_example_params_file_lists_every_default():
    parameters = yaml.safe_load(EXAMPLE_PARAMS_FILE.read_text())["/**"]["ros__parameters"]
    assert parameters.keys() == Settings.model_fields.keys()
    assert Settings().merge_values(parameters) == Settings().merge_values({})
