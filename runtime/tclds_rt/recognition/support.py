"""A gallery as a support set: its classes, and their descriptors, read on demand."""

import hashlib
import itertools
import logging
from collections.abc import Callable, Container, Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from tclds_rt.bundle.reading import Bundle
from tclds_rt.errors import TcldsError
from tclds_rt.gallery.file import GalleryError
from tclds_rt.gallery.names import BACKGROUND
from tclds_rt.gallery.store import Gallery
from tclds_rt.iterators import Progress
from tclds_rt.recognition.enrollment import STORED_DTYPE, embed_jpegs
from tclds_rt.recognition.session import InferenceSession

log = logging.getLogger(__name__)


class GalleryChangedError(GalleryError):
    """Another process removed an image that was about to be read."""


class EnrolledClass(NamedTuple):
    """A named class, or one background image. Its images are sorted by digest."""

    name: str
    image_ids: list[int]
    digests: tuple[str, ...]
    key: str
    """A hash of the images, which depends neither on `name` nor on the order of enrollment."""
    context_versions: tuple[int | None, ...]
    """For each image, a number that changes with its context, or None if it has none."""

    @property
    def is_background(self) -> bool:
        return self.name == BACKGROUND

    def take_first(self, count: int) -> "EnrolledClass":
        """Return the class with at most its first `count` images."""
        return self.take_images(range(min(count, len(self.digests))))

    def exclude_images(self, image_ids: Container[int]) -> "EnrolledClass":
        """Return the class without the images in `image_ids`."""
        return self.take_images([index for index, image_id in enumerate(self.image_ids) if image_id not in image_ids])

    def take_images(self, indices: Sequence[int]) -> "EnrolledClass":
        """Return the class with only the images at `indices`."""
        digests = tuple(self.digests[index] for index in indices)
        image_ids = [self.image_ids[index] for index in indices]
        context_versions = tuple(self.context_versions[index] for index in indices)
        return EnrolledClass(self.name, image_ids, digests, compute_key(digests), context_versions)


def compute_key(values: Sequence[object]) -> str:
    """Return a hexadecimal hash of the representation of `values`."""
    return hashlib.sha256(ascii(values).encode()).hexdigest()[:32]


def list_classes(gallery: Gallery) -> list[EnrolledClass]:
    """Return the named classes of `gallery`, then one class for each background image. Raise if none is named."""
    groups = itertools.groupby(gallery.list_images(), lambda row: row[:2] if row[0] == BACKGROUND else row[0])
    versions_by_id = gallery.get_context_versions()
    classes = []
    for _, rows in groups:
        names, image_ids, digests = zip(*rows, strict=True)
        context_versions = tuple(map(versions_by_id.get, image_ids))
        classes.append(EnrolledClass(names[0], list(image_ids), digests, compute_key(digests), context_versions))
    if all(enrolled.is_background for enrolled in classes):
        raise gallery.create_empty_error()
    return sorted(classes, key=lambda enrolled: enrolled.is_background)


class RecordReader:
    """Reads the records that the model with `fingerprint` computed from the images of `classes`.

    Missing records are computed and stored first: `compute_records` takes image ids, and yields records by digest.
    """

    def __init__(
        self,
        gallery: Gallery,
        classes: Iterable[EnrolledClass],
        fingerprint: str,
        record_dtype: np.dtype,
        compute_records: Callable[[list[int]], Iterable[dict[str, bytes]]],
    ) -> None:
        self._gallery = gallery
        self._fingerprint = fingerprint
        self._record_dtype = record_dtype
        self._unstored_records: dict[str, bytes] = {}
        image_ids = sorted({image_id for enrolled in classes for image_id in enrolled.image_ids})
        if missing_ids := gallery.find_missing_descriptors(image_ids, fingerprint, record_dtype.itemsize):
            for records in compute_records(missing_ids):
                self._store_records(records)

    def __call__(self, enrolled: EnrolledClass) -> np.ndarray:
        """Return one record for each image of `enrolled`."""
        stored = self._gallery.get_descriptors(enrolled.image_ids, self._fingerprint)
        try:
            content = b"".join(self._unstored_records.get(digest) or stored[digest] for digest in enrolled.digests)
        except KeyError as error:
            reason = "the gallery changed while it was being read: try again"
            raise GalleryChangedError(self._gallery.path, reason) from error
        return np.frombuffer(content, self._record_dtype)

    def _store_records(self, records: dict[str, bytes]) -> None:
        try:
            self._gallery.store_descriptors(records, self._fingerprint)
        except TcldsError as error:  # A read-only gallery still works.
            if not self._unstored_records:
                log.warning("%s. The images will be embedded again next time", error)
            self._unstored_records |= records


def create_descriptor_reader(
    gallery: Gallery, session: InferenceSession[Bundle], classes: Iterable[EnrolledClass], progress: Progress
) -> RecordReader:
    """Return a reader of the descriptors (P, rows, d) of `classes`. It embeds images that another model enrolled."""

    def embed_images(image_ids: list[int]) -> Iterator[dict[str, bytes]]:
        message = "%d images in %s were enrolled with another model: embedding them again"
        log.warning(message, len(image_ids), gallery.path)
        jpegs = gallery.get_jpegs(image_ids)  # Omits images that were removed since.
        yield dict(zip(jpegs, embed_jpegs(session, list(jpegs.values()), progress), strict=True))

    manifest = session.network.manifest
    record_dtype = np.dtype((STORED_DTYPE, manifest.enrolled_descriptor_shape))
    return RecordReader(gallery, classes, manifest.fingerprint, record_dtype, embed_images)
