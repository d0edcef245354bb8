"""The ROS 2 node: `python -m tclds_rt.ros`. docs/ros2.md describes it."""
