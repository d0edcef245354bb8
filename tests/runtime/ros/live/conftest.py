import itertools
import shutil
import time
from typing import NamedTuple

import numpy as np
import pytest
import rclpy
from rcl_interfaces.msg import Parameter as ParameterMessage
from rcl_interfaces.srv import SetParametersAtomically
from rclpy.executors import SingleThreadedExecutor
from rclpy.node import Node
from rclpy.parameter import Parameter
from rclpy.qos import qos_profile_sensor_data
from sensor_msgs.msg import Image
from std_msgs.msg import Header
from std_srvs.srv import Trigger
from vision_msgs.msg import Classification

from tclds_rt import Classifier
from tclds_rt.ros.messages import create_image_message
from tclds_rt.ros.node import ClassifierNode
from tests.polling import wait_until
from tests.runtime.ros.loopback import restrict_ros_to_loopback

NAMESPACES = (f"/test{index}" for index in itertools.count())


class Response(NamedTuple):
    success: bool
    message: str


class Robot(Node):
    """The peer of the node under test: a best-effort camera, a result subscriber and a service client."""

    def __init__(self):
        super().__init__("robot", namespace=next(NAMESPACES))
        self.camera = self.create_publisher(Image, "image", qos_profile_sensor_data)
        self.received = []
        self._stamps = itertools.count(1)
        self.create_subscription(Classification, "tclds/classification", self.received.append, 100)
        self.shared_executor = SingleThreadedExecutor()
        self.shared_executor.add_node(self)

    def spin_until(self, condition, images=()):
        """Run the executor until `condition` is true and return its value. Publish the Pillow `images` in a cycle."""
        image_cycle = itertools.cycle(images)

        def spin(seconds):
            if images:
                self.camera.publish(self.create_message(next(image_cycle)))
            deadline = time.monotonic() + seconds
            while time.monotonic() < deadline:
                # The timeout is constant: a new one makes rclpy restart, and never advance past a pending service call.
                self.shared_executor.spin_once(0.01)

        return wait_until(condition, sleep=spin)

    def create_message(self, image):
        """Return the Pillow `image` as a 320 x 240 message with a unique stamp."""
        header = Header(frame_id="caméra")
        header.stamp.sec = next(self._stamps)
        header.stamp.nanosec = 123
        return create_image_message(header, np.asarray(image.resize((320, 240))))

    def request_result(self, message):
        """Publish `message` repeatedly, because best effort may drop it, and return its result."""

        def find_result_or_publish():
            result = next((result for result in self.received if result.header == message.header), None)
            if result is None:
                self.camera.publish(message)
            return result

        return self.spin_until(find_result_or_publish)

    def request_label(self, image):
        hypotheses = self.request_result(self.create_message(image)).results
        return hypotheses[0].class_id if hypotheses else None

    def start_call(self, service, *parameters):
        """Call `service`, and return a future. Each of `parameters` is a class name or an rclpy `Parameter`."""
        service_type = Trigger if service == "classes" or service.endswith("background") else SetParametersAtomically
        client = self.create_client(service_type, f"tclds/{service}")
        request = service_type.Request()
        if parameters:
            request.parameters = [
                ParameterMessage(name=parameter) if isinstance(parameter, str) else parameter.to_parameter_msg()
                for parameter in parameters
            ]
        self.spin_until(client.service_is_ready)
        return client.call_async(request)

    def call_service(self, service, *parameters, images=()):
        """Call `service` with `parameters`, publish `images` until it responds, and return its `Response`."""
        future = self.start_call(service, *parameters)
        self.spin_until(future.done, images)
        if isinstance(response := future.result(), Trigger.Response):
            return Response(response.success, response.message)
        return Response(response.result.successful, response.result.reason)

    def set_node_parameter(self, name, value):
        return self.call_service("set_parameters_atomically", Parameter(name, value=value))


@pytest.fixture(scope="session")
def ros_context(tmp_path_factory):
    restrict_ros_to_loopback(tmp_path_factory.mktemp("log"))
    rclpy.init(args=[])
    yield
    rclpy.shutdown()


@pytest.fixture
def robot(ros_context):
    robot = Robot()
    yield robot
    for node in robot.shared_executor.get_nodes():
        node.destroy_node()


@pytest.fixture(scope="session")
def enrolled_gallery(tmp_path_factory, load_sample_image):
    path = tmp_path_factory.mktemp("enrolled") / "enrolled.gallery"
    with Classifier(path, backend="cpu", threads=1) as classifier:
        classifier.enroll_classes({"cat": load_sample_image("chelsea"), "coffee": load_sample_image("coffee")})
    return path


@pytest.fixture
def gallery(enrolled_gallery, tmp_path):
    return shutil.copy(enrolled_gallery, tmp_path)


@pytest.fixture
def start_node(robot, gallery):
    """A function that starts a node in this process. The node runs only while the robot spins."""

    def start(wait_for_subscription=True, **settings):
        defaults = {"gallery": gallery, "backend": "cpu", "threads": 1, "smooth": False, "enroll_seconds": 1}
        overrides = [Parameter(name, value=value) for name, value in (defaults | settings).items()]
        node = ClassifierNode(namespace=robot.get_namespace(), parameter_overrides=overrides)
        robot.shared_executor.add_node(node)
        if wait_for_subscription:
            robot.spin_until(robot.camera.get_subscription_count)
        return node

    return start
