"""Parses a user's camera or video specification, and opens it with OpenCV."""

import numbers
import os
import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from tclds_rt.errors import TcldsError, redact_address, redact_url, require_module
from tclds_rt.images.containers import is_truncated
from tclds_rt.images.directories import VIDEO_SUFFIXES
from tclds_rt.video.animations import AnimationCapture, is_animation
from tclds_rt.video.errors import CameraUnavailableError, VideoReadError
from tclds_rt.video.ffmpeg import set_ffmpeg_environment, suppress_opencv_warnings

cv2 = require_module("cv2")

TIMEOUT_SECONDS = 5  # For opening a stream, and for each read.
_CSI_PIPELINE = (
    "nvarguscamerasrc sensor-id={} ! video/x-raw(memory:NVMM),width=1280,height=720,framerate=30/1 ! "
    "nvvidconv ! video/x-raw,format=BGRx"
)
_PIPELINE_SINK = " ! videoconvert ! video/x-raw,format=BGR ! appsink sync=false max-buffers=1"
# VGA is twice a pretrained model's input size, and every USB camera supports it at its full frame rate.
_USB_PROPERTIES = {cv2.CAP_PROP_FRAME_WIDTH: 640, cv2.CAP_PROP_FRAME_HEIGHT: 480, cv2.CAP_PROP_FPS: 30}
_USB_ERROR_HINT = "check that it is plugged in, and that no other program is using it"


@dataclass(frozen=True)
class Source:
    """The arguments that open a camera, a stream or a video file."""

    name: str
    """The display name, without any password."""
    address: str | int = field(repr=False)
    """The first argument of `cv2.VideoCapture`, which may contain a password."""
    api: int
    """The OpenCV back end, such as `cv2.CAP_FFMPEG`."""
    error_hint: str
    """The end of the error message if the source cannot be opened."""
    path: Path | None = None
    """Set only for a video file."""

    def open_capture(self) -> Any:
        """Return an open `cv2.VideoCapture` or `AnimationCapture`, or raise `TcldsError`."""
        if self.path:
            return self._open_video(self.path)
        if self.api == cv2.CAP_GSTREAMER and not has_gstreamer():
            raise TcldsError(
                f"{self.name} needs an OpenCV with GStreamer, which pip's build lacks: uninstall "
                "opencv-python-headless, and use JetPack's or your distribution's OpenCV from a venv created with "
                "--system-site-packages"
            )
        if self.api == cv2.CAP_FFMPEG:
            set_ffmpeg_environment()
        with suppress_opencv_warnings():
            capture = cv2.VideoCapture(self.address, self.api, self._get_open_parameters())
        if not capture.isOpened():
            raise self.create_open_error()
        if self.api == cv2.CAP_V4L2:
            for property_id, value in _USB_PROPERTIES.items():
                capture.set(property_id, value)  # The driver selects the nearest supported mode.
        return capture

    def is_live(self, capture: Any) -> bool:
        """Return whether `capture`, opened from this source, is a live stream and not a video."""
        # Only HTTP and pipelines can be either. An RTSP server may report a frame count for a live stream.
        if self.api == cv2.CAP_GSTREAMER or str(self.address).startswith(("http://", "https://")):
            return capture.get(cv2.CAP_PROP_FRAME_COUNT) <= 1
        return self.path is None

    def create_open_error(self) -> TcldsError:
        """Return the error to raise if this source cannot be opened."""
        return (VideoReadError if self.path else CameraUnavailableError)(self.name, self.error_hint)

    def _open_video(self, path: Path) -> Any:
        if is_animation(path):
            return AnimationCapture(path)
        if (capture := open_file_capture(path)).isOpened():
            return capture
        try:
            with path.open("rb") as file:
                is_file_truncated = is_truncated(file)
        except OSError as error:
            raise VideoReadError(self.name, str(error.strerror)) from error
        raise VideoReadError(self.name, "the video is truncated") if is_file_truncated else self.create_open_error()

    def _get_open_parameters(self) -> list[int]:
        if self.api != cv2.CAP_FFMPEG:
            return []
        timeout_ms = 1000 * TIMEOUT_SECONDS
        parameters = [cv2.CAP_PROP_OPEN_TIMEOUT_MSEC, timeout_ms, cv2.CAP_PROP_READ_TIMEOUT_MSEC, timeout_ms]
        if hasattr(cv2, "CAP_PROP_N_THREADS"):  # OpenCV 4.6 lacks it.
            parameters += [cv2.CAP_PROP_N_THREADS, 1]  # Each additional decoding thread adds one frame of latency.
        return parameters


