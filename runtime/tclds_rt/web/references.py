"""Tracks which additions refer to each gallery image, so that changes can be undone in any order."""

from collections import Counter
from collections.abc import Mapping
from typing import TypeAlias

ImageKey: TypeAlias = tuple[int, str]
"""An image's id and digest. Ids alone can be reused if the gallery file is replaced."""


class ImageReferences:
    """A restored image gets a new id, or merges with a copy that was added meanwhile, and then has two references.

    It is not thread-safe: `UndoRegistry` runs one action at a time.
    """

    def __init__(self) -> None:
        self._restored_ids: dict[ImageKey, int] = {}
        self._extra_counts: Counter[ImageKey] = Counter()

    def record_restore(self, old_id: int, digest: str, new_id: int, is_merged: bool) -> None:
        """Record that the removed image `old_id` is now `new_id`, which already existed if `is_merged`."""
        if new_id != old_id:  # equal only in a replaced gallery file
            self._restored_ids[old_id, digest] = new_id
            self._restored_ids.pop((new_id, digest), None)  # prevents a cycle in a replaced file
            self._extra_counts[new_id, digest] += self._extra_counts.pop((old_id, digest), 0) + is_merged

    def resolve_ids(self, digests_by_id: Mapping[int, str]) -> dict[int, str]:
        """Return `digests_by_id` with the current id of each image that has been restored."""
        resolved = {}
        for image_id, digest in digests_by_id.items():
            while (image_id, digest) in self._restored_ids:
                image_id = self._restored_ids[image_id, digest]
            resolved[image_id] = digest
        return resolved

    def select_unshared(self, digests_by_id: Mapping[int, str]) -> dict[int, str]:
        """Return the images among `digests_by_id` that have only one reference."""
        return {key[0]: key[1] for key in digests_by_id.items() if not self._extra_counts[key]}

    def release_images(self, digests_by_id: Mapping[int, str]) -> None:
        """Drop one reference to each image in `digests_by_id`."""
        self._extra_counts -= Counter(digests_by_id.items())
