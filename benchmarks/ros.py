""".venv-ros/bin/python benchmarks/ros.py: the ROS 2 node's overhead over the library's time per frame."""

import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from time import perf_counter

import numpy as np
import rclpy
from frames import FRAME_SIZES, load_sample_frames
from rclpy.executors import SingleThreadedExecutor
from rclpy.node import Node
from rclpy.parameter import Parameter
from rclpy.qos import qos_profile_sensor_data
from sensor_msgs.msg import Image
from std_msgs.msg import Header
from vision_msgs.msg import Classification

from tclds_rt import Classifier
from tclds_rt.ros.encodings import decode_image
from tclds_rt.ros.messages import create_image_message
from tclds_rt.ros.node import ClassifierNode

sys.path.append(str(Path(__file__).parents[1]))
from tests.runtime.ros.loopback import restrict_ros_to_loopback

ROUND_COUNT = 20
RESULT_TIMEOUT_SECONDS = 5


class NodeHarness:
    """A camera and a subscriber for `node`. One thread runs them alternately, so that the node is timed alone."""

    def __init__(self, node: ClassifierNode) -> None:
        self._node = node
        for timer in node.timers:  # `spin_once` runs one callback, which must be the image callback.
            timer.cancel()
        self._results: list[Classification] = []
        peer = Node("peer")
        self._camera = peer.create_publisher(Image, "image", qos_profile_sensor_data)
        peer.create_subscription(Classification, "tclds/classification", self._results.append, 1)
        self._node_executor = create_executor(node)
        self._peer_executor = create_executor(peer)
        self._idle_node = Node("idle")
        self._idle_node.create_subscription(Image, "ignored", lambda _: None, qos_profile_sensor_data)
        self._idle_camera = peer.create_publisher(Image, "ignored", qos_profile_sensor_data)
        self._idle_executor = create_executor(self._idle_node)

    def time_node(self, image: Image) -> float:
        """Return the milliseconds from `image` being queued in the middleware to its result being published."""
        self._results.clear()
        self._camera.publish(image)
        elapsed_ms = time_call_ms(self._node_executor.spin_once)
        self._peer_executor.spin_once(RESULT_TIMEOUT_SECONDS)
        if not self._results:
            raise RuntimeError(f"the node published no result within {RESULT_TIMEOUT_SECONDS} s")
        return elapsed_ms

    def time_library(self, image: Image) -> float:
        """Return the milliseconds that `classify` takes for `image`."""
        frame = decode_image(image)
        return time_call_ms(lambda: self._node.classifier.classify(frame))

    def time_rclpy(self, image: Image) -> float:
        """Return the milliseconds to deliver `image` to an empty callback: the minimum for any Python node."""
        self._idle_camera.publish(image)
        return time_call_ms(self._idle_executor.spin_once)


def create_executor(node: Node) -> SingleThreadedExecutor:
    executor = SingleThreadedExecutor()
    executor.add_node(node)
    return executor


def time_call_ms(function: Callable[[], object]) -> float:
    start_time = perf_counter()
    function()
    return 1000 * (perf_counter() - start_time)


def print_overhead(node: ClassifierNode) -> None:
    harness = NodeHarness(node)
    timers = (harness.time_library, harness.time_node, harness.time_rclpy)
    print(f"{node.classifier.summary}, median ms per frame")
    print(f"{'':14}{'library':>9}{'node':>9}{'overhead':>10}{'rclpy alone':>13}{'overhead without rclpy':>24}")
    for size_name, size in FRAME_SIZES.items():
        images = [create_image_message(Header(), frame[..., ::-1]) for frame in load_sample_frames(size)]
        times_ms = [[timer(image) for timer in timers] for image in images * ROUND_COUNT]
        library_ms, node_ms, rclpy_ms = np.median(times_ms[len(images) :], axis=0)  # The first round is a warm-up.
        overhead = node_ms / library_ms - 1
        net_overhead = (node_ms - rclpy_ms) / library_ms - 1
        print(f"{size_name:14}{library_ms:9.2f}{node_ms:9.2f}{overhead:10.0%}{rclpy_ms:13.2f}{net_overhead:24.0%}")


def main() -> None:
    with tempfile.TemporaryDirectory() as directory:
        restrict_ros_to_loopback(Path(directory))
        rclpy.init()  # Parses --ros-args -p NAME:=VALUE.
        gallery = str(Path(directory, "gallery"))
        with Classifier(gallery, threads=1) as classifier:
            classifier.enroll_classes({str(index): frame for index, frame in enumerate(load_sample_frames((800, 600)))})
        node = ClassifierNode(parameter_overrides=[Parameter("gallery", value=gallery)])
        try:
            print_overhead(node)
        finally:
            node.destroy_node()
            rclpy.try_shutdown()


if __name__ == "__main__":
    main()