def parse_source(source: int | str | os.PathLike[str]) -> Source:
    """Parse `source`: a camera index, a file, a device path, `csi://N`, an RTSP or HTTP URL or a GStreamer pipeline."""
    if not isinstance(source, numbers.Integral | str | os.PathLike):
        raise TcldsError(f"a source must be a camera index, a path or a URL, not {type(source).__name__}")
    text = str(source).strip()
    if re.fullmatch(r"[0-9]{1,2}", text):  # OpenCV interprets an index of 100 or more as a back end's id.
        # By default, JetPack's OpenCV selects GStreamer and the largest raw mode, at about two frames per second.
        api = cv2.CAP_V4L2 if sys.platform == "linux" else cv2.CAP_ANY
        return Source(f"camera {text}", int(text), api, _USB_ERROR_HINT)
    for file_name in (str(source), text):
        if os.path.isfile(file_name):  # noqa: PTH113  # `Path.is_file` may raise for text that is not a path.
            return create_file_source(Path(file_name))
    if text.startswith("/dev/"):
        return Source(text, text, cv2.CAP_V4L2, _USB_ERROR_HINT)
    if sensor := re.fullmatch(r"csi://([0-9]+)", text):
        hint = "check its cable, and try `sudo systemctl restart nvargus-daemon`"
        return Source(text, _CSI_PIPELINE.format(sensor[1]) + _PIPELINE_SINK, cv2.CAP_GSTREAMER, hint)
    if scheme := re.match(r"(rtsps?|https?)(?=://)", text, re.IGNORECASE):
        hint = "check the address, the password and the network. Percent-encode / ? # and spaces in a password"
        return Source(redact_url(text), scheme[0].lower() + text[scheme.end() :], cv2.CAP_FFMPEG, hint)
    if "!" in text and (element := re.match(r"(\w+)[ !].*", text, re.DOTALL)):
        pipeline = text if "appsink" in text else text + _PIPELINE_SINK
        return Source(f"the {element[1]} pipeline", pipeline, cv2.CAP_GSTREAMER, "test it with gst-launch-1.0")
    raise TcldsError(
        f"{redact_address(text)} is not a camera or a video: expected a camera index, /dev/video0, csi://0, "
        "a URL that starts with rtsp:// or http://, a GStreamer pipeline or a file"
    )


def is_video(path: Path) -> bool:
    """Return whether `path` has a video suffix or is an animated image."""
    return path.suffix.lower() in VIDEO_SUFFIXES or is_animation(path)


def create_file_source(path: Path) -> Source:
    """Return the source for the video file at `path`."""
    return Source(str(path), str(path), cv2.CAP_FFMPEG, "not a video in a supported format", path)


def open_file_capture(path: Path) -> Any:
    """Return a `cv2.VideoCapture` for the file at `path`. The caller must check `isOpened`."""
    set_ffmpeg_environment()
    with suppress_opencv_warnings(), use_utf8_path(path) as utf8_path:
        return cv2.VideoCapture(utf8_path, cv2.CAP_FFMPEG)


@contextmanager
def use_utf8_path(path: Path) -> Iterator[str]:
    """Yield `path`, or a temporary symbolic link to it if it is not valid UTF-8, which would crash OpenCV."""
    path_bytes = os.fsencode(path.absolute())
    decoded_path = path_bytes.decode(errors="ignore")
    if decoded_path.encode() == path_bytes:
        yield decoded_path
        return
    import tempfile

    with tempfile.TemporaryDirectory() as directory:
        link = Path(directory, "video" + Path(decoded_path).suffix)
        link.symlink_to(path.absolute())
        yield str(link)


def has_gstreamer() -> bool:
    """Return whether the installed OpenCV has the GStreamer back end."""
    return cv2.videoio_registry.hasBackend(cv2.CAP_GSTREAMER)
