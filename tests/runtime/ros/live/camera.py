"""python -m tests.runtime.ros.live.camera NAMESPACE FORMAT:RELIABILITY:WIDTH:HEIGHT...

For each case, publishes 20 frames once each, and prints how many of them get a classification.
"""

import array
import io
import sys
from contextlib import suppress

import numpy as np
import rclpy
from PIL import Image as PillowImage
from rclpy.qos import QoSProfile, ReliabilityPolicy
from sensor_msgs.msg import CompressedImage, Image
from vision_msgs.msg import Classification

from tests.polling import WaitTimeoutError, wait_until

FRAME_COUNT = 20
MAX_LOST_FRAMES = 2
RESULT_TIMEOUT_SECONDS = 8
DISCOVERY_TIMEOUT_SECONDS = 60


def spin_until(node, condition, timeout_seconds):
    """Spin `node` for at most `timeout_seconds`, and return whether `condition` became true."""
    with suppress(WaitTimeoutError):
        wait_until(condition, timeout_seconds, sleep=lambda seconds: rclpy.spin_once(node, timeout_sec=seconds))
    return bool(condition())


def create_message(image_format, width, height):
    pixels = np.random.default_rng(0).integers(0, 256, (height, width, 3), np.uint8)  # Noise makes a large JPEG.
    if image_format == "raw":
        data = array.array("B", pixels.tobytes())
        return Image(height=height, width=width, encoding="rgb8", step=3 * width, data=data)
    PillowImage.fromarray(pixels).save(file := io.BytesIO(), "JPEG")
    return CompressedImage(format="jpeg", data=array.array("B", file.getvalue()))


def count_classified_frames(node, classified_ids, case):
    image_format, reliability, width, height = case.split(":")
    message = create_message(image_format, int(width), int(height))
    topic = "image" if image_format == "raw" else "image/compressed"
    qos = QoSProfile(depth=10, reliability=ReliabilityPolicy[reliability])
    publisher = node.create_publisher(type(message), topic, qos)
    spin_until(
        node,
        lambda: publisher.get_subscription_count() and node.count_publishers("tclds/classification"),
        DISCOVERY_TIMEOUT_SECONDS,
    )
    classified_count = 0
    for index in range(FRAME_COUNT):
        message.header.frame_id = f"{case} {index}"
        publisher.publish(message)
        classified_count += spin_until(node, lambda: message.header.frame_id in classified_ids, RESULT_TIMEOUT_SECONDS)
        if index + 1 - classified_count > MAX_LOST_FRAMES:
            break
    node.destroy_publisher(publisher)
    return classified_count


if __name__ == "__main__":
    rclpy.init(args=[])
    node = rclpy.create_node("camera", namespace=sys.argv[1])
    classified_ids = set()
    node.create_subscription(
        Classification, "tclds/classification", lambda message: classified_ids.add(message.header.frame_id), 10
    )
    print(*(count_classified_frames(node, classified_ids, case) for case in sys.argv[2:]))
