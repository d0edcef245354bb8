"""Isolates the tests and the benchmark from the network, and from other ROS nodes on this machine."""

import os
import sys
from pathlib import Path


def restrict_ros_to_loopback(log_directory: Path) -> None:
    """Configure this process and its children, with logs in `log_directory`. Call this before `rclpy.init`."""
    for name in ("ROS_DISCOVERY_SERVER", "ROS_STATIC_PEERS", "ROS_LOCALHOST_ONLY", "FASTDDS_DEFAULT_PROFILES_FILE"):
        os.environ.pop(name, None)
    os.environ.setdefault("AMENT_PREFIX_PATH", sys.prefix)
    os.environ.update(
        RMW_IMPLEMENTATION="rmw_fastrtps_cpp",
        FASTRTPS_DEFAULT_PROFILES_FILE=str(Path(__file__).resolve().parents[3] / "ros/loopback.xml"),
        ROS_AUTOMATIC_DISCOVERY_RANGE="SYSTEM_DEFAULT",  # Only the profile restricts discovery.
        ROS_DOMAIN_ID=str(60 + os.getpid() % 40),
        ROS_LOG_DIR=str(log_directory),
    )
