"""The services that list, enroll and remove classes."""

import json
from collections.abc import Awaitable, Callable
from typing import Any, NamedTuple, TypeAlias

from rcl_interfaces.msg import ParameterValue
from rcl_interfaces.srv import SetParametersAtomically
from rclpy.callback_groups import ReentrantCallbackGroup
from rclpy.clock import Clock
from rclpy.node import Node
from rclpy.task import Future
from std_srvs.srv import Trigger

from tclds_rt.classifier import Classifier
from tclds_rt.errors import TcldsError, escape_unprintable
from tclds_rt.gallery.store import validate_class_name
from tclds_rt.images.frames import Frame
from tclds_rt.live.recording import Recording
from tclds_rt.ros.settings import Settings

_Handler: TypeAlias = Callable[[Any], Awaitable[str]]
"""Executes a request, and returns the message of the response."""


class _ActiveRecording(NamedTuple):
    recording: Recording
    finished: Future


class GalleryServices:
    """The handlers are coroutines, so that the single executor thread receives images while an enrollment waits."""

    def __init__(
        self, node: Node, clock: Clock, classifier: Classifier, get_settings: Callable[[], Settings], topic: str
    ) -> None:
        """Create the services on `node`. `get_settings` returns the current settings, and `topic` names the camera."""
        self._node = node
        self._classifier = classifier
        self._get_settings = get_settings
        self._topic = topic
        self._active: _ActiveRecording | None = None
        self._callback_group = ReentrantCallbackGroup()
        self._recording_timer = node.create_timer(1, self._finish_recording, clock=clock)
        self._recording_timer.cancel()  # Each recording sets the period and restarts it.
        # No other type that every ROS installation has takes a string and returns a success flag and a reason.
        self._create_service(SetParametersAtomically, "~/enroll", self._enroll_class)
        self._create_service(Trigger, "~/enroll_background", self._enroll_background)
        if get_settings().allow_remove:  # Any participant in the ROS domain can call a service.
            self._create_service(SetParametersAtomically, "~/remove", self._remove_class)
            self._create_service(Trigger, "~/remove_background", self._remove_background)
        node.create_service(Trigger, "~/classes", self._list_classes)

    def add_frame(self, frame: Frame) -> None:
        """Add `frame` to the active recording, if there is one."""
        if self._active:
            self._active.recording.add_frame(frame)

    def _create_service(self, service_type: type, name: str, handler: _Handler) -> None:
        async def handle_request(request: Any, response: Any) -> Any:
            try:
                message = await handler(request)
                success = True
            except TcldsError as error:
                message = str(error)
                success = False
            self._node.get_logger().info(escape_unprintable(message if success else f"Request rejected: {message}"))
            if service_type is Trigger:
                response.success = success
                response.message = message
            else:
                response.result.successful = success
                response.result.reason = message
            return response

        self._node.create_service(service_type, name, handle_request, callback_group=self._callback_group)

    async def _enroll_class(self, request: Any) -> str:
        class_name = _parse_class_name(request)
        recording = await self._record_frames()
        backgrounds = map(self._classifier.photo, self._classifier.background_ids)
        image_count = self._classifier.enroll(class_name, recording.select_keyframes(backgrounds))
        return f"New images of {class_name!r}: {image_count}"

    async def _enroll_background(self, _: Any) -> str:
        recording = await self._record_frames()
        image_count = self._classifier.enroll_background(recording.select_background_keyframes())
        return f"New images of the background: {image_count}"

    async def _remove_class(self, request: Any) -> str:
        class_name = _parse_class_name(request)
        self._classifier.remove(class_name)
        return f"Removed {class_name!r}"

    async def _remove_background(self, _: Any) -> str:
        self._classifier.remove_background()
        return "Removed the background"

    def _list_classes(self, _: Any, response: Any) -> Any:
        try:
            response.message = json.dumps(self._classifier.classes, ensure_ascii=False)
            response.success = True
        except TcldsError as error:
            response.message = str(error)
            response.success = False
        return response

    async def _record_frames(self) -> Recording:
        """Record for `enroll_seconds`, and return the recording."""
        if self._active:
            raise TcldsError("another enrollment is in progress: call again after it has responded")
        settings = self._get_settings()
        recording = Recording(self._topic, settings.roi, settings.enroll_photos)
        finished = Future()
        self._active = _ActiveRecording(recording, finished)
        self._recording_timer.timer_period_ns = round(settings.enroll_seconds * 1e9)
        self._recording_timer.reset()
        self._node.get_logger().info(f"Recording for {settings.enroll_seconds:g} s")
        await finished
        return recording

    def _finish_recording(self) -> None:
        self._recording_timer.cancel()
        active = self._active
        self._active = None
        if active:
            active.finished.set_result(None)


def _parse_class_name(request: Any) -> str:
    if len(request.parameters) != 1 or request.parameters[0].value != ParameterValue():
        raise TcldsError("the request must name one class, with no value, as in {parameters: [{name: mug}]}")
    return validate_class_name(request.parameters[0].name)
