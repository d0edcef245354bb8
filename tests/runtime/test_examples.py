import signal
import subprocess
import sys
from pathlib import Path

import cv2
import numpy as np
import pytest

from tests.polling import wait_until

EXAMPLES_DIRECTORY = Path(__file__).parents[2] / "examples"
pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("gallery")]


def run_example(example, *arguments):
    """Run `example` with `arguments`, and return its output lines."""
    return subprocess.check_output([sys.executable, EXAMPLES_DIRECTORY / example, *arguments], text=True).splitlines()


@pytest.mark.parametrize("server", ["http"], indirect=True)
@pytest.mark.parametrize(("order", "expected_command"), [(1, "turn -"), (-1, "turn +")])
def test_control_loop_steers_and_stops_when_camera_hangs(server, compose_frame, tmp_path, order, expected_command):
    halves = [compose_frame("cup"), np.full((240, 320, 3), 200, np.uint8)]
    cv2.imwrite(str(scene_path := tmp_path / "scene.png"), np.hstack(halves[::order]))
    server.stop()
    command = [sys.executable, EXAMPLES_DIRECTORY / "control_loop.py", server.start(scene_path).url, "cup", "2"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        try:
            assert process.stdout.readline() == "stop\n"  # It does not wait for the first result.
            wait_until(lambda: process.stdout.readline().startswith(expected_command))
            server.send_signal(signal.SIGSTOP)
            wait_until(lambda: {process.stdout.readline() for _ in range(20)} == {"stop\n"})
        finally:
            process.kill()


def test_detector_boxes_are_classified(compose_frame, tmp_path):
    scene = np.full((300, 760, 3), 255, np.uint8)
    scene[20:260, 20:340] = compose_frame("cat")
    scene[40:280, 400:720] = compose_frame("cup")
    cv2.imwrite(str(tmp_path / "scene.png"), scene)
    assert [line.split()[4] for line in run_example("detector_boxes.py", tmp_path / "scene.png")] == ["cat", "cup"]


@pytest.mark.parametrize("server", ["http"], indirect=True)
def test_enroll_while_running_recognizes_new_class(server, sample_directory):
    server.stop()
    command = [
        sys.executable,
        EXAMPLES_DIRECTORY / "enroll_while_running.py",
        server.start(sample_directory / "rocket.jpg").url,
    ]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as process:
        try:
            assert process.stdout.readline().startswith("unknown")
            print("rocket", file=process.stdin, flush=True)
            assert process.stdout.readline().startswith("rocket")
        finally:
            process.kill()
