"""An image subscription that adopts the message type and the reliability of the camera's publisher."""

from collections.abc import Callable
from typing import Any, NamedTuple

from rclpy.clock import Clock
from rclpy.node import Node
from rclpy.qos import QoSProfile, ReliabilityPolicy
from sensor_msgs.msg import CompressedImage, Image

_IMAGE_TOPIC = "image"
_COMPRESSED_SUFFIX = "/compressed"  # The convention of image_transport.
_MESSAGE_TYPES = {"sensor_msgs/msg/Image": Image, "sensor_msgs/msg/CompressedImage": CompressedImage}
# The ROS graph is polled, because rclpy does not expose its change events.
_POLL_SECONDS_WITHOUT_PUBLISHER = 0.05
_POLL_SECONDS_WITH_PUBLISHER = 0.25


class _Stream(NamedTuple):
    topic: str
    message_type: type
    is_reliable: bool


class CameraSubscription:
    """Subscribes reliably if every publisher is reliable, and otherwise with best effort.

    Best effort matches every publisher, but loses a whole frame if one fragment is lost. A subscription exists even
    without a publisher, because bridges and discovery servers announce a publisher only to its subscribers.
    """

    def __init__(self, node: Node, clock: Clock, callback: Callable[[Any], None], reliable: bool | None) -> None:
        """Subscribe `node`, and pass each image to `callback`. If `reliable` is None, it follows the publishers."""
        self._node = node
        self._callback = callback
        self._reliable = reliable
        self.topic: str = node.resolve_topic_name(_IMAGE_TOPIC)
        default_type = CompressedImage if self.topic.endswith(_COMPRESSED_SUFFIX) else Image
        self._subscribe(self._find_published_stream() or _Stream(_IMAGE_TOPIC, default_type, bool(reliable)))
        self._timer = node.create_timer(_POLL_SECONDS_WITHOUT_PUBLISHER, self._poll_publishers, clock=clock)

    @property
    def has_publisher(self) -> bool:
        return self._find_published_stream() is not None

    def _find_published_stream(self) -> _Stream | None:
        """Return the published stream, or None. Raw images are preferred, which avoids encoding and decoding."""
        for topic in (_IMAGE_TOPIC, self.topic + _COMPRESSED_SUFFIX):
            publishers = self._node.get_publishers_info_by_topic(self._node.resolve_topic_name(topic))
            for type_name, message_type in _MESSAGE_TYPES.items():
                policies = {
                    publisher.qos_profile.reliability for publisher in publishers if publisher.topic_type == type_name
                }
                if policies:
                    is_reliable = policies == {ReliabilityPolicy.RELIABLE} if self._reliable is None else self._reliable
                    return _Stream(topic, message_type, is_reliable)
        return None

    def _poll_publishers(self) -> None:
        stream = self._find_published_stream()
        period_seconds = _POLL_SECONDS_WITH_PUBLISHER if stream else _POLL_SECONDS_WITHOUT_PUBLISHER
        self._timer.timer_period_ns = round(1e9 * period_seconds)
        if stream and stream != self._stream:
            self._node.destroy_subscription(self._subscription)
            self._subscribe(stream)

    def _subscribe(self, stream: _Stream) -> None:
        reliability = ReliabilityPolicy.RELIABLE if stream.is_reliable else ReliabilityPolicy.BEST_EFFORT
        qos = QoSProfile(depth=1, reliability=reliability)  # Only the newest image is queued.
        self._subscription = self._node.create_subscription(stream.message_type, stream.topic, self._callback, qos)
        self._stream = stream
        details = f"{stream.message_type.__name__}, {'reliable' if stream.is_reliable else 'best effort'}"
        self._node.get_logger().info(f"Subscribed to {self._subscription.topic_name} ({details})")
