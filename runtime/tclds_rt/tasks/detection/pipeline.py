"""The detection task behind the `TaskPipeline` protocol.

The rest of the package is imported on first use, so that a program that only classifies does not load it.
"""

import threading
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING

from tclds_rt.backends.factory import BackendOptions
from tclds_rt.bundle.loading import open_detector
from tclds_rt.bundle.reading import Bundle
from tclds_rt.gallery.revisions import Revision
from tclds_rt.gallery.store import Gallery
from tclds_rt.images.frames import Frame
from tclds_rt.images.patches import MIN_SCENE_SIZE
from tclds_rt.iterators import Progress
from tclds_rt.recognition.lock import InferenceLock
from tclds_rt.recognition.origin import Origin
from tclds_rt.recognition.support import EnrolledClass
from tclds_rt.tasks.detection.result import Detections

if TYPE_CHECKING:
    from tclds_rt.tasks.detection.networks import DetectorNetworks
    from tclds_rt.tasks.detection.prototypes import DetectorPrototypes


class DetectorPipeline:
    """Detects objects with the detector that belongs to `bundle`. Its networks run under `lock`."""

    min_frame_size = MIN_SCENE_SIZE
    batch_size = 1

    def __init__(self, bundle: Bundle, options: BackendOptions, lock: InferenceLock, progress: Progress) -> None:
        self.empty_result = Detections()
        self._bundle = bundle
        self._options = options
        self._lock = lock
        self._progress = progress
        self._networks: DetectorNetworks | None = None
        self._open_lock = threading.Lock()  # Not `lock`, so that other threads classify while the networks load.

    def create_prototype_builder(
        self, gallery: Gallery
    ) -> Callable[[list[EnrolledClass], Revision], "DetectorPrototypes"]:
        from tclds_rt.tasks.detection.prototypes import DetectorPrototypeBuilder

        return DetectorPrototypeBuilder(gallery, self._get_networks, self._progress).build_prototypes

    def predict(
        self, frames: Iterable[Frame], prototypes: "DetectorPrototypes", threshold: float, origin: Origin
    ) -> list[Detections]:
        from tclds_rt.tasks.detection.search import detect_objects

        networks = self._get_networks()
        return [Detections(detect_objects(networks, prototypes, frame, threshold), origin) for frame in frames]

    def load_networks(self) -> None:
        self._get_networks()

    def close(self) -> None:
        with self._open_lock:
            if self._networks:
                self._networks.close()

    def _get_networks(self) -> "DetectorNetworks":
        from tclds_rt.tasks.detection.networks import DetectorNetworks

        with self._open_lock:
            self._lock.require_open()
            self._networks = self._networks or DetectorNetworks(open_detector(self._bundle), self._options, self._lock)
            return self._networks
