"""Reads several cameras in round-robin order."""

import logging
import os
import threading
from collections import deque
from collections.abc import Generator, Iterable, Iterator
from contextlib import ExitStack
from typing import Any, TypeAlias

from tclds_rt.errors import TcldsError
from tclds_rt.iterators import prefetch_items
from tclds_rt.video.cameras import Camera, CapturedFrame

SourceLike: TypeAlias = Camera | int | str | os.PathLike[str]
Sources: TypeAlias = SourceLike | Iterable[SourceLike]
_MAX_VIDEO_BATCH_SIZE = 8  # Twice this many decoded frames are in memory.

log = logging.getLogger(__name__)


class CameraGroup:
    """Reads `sources` fairly: a disconnected camera blocks no other, and a fast one is not read more often.

    `close` closes the cameras that the group opened. A `Camera` that was passed in stays open.
    """

    def __init__(self, sources: Sources) -> None:
        is_image = isinstance(sources, bytes) or getattr(sources, "ndim", 0) > 1  # `Camera` names its type in an error.
        is_single = is_image or isinstance(sources, str | Camera) or not isinstance(sources, Iterable)
        source_list: list[Any] = [sources] if is_single else list(sources)  # type: ignore[arg-type]
        if not source_list:
            raise TcldsError("no camera was given: the list of sources is empty")
        self.cameras: dict[str, Camera] = {}
        """Keyed by name. Duplicates are numbered, since two URLs may differ only in their redacted parts."""
        self._camera_changed = threading.Event()
        self._errors: dict[str, TcldsError] = {}
        """The error of each camera that is no longer read, keyed by name."""
        with ExitStack() as close_stack, ExitStack() as stop_stack:
            for source in source_list:
                if isinstance(source, Camera):
                    camera = source
                else:
                    camera = close_stack.enter_context(Camera(source, wait=len(source_list) == 1))
                    stop_stack.callback(camera.stop)
                names = (camera.name, *(f"{camera.name} ({number})" for number in range(2, len(source_list) + 2)))
                self.cameras[next(name for name in names if name not in self.cameras)] = camera
                camera.listeners.append(self._camera_changed)
                close_stack.callback(camera.listeners.remove, self._camera_changed)
            close_stack.push(stop_stack.pop_all())  # Stop all before closing any, or hung streams' timeouts add up.
            # A caller's own Camera must not lose frames that were read but never yielded.
            self._can_prefetch = camera.is_file and camera is not source_list[-1]
            self.close = close_stack.pop_all().close

    def exclude_camera(self, name: str, cause: TcldsError) -> None:
        """Stop reading the camera `name` because of `cause`. Raise `TcldsError` now if it is the only camera."""
        error = TcldsError(f"{name}: {cause}")
        if len(self.cameras) == 1:
            raise error from cause
        log.warning("%s. This source is skipped", error)
        self._errors[name] = error

    def read_batches(self, batch_size: int) -> Generator[list[tuple[str, CapturedFrame]], None, None]:
        """Yield the names and newest frames of up to `batch_size` cameras, read only when the batch is requested.

        A single video file is instead decoded ahead on another thread, and a batch contains consecutive frames.
        `TcldsError` is raised for a truncated video or an excluded camera once the other sources have ended, or if no
        source can be opened.
        """
        if len(self.cameras) == 1:  # A blocking read may wait for a frame that is almost due.
            ((name, camera),) = self.cameras.items()
            if self._can_prefetch:
                yield from _prefetch_video_batches(name, camera, min(batch_size, _MAX_VIDEO_BATCH_SIZE))
            else:
                yield from ([(name, captured)] for captured in camera)
            return
        queue = deque(self.cameras.items())
        while queue:
            self._camera_changed.clear()
            batch = []
            for _ in range(len(queue)):
                name, camera = queue.popleft()
                if name in self._errors:
                    continue
                was_live = camera.is_live  # A URL that opens during the read may be a video.
                try:
                    captured = camera.read(timeout=0)
                except TcldsError as error:
                    self._errors[name] = error
                    continue
                if captured or (was_live and not camera.is_closed):
                    queue.append((name, camera))
                if captured:
                    batch.append((name, captured))
                if len(batch) == batch_size:
                    break
            if batch:
                yield batch
            elif all(camera.open_error for _, camera in queue):
                self._errors |= {name: camera.open_error for name, camera in queue if camera.open_error}
                break
            else:
                self._camera_changed.wait()
        if self._errors:
            raise TcldsError("; ".join(map(str, self._errors.values())))


def _prefetch_video_batches(name: str, video: Camera, batch_size: int) -> Iterator[list[tuple[str, CapturedFrame]]]:
    """Yield batches of up to `batch_size` frames of `video`. A truncated video raises after its last frame."""
    batch = []
    try:
        for captured in prefetch_items(iter(video), batch_size):
            batch.append((name, captured))
            if len(batch) == batch_size:
                yield batch
                batch = []
    except TcldsError:
        if batch:
            yield batch
        raise
    if batch:
        yield batch
