"""Reads frames from cameras and videos. A thread drains each camera, because a driver's queue returns stale frames."""

import atexit
import itertools
import logging
import os
import threading
import time
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from tclds_rt.errors import TcldsError
from tclds_rt.video.decoding import decode_video
from tclds_rt.video.sources import TIMEOUT_SECONDS, Source, cv2, parse_source

_DEFAULT_FRAME_RATE = 30.0
_MAX_FRAME_RATE = 1000  # A source that reports this or more does not know its frame rate.
_MAX_FRAME_AGE_SECONDS = 1.0  # Older frames are dropped.
_MAX_NEXT_FRAME_WAIT_SECONDS = 0.02
_MIN_RETRY_DELAY_SECONDS = 0.1
_MAX_RETRY_DELAY_SECONDS = 3.0
_CLOSE_TIMEOUT_SECONDS = 1  # A stream that hangs must not block the caller of `close`.
_WARM_UP_SECONDS = 1.0  # A camera that has just started may send black frames.
_BLACK_FRAME_STRIDE = 16  # Pixels between the samples that test for a black frame.
_EMPTY_QUEUE_WAIT_SECONDS = 0.004  # A read that blocked for this long found the driver's queue empty.

log = logging.getLogger(__name__)


class CapturedFrame(NamedTuple):
    frame: np.ndarray
    """BGR pixels (height, width, 3). The array is never reused."""
    number: int
    """The frame's index, from 0. Skipped frames are counted."""
    timestamp: float
    """For a camera, `time.time()` when the frame arrived. For a video, seconds from its start."""


