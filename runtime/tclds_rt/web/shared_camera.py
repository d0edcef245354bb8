"""Shares one camera between concurrent requests, and waits for a camera that is unavailable at startup."""

import logging
import os
import threading
import time
from collections.abc import Callable
from contextlib import suppress

from tclds_rt.errors import TcldsError
from tclds_rt.video.cameras import Camera, CapturedFrame
from tclds_rt.video.errors import CameraUnavailableError, VideoReadError
from tclds_rt.video.sources import parse_source
from tclds_rt.web.schemas import CameraState

NO_FRAME_NUMBER = -1  # precedes the number of every frame
_FRAME_CACHE_SECONDS = 0.1
_RETRY_SECONDS = 1.0

log = logging.getLogger(__name__)


class SharedCamera:
    """A `Camera` returns each frame once, so the last frame is cached briefly for the other readers."""

    def __init__(self, source: str | os.PathLike[str], open_camera: Callable[..., Camera] = Camera) -> None:
        self._source = parse_source(source)
        self._open_camera = open_camera
        self.name = self._source.name
        self.error_message: str | None = None
        """Why the camera has never opened, or why a video ended early."""
        self._camera: Camera | None = None
        self._cached_frame: CapturedFrame | None = None
        self._last_read_time = 0.0
        self._read_lock = threading.Lock()
        self._opened = threading.Event()
        self._closed = threading.Event()
        self._retry_thread = threading.Thread(target=self._retry_until_connected, name="tclds camera")
        try:
            self._connect_camera()
        except CameraUnavailableError as error:  # a retry cannot resolve any other error
            log.warning("%s. Waiting for the camera", error)
            self.error_message = error.advice
            self._retry_thread.start()

    @property
    def is_live(self) -> bool:
        return self._camera is None or self._camera.is_live

    @property
    def idle_state(self) -> CameraState:
        """The state to report when `read_frame` returns None."""
        if not self.is_live:
            return "ended"
        return "waiting" if self._camera and self._camera.is_connected else "disconnected"

    def read_frame(self, after_number: int, timeout_seconds: float) -> CapturedFrame | None:
        """Return a recent frame other than the frame `after_number`, or None after `timeout_seconds`."""
        deadline = time.monotonic() + timeout_seconds
        if not (self._opened.wait(timeout_seconds) and self._camera):
            return None
        if not self._read_lock.acquire(timeout=timeout_seconds):
            return None
        try:
            cache_age = time.monotonic() - self._last_read_time
            cached = self._cached_frame
            if cached is None or cached.number <= after_number or cache_age > _FRAME_CACHE_SECONDS:
                if not self._camera.is_live:  # play a video no faster than its frame rate
                    time.sleep(max(0, 1 / self._camera.frame_rate - cache_age))
                self._cached_frame = self._camera.read(max(0, deadline - time.monotonic()))
                self._last_read_time = time.monotonic()
        except TcldsError as error:
            log.warning("%s", error)
            self._cached_frame = None
            self.error_message = error.reason if isinstance(error, VideoReadError) else str(error)
        finally:
            captured = self._cached_frame
            self._read_lock.release()
        return captured

    def close(self) -> None:
        self._closed.set()
        if self._retry_thread.is_alive():
            self._retry_thread.join()
        if self._camera:
            self._camera.close()

    def _connect_camera(self) -> None:
        self._camera = self._open_camera(self._source)
        self.error_message = None
        self._opened.set()

    def _retry_until_connected(self) -> None:
        while not (self._camera or self._closed.wait(_RETRY_SECONDS)):
            with suppress(TcldsError):
                self._connect_camera()
