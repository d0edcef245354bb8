"""Sizes the receive buffer of Fast DDS, the default ROS middleware, for full frames."""

import os
from pathlib import Path

PROFILE_PATH = Path(__file__).with_name("fastdds.xml")
_PROFILE_VARIABLE = "FASTRTPS_DEFAULT_PROFILES_FILE"
_CONFIG_VARIABLES = (_PROFILE_VARIABLE, "FASTDDS_DEFAULT_PROFILES_FILE", "FASTDDS_BUILTIN_TRANSPORTS")


def configure_receive_buffer() -> None:
    """Select the node's Fast DDS profile, unless the user has configured Fast DDS. Call this before `rclpy.init`."""
    if not any(map(os.environ.get, _CONFIG_VARIABLES)) and not any(Path().glob("DEFAULT_FAST*_PROFILES.xml")):
        os.environ[_PROFILE_VARIABLE] = str(PROFILE_PATH)
