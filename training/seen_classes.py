"""Records the classes that a model was trained or validated on, so that no evaluation uses them as test classes."""

import hashlib
import unicodedata
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Literal

from pydantic import BaseModel, RootModel

from training.data.layouts import SPLITS, Layout, PathsByClass, Split
from training.data.samples import limit_images_per_class

SEEN_CLASSES_FILE = "seen-classes.json"  # In a bundle.

_HASHED_IMAGES_PER_CLASS = 16  # These identify a class after it is renamed.
_MIN_MATCHING_IMAGE_COUNT = 2  # A single image may be a duplicate in two different classes.


class SeenClass(BaseModel, frozen=True):
    """One class, stored as digests only, so that a published model does not disclose its name."""

    split: Literal["train", "val"]
    name: str
    """The digest of the class's name."""
    photos: tuple[str, ...]
    """The digests of some of its image files."""


class SeenClasses(RootModel[tuple[SeenClass, ...]], frozen=True):
    """An ordered set of seen classes. The `|` operator returns the union."""

    root: tuple[SeenClass, ...] = ()

    @classmethod
    def from_layout(cls, layout: Layout) -> "SeenClasses":
        """Return the train and val classes of `layout`."""
        return cls(
            tuple(
                SeenClass(split=split, name=_hash_class_name(name), photos=tuple(sorted(_hash_image_files(paths))))
                for split in ("train", "val")
                for name, paths in limit_images_per_class(layout.splits[split], _HASHED_IMAGES_PER_CLASS).items()
            )
        )

    def __or__(self, other: "SeenClasses") -> "SeenClasses":
        return SeenClasses(tuple(dict.fromkeys(self.root + other.root)))

    def reassign_splits(self, layout: Layout) -> Layout:
        """Return `layout` with each seen class in the split that it was seen in.

        If `layout` was split automatically and has a seen class, all of its unseen classes become test classes.
        """
        if not self.root:
            return layout
        candidates = layout.classes if layout.is_auto_split else layout.splits["test"]
        seen_splits = {name: split for name, paths in candidates.items() if (split := self._find_split(name, paths))}
        if not seen_splits:
            return layout
        splits: dict[Split, PathsByClass] = {split: {} for split in SPLITS}
        for original_split, classes in layout.splits.items():
            for name, paths in classes.items():
                splits[seen_splits.get(name, "test" if layout.is_auto_split else original_split)][name] = paths
        return layout._replace(splits={split: dict(sorted(classes.items())) for split, classes in splits.items()})

    def _find_split(self, name: str, paths: Sequence[Path]) -> Split | None:
        """Return the split of the seen class with this `name`, or else with the images in `paths`, or None."""
        name_digest = _hash_class_name(name)
        if splits := [seen.split for seen in self.root if seen.name == name_digest]:
            return min(splits)  # "train", if successive runs have used the class in both splits.
        image_digests = _hash_image_files(paths)
        matches = (
            seen for seen in self.root if len(image_digests.intersection(seen.photos)) >= _MIN_MATCHING_IMAGE_COUNT
        )
        return min((seen.split for seen in matches), default=None)


def _hash_class_name(name: str) -> str:
    return _hash_bytes(unicodedata.normalize("NFC", name).encode(errors="surrogateescape"))


def _hash_image_files(paths: Sequence[Path]) -> set[str]:
    digests = set()
    for path in paths:
        with suppress(OSError):  # `decode_images` reports all unreadable files together.
            digests.add(_hash_bytes(path.read_bytes()))
    return digests


def _hash_bytes(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:16]
