"""The node, which subscribes to images and publishes classifications or detections."""

import time
from typing import Any

from rcl_interfaces.msg import ParameterDescriptor, SetParametersResult
from rclpy.clock import Clock, ClockType
from rclpy.node import Node
from rclpy.parameter import Parameter
from sensor_msgs.msg import CompressedImage, Image
from std_msgs.msg import Header, String
from vision_msgs.msg import Classification, Detection2DArray

from tclds_rt.errors import TcldsError, escape_unprintable
from tclds_rt.gallery.store import EmptyGalleryError
from tclds_rt.images.frames import Frame
from tclds_rt.live.stream import StreamProcessor
from tclds_rt.live.tracks import Tracks
from tclds_rt.recognition.task import Task
from tclds_rt.ros.encodings import decode_compressed_image, decode_image
from tclds_rt.ros.messages import (
    create_classification_message,
    create_crossing_message,
    create_detections_message,
    create_overlay_message,
    create_verdict_message,
)
from tclds_rt.ros.services import GalleryServices
from tclds_rt.ros.settings import Settings, reject_misspelled_names
from tclds_rt.ros.subscription import CameraSubscription

_WARNING_INTERVAL_SECONDS = 30
_FIRST_IMAGE_TIMEOUT_SECONDS = 10
_RESULT_QUEUE_DEPTH = 10
_CROSSING_QUEUE_DEPTH = 100
_OVERLAY_QUEUE_DEPTH = 1


class ClassifierNode(Node):
    """The tclds node, for a single-threaded executor. `options` are passed to rclpy's `Node`."""

    def __init__(self, name: str = "tclds", **options: Any) -> None:
        super().__init__(name, **options)
        try:
            self.settings = self._declare_settings()
            self.classifier = self.settings.open_classifier()
            self._processor = self._create_processor()
        except BaseException:
            super().destroy_node()
            raise
        self.add_on_set_parameters_callback(self._update_settings)
        self._was_gallery_empty = False
        # The publishers are reliable, which matches both reliable and best-effort subscribers.
        if self.settings.task is Task.CLASSIFY:
            self._classification_publisher = self.create_publisher(
                Classification, "~/classification", _RESULT_QUEUE_DEPTH
            )
            self._verdict_publisher = self.create_publisher(Classification, "~/verdict", _RESULT_QUEUE_DEPTH)
        else:
            self._detections_publisher = self.create_publisher(Detection2DArray, "~/detections", _RESULT_QUEUE_DEPTH)
        if self.settings.line:
            self._crossing_publisher = self.create_publisher(String, "~/crossings", _CROSSING_QUEUE_DEPTH)
        self._overlay_publisher = self.create_publisher(Image, "~/overlay", _OVERLAY_QUEUE_DEPTH)
        clock = Clock(clock_type=ClockType.STEADY_TIME)  # The node's own clock stops while a simulation is paused.
        self._first_image_timer = self.create_timer(_FIRST_IMAGE_TIMEOUT_SECONDS, self._warn_no_images, clock=clock)
        reliable = None if self.settings.reliable == "auto" else self.settings.reliable
        self._camera = CameraSubscription(self, clock, self._handle_image, reliable)
        self._gallery_services = GalleryServices(
            self, clock, self.classifier, lambda: self.settings, self._camera.topic
        )

    def destroy_node(self) -> None:
        self.classifier.close()
        super().destroy_node()

    def _create_processor(self) -> StreamProcessor:
        settings = self.settings
        return StreamProcessor(
            self.classifier.get_predictor(settings.task),
            settings.roi,
            smooth=settings.smooth and settings.task is Task.CLASSIFY,
            track=settings.job == "track",
            line=settings.line or None,
        )

    def _declare_settings(self) -> Settings:
        reject_misspelled_names(self._parameter_overrides)
        values = {}
        for name, field in Settings.model_fields.items():
            # `Settings` checks the types. ROS would reject 1 for 1.0, and a pixel box in place of a normalized one.
            descriptor = ParameterDescriptor(
                description=field.description, read_only=bool(field.frozen), dynamic_typing=True
            )
            default = list(map(float, field.default)) if isinstance(field.default, tuple) else field.default
            values[name] = self.declare_parameter(name, default, descriptor).value
        return Settings().merge_values(values)

    def _update_settings(self, parameters: list[Parameter]) -> SetParametersResult:
        previous_settings = self.settings
        try:
            self.settings = self.settings.merge_values({parameter.name: parameter.value for parameter in parameters})
        except TcldsError as error:
            return SetParametersResult(successful=False, reason=str(error))
        self.classifier.threshold = self.settings.fixed_threshold
        self._processor.roi = self.settings.roi  # Detection keeps its processor, so that tracks keep their ids.
        if self.settings.task is Task.CLASSIFY and self.settings != previous_settings:
            self._processor = self._create_processor()
        return SetParametersResult(successful=True)

    def _warn_no_images(self) -> None:
        self._first_image_timer.cancel()
        advice = (
            "best effort drops images that are larger than the middleware's buffers: see Large images in docs/ros2.md"
            if self._camera.has_publisher
            else "the topic has no publisher: start the camera, or remap with -r image:=TOPIC"
        )
        self.get_logger().warning(f"No image has been received on {self._camera.topic}; {advice}")

    def _handle_image(self, image: Image | CompressedImage) -> None:
        self._first_image_timer.cancel()
        try:
            frame = decode_image(image) if isinstance(image, Image) else decode_compressed_image(image)
            self._gallery_services.add_frame(frame)
            result = self._process_frame(frame)
        except TcldsError as error:
            warning = escape_unprintable(f"Skipping images: {error}")
            self.get_logger().warning(warning, throttle_duration_sec=_WARNING_INTERVAL_SECONDS)
            return
        self._publish_result(image.header, frame, result)
        if self._overlay_publisher.get_subscription_count():
            self._overlay_publisher.publish(create_overlay_message(image.header, frame, result))

    def _publish_result(self, header: Header, frame: Frame, result: Any) -> None:
        if self.settings.task is Task.CLASSIFY:
            self._classification_publisher.publish(create_classification_message(header, result))
            if self._verdict_publisher.get_subscription_count():
                self._verdict_publisher.publish(create_verdict_message(header, result))
            return
        self._detections_publisher.publish(create_detections_message(header, frame, result))
        for crossing in result.crossings if isinstance(result, Tracks) else ():
            self._crossing_publisher.publish(create_crossing_message(header, crossing))

    def _process_frame(self, frame: Frame) -> Any:
        """Return the result for `frame`, or None while the gallery is empty."""
        try:
            # Some camera drivers leave the header's stamp at zero.
            result = self._processor.process_frame(frame, time.monotonic())
        except EmptyGalleryError:
            if not self._was_gallery_empty:
                self.get_logger().warning("The gallery is empty: every result is unknown until a class is enrolled")
            self._was_gallery_empty = True
            return None
        self._was_gallery_empty = False
        return result
