"""Runs each task's pipeline against one gallery, and keeps the tasks' prototypes current."""

import ctypes
import os
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import numpy as np

from tclds_rt.backends.factory import BackendOptions, open_backend
from tclds_rt.gallery.refresher import Refresher
from tclds_rt.gallery.store import EmptyGalleryError, Gallery
from tclds_rt.images.frames import Frame
from tclds_rt.iterators import Progress
from tclds_rt.recognition.gallery_cache import GalleryCache, GalleryState, read_gallery_state
from tclds_rt.recognition.model_selection import open_model
from tclds_rt.recognition.session import InferenceSession
from tclds_rt.recognition.support import list_classes
from tclds_rt.recognition.task import DEFAULT_THRESHOLD, Task, TaskPipeline
from tclds_rt.tasks.classification.pipeline import ClassifierPipeline
from tclds_rt.tasks.detection.pipeline import DetectorPipeline


class TaskEngine:
    """Owns a gallery, a model and a pipeline for each task. No thread runs and no backbone loads before `start`.

    Frames lock only the model, and writers only the gallery, so neither waits for the other.
    """

    def __init__(
        self,
        gallery_path: str | os.PathLike[str] | None,
        model: str | os.PathLike[str] | None,
        options: BackendOptions,
        threads: int,
        progress: Progress,
        quick_start: bool,
    ) -> None:
        self._options = options
        with ExitStack() as stack:
            self._gallery = Gallery(gallery_path)
            stack.callback(self._gallery.close)
            bundle, self.model_name = open_model(self._gallery, model)
            self.manifest = bundle.manifest
            self.session = InferenceSession(bundle)
            self.classification = ClassifierPipeline(self.session, threads, progress, quick_start)
            self.pipelines: dict[Task, TaskPipeline[Any, Any]] = {
                Task.CLASSIFY: self.classification,
                Task.FIND: DetectorPipeline(bundle, options, self.session.lock, progress),
            }
            self._refreshers: dict[Task, Refresher[tuple[Any, GalleryState]]] = {}
            for task, pipeline in self.pipelines.items():
                create_reader = partial(self._create_prototype_reader, pipeline)
                self._refreshers[task] = Refresher(self._gallery.path, create_reader)
                stack.callback(self._refreshers[task].close)
                stack.callback(pipeline.close)
            self._close_tasks = stack.pop_all().close

    @property
    def gallery(self) -> Gallery:
        self.session.lock.require_open()
        return self._gallery

    def start(self) -> None:
        """Load the backbone, while another thread computes the classifier's prototypes. On failure, close."""
        with ExitStack() as cleanup:
            cleanup.callback(self.close)
            with self.session.lock:  # That thread waits here if it needs the backbone after all.
                try:
                    if self._gallery.has_all_descriptors(self.manifest.fingerprint):
                        self._refreshers[Task.CLASSIFY].start()
                    self.session.activate(open_backend(self.session.network, self._options, self.classification.head))
                except BaseException:
                    self.session.lock.close()
                    raise
            cleanup.pop_all()

    def predict(
        self, task: Task, frames: Iterable[Frame], threshold: float | None, subscribe: bool = True
    ) -> list[Any]:
        """Return `task`'s result for each of `frames`. A `threshold` of None is the stored one, or the default.

        The caller must have checked `session.lock.require_open`, and must not hold the lock.
        `subscribe` is as for `Refresher.get_latest`.
        """
        prototypes, state = self._refreshers[task].get_latest(subscribe)
        if threshold is None:
            threshold = state.thresholds.get(task, DEFAULT_THRESHOLD)
        return self.pipelines[task].predict(frames, prototypes, threshold, state.origin)

    def warm_up(self, task: Task) -> None:
        """Load the networks and prototypes of `task`, and run one blank frame."""
        self.session.lock.require_open()
        blank_frame = Frame(np.zeros(self.session.network.input_shape, np.uint8), "rgb")
        try:
            self.predict(task, [blank_frame], None, subscribe=False)
        except EmptyGalleryError:
            self.pipelines[task].load_networks()

    def get_cached_state(self, task: Task) -> GalleryState:
        """Return the state that a frame of `task` would use now, without reading the gallery."""
        self.session.lock.require_open()
        return self._refreshers[task].get_latest()[1]

    def read_state(self) -> GalleryState:
        """Return the state of the gallery's file, which may be newer than the cached state."""
        try:
            classes = list_classes(self.gallery)
        except EmptyGalleryError:
            classes = []
        return read_gallery_state(self.gallery, self.manifest, classes)

    @contextmanager
    def modify_gallery(self) -> Iterator[Gallery]:
        """Yield the gallery. Frames that begin after the block see what it wrote."""
        yield self.gallery
        for refresher in self._refreshers.values():
            refresher.notify_change()

    def close(self) -> None:
        if self.session.lock.is_inherited:
            # Leaked, even at exit: a back end's destructor would wait for threads that only the parent process has.
            ctypes.pythonapi.Py_IncRef(ctypes.py_object(self))
            return
        self.session.close()
        self._close_tasks()

    def _create_prototype_reader(
        self, pipeline: TaskPipeline[Any, Any], gallery: Gallery
    ) -> Callable[[], tuple[Any, GalleryState]]:
        return GalleryCache(gallery, self.manifest, pipeline.create_prototype_builder(gallery)).read_current
