"""Recomputes a value in the background when a gallery's file changes, so that a frame never waits for the gallery."""

import logging
import math
import threading
import time
from collections.abc import Callable
from concurrent import futures
from pathlib import Path
from typing import Generic, TypeVar

from tclds_rt.errors import TcldsError
from tclds_rt.gallery.file import LOCK_TIMEOUT_SECONDS, BusyGalleryError, GalleryError
from tclds_rt.gallery.prototype_files import erase_prototype_files
from tclds_rt.gallery.revisions import TIMESTAMP_RESOLUTION_SECONDS, OverwriteDetector, Revision, read_revision
from tclds_rt.gallery.store import EmptyGalleryError, Gallery

Value = TypeVar("Value")
REFRESH_TIMEOUT_SECONDS = 0.12  # Maximum wait, per refresh, before inference uses the previous value.
_RETRY_DELAY_SECONDS = 1.0
_READ_TIMEOUT_SECONDS = 0.05  # Short, so that `close` returns promptly while the gallery is locked.

log = logging.getLogger(__name__)


class Refresher(Generic[Value]):
    """Computes a value from the gallery at `path`, on a thread that exists only while there is work.

    `create_reader` takes that thread's own connection, and returns the function that computes the value. The function
    may cache: it is created again after something other than SQLite has written the file.
    """

    def __init__(self, path: Path, create_reader: Callable[[Gallery], Callable[[], Value]]) -> None:
        self._gallery = Gallery(path, _READ_TIMEOUT_SECONDS, validate=False)
        self._overwrite_detector = OverwriteDetector(path, _READ_TIMEOUT_SECONDS)
        self._create_reader = create_reader
        self._read_value: Callable[[], Value] | None = None
        self._value: Value | EmptyGalleryError | None = None
        self._error: Exception | None = None
        self._revision: Revision | None = None  # Of `_value` or `_error`.
        self._expiry_time = math.inf
        self._lock = threading.Lock()
        # Not an executor: its idle threads never end, and it refuses work once the main thread has returned.
        self._worker: threading.Thread | None = None
        self._pending_refresh: futures.Future[None] | None = None
        self._refresh_start_time = 0.0
        self._must_wait = True
        self._has_subscriber = False
        self._is_closed = False

    def start(self) -> None:
        """Start to compute the first value, without waiting for it."""
        self._request_refresh()

    def get_latest(self, subscribe: bool = True) -> Value:
        """Return the current value, or the previous one if a refresh fails or exceeds its timeout.

        The first value is awaited without a timeout. With `subscribe`, `notify_change` refreshes eagerly from now on.
        """
        self._has_subscriber |= subscribe
        if self._must_wait or isinstance(self._value, EmptyGalleryError):  # There is no previous value to use.
            if self._error or not self._is_current():
                self._refresh_and_wait()
            self._must_wait = self._value is None
        elif not self._is_current():
            refresh = self._request_refresh()
            futures.wait([refresh], self._refresh_start_time + REFRESH_TIMEOUT_SECONDS - time.monotonic())
        if (value := self._value) is None:
            raise self._error or TcldsError("the classifier is closed")
        if isinstance(value, EmptyGalleryError):
            raise self._gallery.create_empty_error()
        return value

    def notify_change(self) -> None:
        """Make every later `get_latest` include a change that the caller has written."""
        if self._has_subscriber:
            self._refresh_and_wait()
        else:
            self._must_wait = True  # A program that only enrolls never computes the value.

    def close(self) -> None:
        with self._lock:
            self._is_closed = True
            worker = self._worker
        self._gallery.close()  # Ends a running computation at its next read.
        if worker and worker is not threading.current_thread():
            worker.join()
        self._overwrite_detector.close()

    def _is_current(self) -> bool:
        try:
            return read_revision(self._gallery.path) == self._revision and time.monotonic() < self._expiry_time
        except OSError:
            return self._error is not None and time.monotonic() < self._expiry_time

    def _refresh_and_wait(self) -> None:
        if self._error:
            self._expiry_time = 0  # Retry without the delay.
        self._request_refresh().result()

    def _request_refresh(self) -> futures.Future[None]:
        """Return the future of a refresh that has not started yet. Concurrent requests share one."""
        with self._lock:
            refresh = self._pending_refresh or futures.Future()
            if self._is_closed and not self._worker:
                refresh.set_result(None)
                return refresh
            if not self._worker:
                worker = threading.Thread(target=self._run_worker, name="tclds gallery", daemon=True)
                worker.start()
                self._worker = worker
                self._refresh_start_time = time.monotonic()
            self._pending_refresh = refresh
            return refresh

    def _run_worker(self) -> None:
        refresh = None
        while True:
            with self._lock:
                if refresh:
                    refresh.set_result(None)
                refresh = self._pending_refresh
                self._pending_refresh = None
                if refresh is None:
                    self._worker = None
                    return
                self._refresh_start_time = time.monotonic()
            if not self._is_closed and not self._is_current():
                self._refresh_value()

    def _refresh_value(self) -> None:
        deadline = time.monotonic() + LOCK_TIMEOUT_SECONDS
        revision = None
        is_settled = False
        while not self._is_closed:
            try:
                if not self._gallery.get_revision().is_settled():
                    time.sleep(TIMESTAMP_RESOLUTION_SECONDS)
                revision = self._gallery.get_revision()
                is_settled = revision.is_settled()
                self._value = self._compute_value(revision)
            except Exception as error:
                if isinstance(error, BusyGalleryError) and time.monotonic() < deadline:
                    continue
                if self._value is not None and not self._error and not self._is_closed:
                    log.warning("%s. Until that is resolved, results come from the gallery as it was", error)
                self._error = error
                self._expiry_time = time.monotonic() + _RETRY_DELAY_SECONDS
            else:
                self._error = None
                self._expiry_time = math.inf
            self._revision = revision if is_settled else None
            return

    def _compute_value(self, revision: Revision) -> Value | EmptyGalleryError:
        file = self._gallery.file
        if revision.size and file.query("SELECT 1"):
            with file.lock_access():
                if self._overwrite_detector.was_overwritten():
                    erase_prototype_files()
                    self._read_value = None
        self._read_value = self._read_value or self._create_reader(self._gallery)
        try:
            return self._read_value()
        except EmptyGalleryError as empty_error:
            if self._gallery.get_revision() != revision:
                raise BusyGalleryError(file.path, "the gallery keeps changing") from empty_error
            if revision.file_id and not revision.size and not isinstance(self._value, EmptyGalleryError | None):
                reason = "the gallery has no bytes, as when a copy over it begins"
                raise GalleryError(file.path, reason) from empty_error
            return empty_error
