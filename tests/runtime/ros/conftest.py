import importlib.util

# If this interpreter has no ROS, test_under_ros.py runs the `live` directory in one that does.
collect_ignore = [] if importlib.util.find_spec("rclpy") else ["live"]