class Camera:
    """An iterator over the frames of a camera, a stream or a video file.

    A live source returns its newest frame, never the same one twice, and reconnects. A video returns every frame.

    Args:
        source: A camera index, a `/dev/video*` path, `csi://N`, an RTSP or HTTP URL, a GStreamer pipeline or a file.
        wait: If False, return immediately, and retry an unavailable camera on a background thread until it opens.

    Attributes:
        name: The source's display name, without any password.
        is_live: False for a video.
        is_connected: Whether the source is open. It is False while a live source reconnects.
        frame_rate: The frames per second that the source reports, or 30 if it reports none.

    Raises:
        TcldsError: If `source` is invalid, or cannot be opened and is a file or `wait` is True.
    """

    def __init__(self, source: int | str | os.PathLike[str] | Source, *, wait: bool = True) -> None:
        self._source = source if isinstance(source, Source) else parse_source(source)
        self.name = self._source.name
        self.is_live = True
        self.is_connected = False
        self.frame_rate = _DEFAULT_FRAME_RATE
        self.open_error: TcldsError | None = None
        """The error of the last attempt to open the source, until an attempt first succeeds."""
        self.listeners: list[threading.Event] = []
        """Events that are set whenever the result of `read` may have changed."""
        self._capture: Any = None
        self._frame_numbers = itertools.count()
        self._newest_frame: CapturedFrame | None = None
        self._arrival_time = 0.0  # Of `_newest_frame`, on the monotonic clock.
        self._condition = threading.Condition()
        self._closed = threading.Event()
        self._thread = threading.Thread(target=self._run_capture_loop, name="tclds camera", daemon=True)
        if wait or self._source.path:
            self._open_source()
        if self.is_live:
            self._thread.start()
            atexit.register(self._join_at_exit)

    @property
    def is_closed(self) -> bool:
        """Whether `stop` or `close` has been called."""
        return self._closed.is_set()

    @property
    def is_file(self) -> bool:
        """Whether the source is a regular file, whose reads never wait for a sender."""
        return not self.is_live and self._source.path is not None and self._source.path.is_file()

    def read(self, timeout: float | None = None) -> CapturedFrame | None:
        """Return the next frame.

        Args:
            timeout: The maximum wait for a live source, in seconds. None waits indefinitely.

        Returns:
            `(frame, number, timestamp)`, or None after `timeout`, at the end of a video, or once the camera is closed.

        Raises:
            TcldsError: After the last frame of a truncated video.
        """
        with self._condition:
            next_frame_wait = min(0.5 / self.frame_rate, _MAX_NEXT_FRAME_WAIT_SECONDS)
            if timeout != 0 and self._newest_frame and time.monotonic() - self._arrival_time > next_frame_wait:
                self._condition.wait(next_frame_wait)  # The next frame is due, and is one full period newer.
            captured = self._condition.wait_for(
                lambda: self._get_fresh_frame() or self.is_closed or not self.is_live, timeout
            )
            if not self.is_live:
                return None if self.is_closed else next(self._video_frames, None)
            self._newest_frame = None
            return captured if isinstance(captured, CapturedFrame) else None

    def stop(self) -> None:
        """Start closing the camera, without waiting for the device to be released."""
        self._closed.set()
        self._publish_frame(None)

    def close(self) -> None:
        """Release the camera. Any thread may call this, and a blocked `read` then returns None."""
        self.stop()
        if self._thread.is_alive():
            self._thread.join(timeout=_CLOSE_TIMEOUT_SECONDS)
        if not self._thread.is_alive():
            atexit.unregister(self._join_at_exit)
        if not self.is_live:
            self._capture.release()

    def __iter__(self) -> Iterator[CapturedFrame]:
        return iter(self.read, None)

    def __enter__(self) -> "Camera":
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _join_at_exit(self) -> None:
        """Wait for the capture thread, which would abort the process if it returned from OpenCV during shutdown."""
        self._closed.set()
        self._thread.join(timeout=2 * TIMEOUT_SECONDS + 1)

    def _get_fresh_frame(self) -> CapturedFrame | None:
        return self._newest_frame if time.monotonic() - self._arrival_time < _MAX_FRAME_AGE_SECONDS else None

    def _publish_frame(self, captured: CapturedFrame | None) -> None:
        """Replace the newest frame with `captured`, and wake readers and listeners."""
        with self._condition:
            self._newest_frame = None if self._closed.is_set() else captured
            self._arrival_time = time.monotonic()
            self._condition.notify_all()
        for listener in tuple(self.listeners):
            listener.set()

    def _open_source(self) -> None:
        """Open the source for the first time, and read its properties."""
        self._capture = capture = self._source.open_capture()
        reported_rate = capture.get(cv2.CAP_PROP_FPS)
        self.frame_rate = reported_rate if 0 < reported_rate < _MAX_FRAME_RATE else _DEFAULT_FRAME_RATE
        self._video_frames = map(CapturedFrame._make, decode_video(self._source, capture, self.frame_rate))
        self.is_live = self._source.is_live(capture)
        self.is_connected = True
        self.open_error = None

    def _open_with_retries(self) -> None:
        """Retry `_open_source` with exponential backoff, until it succeeds or the camera is closed."""
        delay = 0.0
        while self._capture is None and not self._closed.wait(delay):
            try:
                self._open_source()
            except TcldsError as error:
                if not self.open_error:
                    log.warning("%s. It will be tried again", error)
                self.open_error = error
                delay = min(max(2 * delay, _MIN_RETRY_DELAY_SECONDS), _MAX_RETRY_DELAY_SECONDS)
            self._publish_frame(None)

    def _run_capture_loop(self) -> None:
        self._open_with_retries()
        delay = _MIN_RETRY_DELAY_SECONDS
        while self.is_live and self._capture is not None:
            for frame in _read_live_frames(self._capture, self._closed):
                if not self.is_connected:
                    log.info("%s has reconnected", self.name)
                self.is_connected = True
                delay = _MIN_RETRY_DELAY_SECONDS
                self._publish_frame(CapturedFrame(frame, next(self._frame_numbers), time.time()))
            self._publish_frame(None)
            self._capture.release()
            was_connected = self.is_connected
            self.is_connected = False
            if was_connected and not self._closed.is_set():
                log.warning("%s stopped sending frames: reconnecting", self.name)
            if self._closed.wait(delay):
                return
            delay = min(2 * delay, _MAX_RETRY_DELAY_SECONDS)
            try:
                self._capture = self._source.open_capture()
            except TcldsError:
                continue  # The released capture yields no frame, so the next iteration backs off again.


def _read_live_frames(capture: Any, closed: threading.Event) -> Iterator[np.ndarray]:
    """Yield frames until `capture` ends or stalls, or `closed` is set. Skip those that were queued while it opened."""
    open_time = time.monotonic()
    is_queue_drained = False
    while not closed.is_set():
        start_time = time.monotonic()
        start_cpu_time = time.thread_time()
        try:
            frame = capture.read()[1]
        except cv2.error:
            return
        now = time.monotonic()
        read_seconds = now - start_time
        if frame is None or read_seconds >= TIMEOUT_SECONDS:  # After a timeout, a decoder flushes stale frames.
            return
        is_queue_drained |= read_seconds - (time.thread_time() - start_cpu_time) > _EMPTY_QUEUE_WAIT_SECONDS
        is_warmed_up = now - open_time > _WARM_UP_SECONDS
        if is_warmed_up or (is_queue_drained and frame[::_BLACK_FRAME_STRIDE, ::_BLACK_FRAME_STRIDE].any()):
            yield frame
