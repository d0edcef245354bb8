"""Erases and restores sets of images, so that a client can undo a change exactly."""

import json
import sqlite3
from collections.abc import Mapping, Sequence

from tclds_rt.gallery import contexts
from tclds_rt.gallery.store import (
    IMAGES_JOIN_CLASSES,
    Gallery,
    Insertion,
    StoredImage,
    check_gallery_limits,
    insert_image,
)
from tclds_rt.gallery.tables import has_table
from tclds_rt.gallery.thresholds import StoredThreshold, read_thresholds, write_threshold

_ID_IN_JSON_LIST = "id IN (SELECT value FROM json_each(?))"


class GalleryEditor(Gallery):
    """A gallery with the bulk operations that undo needs."""

    def get_image_digests(self, name: str) -> dict[int, str]:
        """Return the digests of the images of class `name`, keyed by id, oldest first."""
        statement = f"SELECT photos.id, digest FROM {IMAGES_JOIN_CLASSES} WHERE name = ? ORDER BY 1"
        return dict(self.file.query(statement, name))

    def get_image_source(self, image_id: int) -> str:
        """Return the file that `image_id` came from or an empty string, or raise `ImageNotFoundError`."""
        return self._get_image_row("source", image_id)[0]

    def restore_images(
        self, name: str, images: Sequence[StoredImage], thresholds: Sequence[StoredThreshold] = ()
    ) -> list[Insertion]:
        """Add `images` to class `name`, and return their insertions. Restore the `thresholds` that are unchanged."""
        with self.file.transaction() as database:
            current_values = {(row.model, row.job): row.threshold for row in read_thresholds(self.file)}
            for row in thresholds:
                if current_values.get((row.model, row.job), row.threshold) == row.threshold:
                    write_threshold(database, *row)
            label = self.create_name_resolver().resolve_name(name)
            insertions = [insert_image(database, label, *image) for image in images]
            check_gallery_limits(self.count_images())
        return insertions

    def erase_additions(self, images: Mapping[int, str], image_contexts: Mapping[int, str]) -> None:
        """Erase `images`, and only the context of each of `image_contexts`. Both map ids to digests."""
        with self.file.erasing_transaction() as database:
            if has_table(database, "contexts"):
                for image_id in _find_matching_ids(database, image_contexts):
                    database.execute("DELETE FROM contexts WHERE photo = ?", [image_id])
                    contexts.delete_detector_records(database, image_id)
            self._delete_images(database, _find_matching_ids(database, images))


def _find_matching_ids(database: sqlite3.Connection, digests_by_id: Mapping[int, str]) -> list[int]:
    """Return the ids in `digests_by_id` whose images exist with that digest. A replaced file may reuse ids."""
    statement = f"SELECT id, digest FROM photos WHERE {_ID_IN_JSON_LIST}"
    rows = database.execute(statement, [json.dumps(list(digests_by_id))])
    return [image_id for image_id, digest in rows if digests_by_id[image_id] == digest]
