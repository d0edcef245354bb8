"""Builds the classifier's prototypes incrementally, and caches them on disk."""

import itertools
from collections.abc import Callable, Iterable
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import numpy as np

from tclds_rt.backends.base import ScoreInputs
from tclds_rt.bundle.reading import Bundle
from tclds_rt.gallery.prototype_files import get_prototype_directory, write_prototype_file
from tclds_rt.gallery.revisions import Revision
from tclds_rt.gallery.store import Gallery
from tclds_rt.iterators import Progress
from tclds_rt.recognition.session import InferenceSession
from tclds_rt.recognition.support import EnrolledClass, compute_key, create_descriptor_reader
from tclds_rt.tasks.classification.head import (
    ENROLLMENT_GRAPHS,
    MAX_BACKGROUND_IMAGES,
    ClassifierHead,
    Contrast,
    SelectedSupport,
)

# A larger gallery contrasts each class with a sample, so that most changes leave the other classes' selections valid.
# The sample is the classes with the lowest keys, so it does not depend on the order of enrollment.
MAX_CONTRASTED_CLASSES = 64
_SAMPLED_CLASS_COUNT = 16
_MIN_CACHED_IMAGES = 100
_CACHE_VERSION = 2  # Increase it when a cached group has other arrays.


class ClassifierPrototypes(NamedTuple):
    names: list[str]
    score_inputs: ScoreInputs
    """Its classes after the first `len(names)` are background images."""


class NegativeClasses(NamedTuple):
    """The classes and background images that selection contrasts each class with."""

    classes: list[EnrolledClass]
    backgrounds: list[EnrolledClass]

    @classmethod
    def from_classes(cls, classes: Iterable[EnrolledClass]) -> "NegativeClasses":
        """Return the negatives of a gallery that has `classes`."""
        by_key = sorted(classes, key=_get_key)
        backgrounds = [enrolled for enrolled in by_key if enrolled.is_background][:MAX_BACKGROUND_IMAGES]
        return cls(by_key if len(by_key) <= MAX_CONTRASTED_CLASSES else by_key[:_SAMPLED_CLASS_COUNT], backgrounds)

    def compute_contrast(self, head: ClassifierHead, read: Callable[[EnrolledClass], np.ndarray]) -> Contrast:
        """Return the input of `head`'s selection. `read` returns a class's descriptors."""
        return head.compute_contrast(map(read, self.classes), map(read, self.backgrounds))


class PrototypeBuilder:
    """Runs selection in up to 16 groups of classes, so that a change recomputes only its own group.

    The groups are saved in the user's cache, each under a hash of its inputs. A small gallery's are saved only with
    `quick_start`.
    """

    def __init__(
        self,
        gallery: Gallery,
        session: InferenceSession[Bundle],
        head: ClassifierHead,
        threads: int,
        progress: Progress,
        quick_start: bool = False,
    ) -> None:
        self._gallery = gallery
        self._session = session
        self._head = head
        self._threads = threads
        self._progress = progress
        self._min_cached_images = 0 if quick_start else _MIN_CACHED_IMAGES
        graph_hashes = [session.network.get_sha256(f"{graph}.onnx") for graph in ENROLLMENT_GRAPHS]
        key = compute_key([_CACHE_VERSION, str(gallery.path), session.network.manifest.fingerprint, *graph_hashes])
        self._cache_path = get_prototype_directory() / f"{key}.npz"
        self._groups: dict[str, SelectedSupport] = {}

    def build_prototypes(self, classes: list[EnrolledClass], revision: Revision) -> ClassifierPrototypes:
        """Return the prototypes of `classes`, which were listed at the gallery's `revision`."""
        self._head.open_score_graphs()  # Here it overlaps with the loading of the backbone.
        self._groups = self._groups or _load_groups(self._cache_path)
        if self._update_groups(classes):
            with suppress(OSError):  # A read-only cache only makes the next start slower.
                self._update_cache_file(classes, revision)
        score_inputs = self._head.build_score_inputs(list(self._groups.values()))
        rows = np.argsort([enrolled.key for enrolled in classes], kind="stable").argsort()  # Undoes the sort by key.
        per_class = {name: values[rows] for name, values in score_inputs.per_class.items()}
        names = [enrolled.name for enrolled in classes if not enrolled.is_background]
        return ClassifierPrototypes(names, score_inputs._replace(per_class=per_class))

    def _update_groups(self, classes: list[EnrolledClass]) -> bool:
        """Make the groups those of `classes`, sorted by key, and return whether any was added or removed."""
        negatives = NegativeClasses.from_classes(classes)
        members_by_key = {}
        for _, group in itertools.groupby(sorted(classes, key=_get_key), lambda enrolled: enrolled.key[0]):
            members = list(group)
            members_by_key[compute_key([_list_identities(part) for part in (*negatives, members)])] = members
        has_changed = members_by_key.keys() != self._groups.keys()
        if missing := {key: members for key, members in members_by_key.items() if key not in self._groups}:
            required_classes = itertools.chain(*negatives, *missing.values())
            read = create_descriptor_reader(self._gallery, self._session, required_classes, self._progress)
            contrast = negatives.compute_contrast(self._head, read)
            for key, members in missing.items():
                flagged_classes = ((read(enrolled), enrolled.is_background) for enrolled in members)
                self._groups[key] = self._head.select_support(flagged_classes, contrast, self._threads)
        self._groups = {key: self._groups[key] for key in members_by_key}
        return has_changed

    def _update_cache_file(self, classes: list[EnrolledClass], revision: Revision) -> None:
        should_save = sum(len(enrolled.image_ids) for enrolled in classes) >= self._min_cached_images
        if should_save:
            _save_groups(self._cache_path, self._groups)
        # A concurrent removal erases the cache, and this file must not outlive the removed images.
        if not should_save or self._gallery.get_revision() != revision:
            self._cache_path.unlink()


def _get_key(enrolled: EnrolledClass) -> str:
    return enrolled.key


def _list_identities(classes: list[EnrolledClass]) -> list[tuple[str, bool]]:
    return [(enrolled.key, enrolled.is_background) for enrolled in classes]


def _load_groups(path: Path) -> dict[str, SelectedSupport]:
    """Return the groups at `path`, or none if the file is missing or damaged."""
    try:
        groups: dict[str, dict[str, np.ndarray]] = {}
        with np.load(path, allow_pickle=False) as archive:
            for name, array in archive.items():
                key, field = name.split(".")
                groups.setdefault(key, {})[field] = array
        return {key: SelectedSupport(moment=arrays.pop("moment"), per_class=arrays) for key, arrays in groups.items()}
    except Exception:  # One corrupt byte can make zipfile, zlib or numpy raise almost any type.
        return {}


def _save_groups(path: Path, groups: dict[str, SelectedSupport]) -> None:
    arrays = {
        f"{key}.{field}": array
        for key, group in groups.items()
        for field, array in {**group.per_class, "moment": group.moment}.items()
    }
    with write_prototype_file(path) as file:
        np.savez(file, **arrays)  # type: ignore[arg-type]
