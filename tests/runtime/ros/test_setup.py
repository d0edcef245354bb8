"""The launch file, the middleware profiles and the installation. `launch` has no wheel, so it is mocked."""

import os
import re
import runpy
import sys
from pathlib import Path
from unittest.mock import Mock

import pytest

from tclds_rt.ros.middleware import PROFILE_PATH, configure_receive_buffer

ROOT = Path(__file__).parents[3]


@pytest.mark.parametrize("name", ["tclds.yml", ".", ""])
def test_missing_params_file_stops_launch(monkeypatch, name):
    launch = Mock()
    for module in ("launch", "launch.actions", "launch.substitutions", "launch_ros", "launch_ros.actions"):
        monkeypatch.setitem(sys.modules, module, launch)
    monkeypatch.chdir(ROOT / "ros")
    runpy.run_path("tclds.launch.py")["generate_launch_description"]()
    check_params_file = launch.OpaqueFunction.call_args.kwargs["function"]
    get_params_file = launch.LaunchConfiguration().perform
    get_params_file.return_value = "tclds.yaml"
    check_params_file(Mock())
    get_params_file.return_value = name
    with pytest.raises(FileNotFoundError, match="params_file"):
        check_params_file(Mock())


@pytest.mark.parametrize(
    "user_environment", [{"FASTRTPS_DEFAULT_PROFILES_FILE": "mine.xml"}, {"FASTDDS_BUILTIN_TRANSPORTS": "LARGE_DATA"}]
)
def test_user_middleware_settings_take_precedence(monkeypatch, tmp_path, user_environment):
    def configure_environment(initial_environment):
        with monkeypatch.context() as patch:
            patch.setattr(os, "environ", environment := dict(initial_environment))
            configure_receive_buffer()
        return environment

    monkeypatch.chdir(tmp_path)
    assert configure_environment({}) == {"FASTRTPS_DEFAULT_PROFILES_FILE": str(PROFILE_PATH)}
    assert configure_environment(user_environment) == user_environment
    Path("DEFAULT_FASTRTPS_PROFILES.xml").touch()
    assert configure_environment({}) == {}


def test_loopback_profile_discovers_100_participants():
    assert "<maxInitialPeersRange>100<" in (ROOT / "ros/loopback.xml").read_text()


def test_documented_installation_upgrades_pip_first():
    """The pip of Ubuntu 22.04 would install an empty package named UNKNOWN."""
    first_command, *_ = re.findall(
        r"^pip install [^#\n]*", (ROOT / "docs/ros2.md").read_text(encoding="utf-8"), re.MULTILINE
    )
    assert first_command.strip() == "pip install --upgrade pip"
