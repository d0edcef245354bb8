import importlib.util
import re
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[3]
ROS_ENVIRONMENT = ROOT / ".venv-ros"
pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(bool(importlib.util.find_spec("rclpy")), reason="tests/runtime/ros/live runs directly here"),
]


@pytest.mark.skipif(not (ROS_ENVIRONMENT / "ready").exists(), reason="ROS 2 is not set up: run scripts/setup-ros-tests")
def test_live_tests_pass_in_ros_environment():
    command = [ROS_ENVIRONMENT / "bin/python", "-m", "pytest", "-q", "-p", "no:cacheprovider", "tests/runtime/ros/live"]
    process = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, timeout=840)
    assert process.returncode == 0, process.stdout + process.stderr
    assert re.match(r"\d+ passed", process.stdout.splitlines()[-1])


def test_missing_ros_prints_one_error_line():
    process = subprocess.run([sys.executable, "-m", "tclds_rt.ros"], capture_output=True, text=True, timeout=60)
    assert process.returncode == 1
    assert re.fullmatch(r"error: .*rclpy.*setup\.bash.*\n", process.stderr)
