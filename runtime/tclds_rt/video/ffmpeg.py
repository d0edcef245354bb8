"""Configures OpenCV's FFmpeg back end for streams that are reopened repeatedly."""

import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager

from tclds_rt.images.frames import cv2

_ENVIRONMENT_DEFAULTS = {
    "OPENCV_FFMPEG_LOGLEVEL": "-8",  # Otherwise FFmpeg logs on every attempt.
    "OPENCV_FFMPEG_IS_THREAD_SAFE": "1",  # Otherwise a stream that hangs blocks all others from opening.
}
_OPENCV_LOG_LEVEL_ERROR = 2
_log_level_lock = threading.Lock()
_saved_log_levels: list[int] = []  # One for each thread that is opening a stream. The first is the host program's.


def set_ffmpeg_environment() -> None:
    """Set the environment variables that OpenCV reads when it first uses FFmpeg, unless they are already set."""
    for name, value in _ENVIRONMENT_DEFAULTS.items():
        os.environ.setdefault(name, value)


@contextmanager
def suppress_opencv_warnings() -> Iterator[None]:
    """Hide OpenCV's warnings that its locks are disabled and that a source did not open, which the caller reports."""
    opencv_log = cv2 if hasattr(cv2, "setLogLevel") else cv2.utils.logging
    with _log_level_lock:
        _saved_log_levels.append(opencv_log.getLogLevel())
        opencv_log.setLogLevel(min(_saved_log_levels[0], _OPENCV_LOG_LEVEL_ERROR))
    try:
        yield
    finally:
        with _log_level_lock:
            opencv_log.setLogLevel(_saved_log_levels.pop())
