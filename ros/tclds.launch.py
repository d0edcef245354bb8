"""ros2 launch ros/tclds.launch.py image:=/camera/image_raw python:=$HOME/tclds-env/bin/python"""

from pathlib import Path

from launch import LaunchContext, LaunchDescription
from launch.actions import DeclareLaunchArgument, OpaqueFunction
from launch.substitutions import LaunchConfiguration
from launch_ros.actions import Node


def _require_params_file(context: LaunchContext) -> None:
    """Reject a missing `params_file`. launch_ros would ignore it, and start the node with its defaults."""
    if not Path(params_file := LaunchConfiguration("params_file").perform(context)).is_file():
        raise FileNotFoundError(
            f"params_file:={params_file} is not a file: pass its path, or omit it to use the defaults"
        )


def generate_launch_description() -> LaunchDescription:
    default_params_file = Path(__file__).resolve().with_name("tclds.yaml")
    return LaunchDescription(
        [
            DeclareLaunchArgument("image", default_value="/image_raw", description="The camera's topic"),
            DeclareLaunchArgument(
                "params_file", default_value=str(default_params_file), description="The node's parameter file"
            ),
            DeclareLaunchArgument("python", default_value="python3", description="A Python with tclds installed"),
            OpaqueFunction(function=_require_params_file),
            # Without a package, the executable is run directly, so colcon is not needed.
            Node(
                executable=LaunchConfiguration("python"),
                arguments=["-m", "tclds_rt.ros"],
                name="tclds",
                exec_name="tclds",
                parameters=[LaunchConfiguration("params_file")],
                remappings=[("image", LaunchConfiguration("image"))],
                output="screen",
            ),
        ]
    )
