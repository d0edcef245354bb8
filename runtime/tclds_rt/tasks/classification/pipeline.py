"""The classification task behind the `TaskPipeline` protocol."""

from collections.abc import Callable, Iterable

import numpy as np

from tclds_rt.backends.factory import BackendOptions, open_backend
from tclds_rt.bundle.reading import Bundle
from tclds_rt.gallery.revisions import Revision
from tclds_rt.gallery.store import EmptyGalleryError, Gallery
from tclds_rt.images.frames import Frame
from tclds_rt.iterators import Progress
from tclds_rt.recognition.origin import Origin
from tclds_rt.recognition.session import InferenceSession
from tclds_rt.recognition.support import EnrolledClass, GalleryChangedError, create_descriptor_reader, list_classes
from tclds_rt.tasks.classification.attribution import HEAT_MAP_GRID_SIZE
from tclds_rt.tasks.classification.head import ClassifierHead
from tclds_rt.tasks.classification.postprocessing import create_postprocessor
from tclds_rt.tasks.classification.prototypes import ClassifierPrototypes, NegativeClasses, PrototypeBuilder
from tclds_rt.tasks.classification.result import EMPTY_GALLERY_RESULT, Result, build_result
from tclds_rt.tasks.classification.zoom import compute_min_frame_size, predict_with_zoom


def open_session(bundle: Bundle, options: BackendOptions | None = None) -> InferenceSession[Bundle]:
    """Return an active session of `bundle`'s classifier network, for use without a gallery."""
    session = InferenceSession(bundle)
    session.activate(open_backend(bundle, options or BackendOptions(), ClassifierHead(bundle)))
    return session


class ClassifierPipeline:
    """Classifies frames on `session`, which enrollment shares. The other arguments are `PrototypeBuilder`'s."""

    empty_result = EMPTY_GALLERY_RESULT

    def __init__(
        self, session: InferenceSession[Bundle], threads: int, progress: Progress, quick_start: bool = False
    ) -> None:
        self.session = session
        self.head = ClassifierHead(session.network)
        self.postprocessor = create_postprocessor(session.network.manifest)
        self.min_frame_size = compute_min_frame_size(session.network.manifest)
        self._threads = threads
        self._progress = progress
        self._quick_start = quick_start

    @property
    def batch_size(self) -> int:
        return self.session.backend.batch_size

    def create_prototype_builder(
        self, gallery: Gallery
    ) -> Callable[[list[EnrolledClass], Revision], ClassifierPrototypes]:
        builder = PrototypeBuilder(gallery, self.session, self.head, self._threads, self._progress, self._quick_start)
        return builder.build_prototypes

    def predict(
        self, frames: Iterable[Frame], prototypes: ClassifierPrototypes, threshold: float, origin: Origin
    ) -> list[Result]:
        with self.session.lock:
            self.session.set_score_inputs(prototypes.score_inputs)
            predictions = predict_with_zoom(self.session, self.postprocessor, frames, len(prototypes.names))
        return [build_result(prediction, prototypes.names, threshold, origin) for prediction in predictions]

    def compute_selection_map(self, gallery: Gallery, image_id: int) -> np.ndarray:
        """Return a 2-D map from 0 to 1 of what selection takes for the object in `gallery`'s image `image_id`."""
        gallery.get_jpeg(image_id)  # Raises for an id that does not exist.
        try:
            classes = list_classes(gallery)
        except EmptyGalleryError:
            return np.zeros((1, 1), np.float32)
        target = next((enrolled for enrolled in classes if image_id in enrolled.image_ids), None)
        if target is None:
            raise GalleryChangedError(gallery.path, "the gallery has just changed: try again")
        if target.is_background:
            return np.zeros((HEAT_MAP_GRID_SIZE, HEAT_MAP_GRID_SIZE), np.float32)
        return self.postprocessor.compute_selection_map(
            self.head,
            target,
            target.image_ids.index(image_id),
            NegativeClasses.from_classes(classes),
            lambda required_classes: create_descriptor_reader(gallery, self.session, required_classes, self._progress),
        )

    def load_networks(self) -> None:
        self.session.extract_descriptors([np.zeros(self.session.network.input_shape, np.uint8)])

    def close(self) -> None:
        """Do nothing, since the creator of `session` closes it."""
