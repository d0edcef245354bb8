"""Runs the node until SIGINT or SIGTERM. The exit status is 0 after a signal, and 1 if the node could not start."""

import logging
import signal
import sys

from tclds_rt.errors import TcldsError, escape_unprintable
from tclds_rt.ros.middleware import configure_receive_buffer
from tclds_rt.terminal import print_message, set_log_handler


class _RosLogHandler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        from rclpy.logging import get_logger

        # rclpy allows only one severity per call site.
        if record.levelno >= logging.WARNING:
            get_logger("tclds").warning(escape_unprintable(record.getMessage()))
        else:
            get_logger("tclds").info(escape_unprintable(record.getMessage()))


def _install_signal_handlers() -> None:
    """Exit on a signal, even during a download or an enrollment. rclpy wakes its executor before it calls these."""
    is_stopping = False

    def handle_signal(*_: object) -> None:
        nonlocal is_stopping
        # Under `ros2 launch`, Ctrl-C arrives twice, and the second signal must not interrupt the cleanup.
        if not is_stopping:
            is_stopping = True
            sys.exit(0)

    for signal_number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(signal_number, handle_signal)


def _run_node() -> None:
    try:
        import rclpy

        from tclds_rt.ros.node import ClassifierNode
    except ImportError as error:
        raise TcldsError(
            f"{str(error).splitlines()[0]}: source /opt/ros/DISTRO/setup.bash, use the Python version of that "
            "distribution, and install ros-DISTRO-vision-msgs"
        ) from error
    configure_receive_buffer()
    try:
        rclpy.init()
    except RuntimeError as error:
        raise TcldsError(f"ROS initialization failed: {error}") from error
    set_log_handler(_RosLogHandler())
    node = None
    try:
        rclpy.spin(node := ClassifierNode())
    except Exception:
        if rclpy.ok():  # Otherwise, a signal has shut down the context during the call that raised.
            raise
    finally:
        if node:
            node.destroy_node()
        rclpy.try_shutdown()


def main() -> None:
    _install_signal_handlers()
    try:
        _run_node()
    except TcldsError as error:
        print_message(f"error: {error}")
        sys.exit(1)


if __name__ == "__main__":
    main()
