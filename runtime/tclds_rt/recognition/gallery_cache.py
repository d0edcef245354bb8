"""Caches a task's prototypes for as long as a gallery's classes are unchanged."""

from collections.abc import Callable, Sequence
from typing import Generic, NamedTuple

from tclds_rt.bundle.manifest import Manifest
from tclds_rt.gallery.revisions import Revision
from tclds_rt.gallery.store import Gallery
from tclds_rt.recognition.origin import Origin
from tclds_rt.recognition.support import EnrolledClass, GalleryChangedError, compute_key, list_classes
from tclds_rt.recognition.task import Prototypes


class GalleryState(NamedTuple):
    origin: Origin
    thresholds: dict[str, float]
    """The stored thresholds for the model, by task."""


def read_gallery_state(gallery: Gallery, manifest: Manifest, classes: Sequence[EnrolledClass]) -> GalleryState:
    """Return the state of `gallery`, whose `classes` these are, for the model of `manifest`."""
    thresholds = gallery.get_thresholds(manifest.fingerprint)
    key = compute_key([sorted((enrolled.name, enrolled.key) for enrolled in classes), thresholds])
    return GalleryState(Origin(f"{manifest.backbone}-{manifest.fingerprint[:12]}", key[:16]), thresholds)


class GalleryCache(Generic[Prototypes]):
    """Calls `build_prototypes` only when the classes or images of `gallery` have changed."""

    def __init__(
        self,
        gallery: Gallery,
        manifest: Manifest,
        build_prototypes: Callable[[list[EnrolledClass], Revision], Prototypes],
    ) -> None:
        self._gallery = gallery
        self._manifest = manifest
        self._build_prototypes = build_prototypes
        self._classes: list[EnrolledClass] = []
        self._prototypes: Prototypes

    def read_current(self) -> tuple[Prototypes, GalleryState]:
        """Return the prototypes, which are the same object while the classes are equal, and the matching state."""
        failed_classes = None
        while True:
            revision = self._gallery.get_revision()
            classes = list_classes(self._gallery)
            try:
                if classes != self._classes:
                    self._prototypes = self._build_prototypes(classes, revision)
                    self._classes = classes
                return self._prototypes, read_gallery_state(self._gallery, self._manifest, classes)
            except GalleryChangedError:
                if classes == failed_classes:
                    raise
                failed_classes = classes
