"""Stores the context of each enrolled box, and migrates the full frames that version 2 stored instead."""

import json
import logging
import sqlite3
from collections import defaultdict
from collections.abc import Sequence

from tclds_rt.errors import TcldsError
from tclds_rt.gallery.tables import has_table
from tclds_rt.images.boxes import FULL_FRAME_BOX, Box
from tclds_rt.images.context import MAX_FRAME_SIZE, Context, cut_context, erase_boxes

# A gallery becomes version 3 with its first box, because an older release would not erase objects from contexts.
_SCHEMA = (
    """CREATE TABLE IF NOT EXISTS contexts (
        photo INTEGER PRIMARY KEY REFERENCES photos ON DELETE CASCADE,
        frame TEXT NOT NULL,
        width INTEGER NOT NULL, height INTEGER NOT NULL,
        region_x0 REAL NOT NULL, region_y0 REAL NOT NULL, region_x1 REAL NOT NULL, region_y1 REAL NOT NULL,
        x0 REAL NOT NULL, y0 REAL NOT NULL, x1 REAL NOT NULL, y1 REAL NOT NULL,
        jpeg BLOB NOT NULL)""",
    "CREATE INDEX IF NOT EXISTS contexts_by_frame ON contexts (frame)",
    "PRAGMA user_version = 3",
)
_SELECT_VERSION_2 = "SELECT jpeg, scene, x0, y0, x1, y1 FROM boxes JOIN scenes ON scene = digest WHERE photo = ?"
_DELETE_DETECTOR_RECORDS = "DELETE FROM descriptors WHERE photo = ? AND model LIKE 'finder-%'"

log = logging.getLogger(__name__)


def read_context(database: sqlite3.Connection, image_id: int) -> Context | None:
    """Return the context of `image_id`, or None if it has none. In version 2, its region is the full frame."""
    if has_table(database, "contexts"):
        for _, frame_digest, width, height, *corners, jpeg in database.execute(
            "SELECT * FROM contexts WHERE photo = ?", [image_id]
        ):
            if not all(isinstance(length, int) and 1 <= length <= MAX_FRAME_SIZE for length in (width, height)):
                raise sqlite3.DatabaseError(f"the frame size of image {image_id} is invalid")
            region = _parse_box(corners[:4], image_id)
            return Context(jpeg, frame_digest, (width, height), region, _parse_box(corners[4:], image_id))
    elif has_table(database, "boxes"):
        from tclds_rt.images.jpeg import decode_jpeg

        for jpeg, frame_digest, *corners in database.execute(_SELECT_VERSION_2, [image_id]):
            height, width = decode_jpeg(jpeg).shape[:2]
            return Context(jpeg, frame_digest, (width, height), FULL_FRAME_BOX, _parse_box(corners, image_id))
    return None


def read_context_versions(database: sqlite3.Connection) -> dict[int, int]:
    """Return a number for each image that has a context, by id, which changes when that context does."""
    if has_table(database, "contexts"):
        return dict(database.execute("SELECT photo, length(jpeg) FROM contexts"))
    return dict(database.execute("SELECT photo, 0 FROM boxes")) if has_table(database, "boxes") else {}


def insert_context(database: sqlite3.Connection, image_id: int, context: Context) -> bool:
    """Store `context` unless `image_id` has one, and return whether it did. A full frame is reduced to its context."""
    for statement in _SCHEMA:
        database.execute(statement)
    if context.region == FULL_FRAME_BOX:
        from tclds_rt.images.jpeg import decode_jpeg

        reduced = cut_context(decode_jpeg(context.jpeg), context.frame_digest, context.box)
        context = context if reduced.region == FULL_FRAME_BOX else reduced
    return _insert_row(database, image_id, context)


def delete_detector_records(database: sqlite3.Connection, image_id: int) -> None:
    """Delete what the detector computed from the context of `image_id`, so that it is computed again."""
    database.execute(_DELETE_DETECTOR_RECORDS, [image_id])


def erase_objects(database: sqlite3.Connection, image_ids: Sequence[int]) -> None:
    """Erase the boxes of `image_ids`, which are about to be deleted, from the other contexts of the same frames."""
    if not has_table(database, "contexts"):
        return
    boxes_by_frame = defaultdict(list)
    statement = "SELECT frame, photo, x0, y0, x1, y1 FROM contexts WHERE photo IN (SELECT value FROM json_each(?))"
    for frame_digest, image_id, *corners in database.execute(statement, [json.dumps(image_ids)]):
        boxes_by_frame[frame_digest].append(_parse_box(corners, image_id))
    deleted_ids = set(image_ids)
    for frame_digest, boxes in boxes_by_frame.items():
        rows = database.execute("SELECT photo FROM contexts WHERE frame = ?", [frame_digest]).fetchall()
        for image_id in {image_id for (image_id,) in rows} - deleted_ids:
            if context := read_context(database, image_id):
                jpeg = erase_boxes(context, boxes).jpeg
                database.execute("UPDATE contexts SET jpeg = ? WHERE photo = ?", [jpeg, image_id])
            # Even if the pixels are unchanged: a migrated record has descriptors from all over the frame.
            delete_detector_records(database, image_id)


def migrate_scenes(database: sqlite3.Connection) -> bool:
    """Replace a version 2 gallery's full frames with contexts, and return whether it was one.

    The detector's records are retained, so its results do not change.
    """
    if not has_table(database, "scenes"):
        return False
    from tclds_rt.images.jpeg import decode_jpeg

    for statement in _SCHEMA:
        database.execute(statement)
    for frame_digest, jpeg in database.execute("SELECT digest, jpeg FROM scenes"):
        try:
            frame = decode_jpeg(jpeg)
        except TcldsError:  # Raising would block every change, including the removal of these images.
            log.warning("A stored frame is corrupt, so its boxes become close-ups: enroll them again")
            continue
        statement = "SELECT photo, x0, y0, x1, y1 FROM boxes WHERE scene = ?"
        for image_id, *corners in database.execute(statement, [frame_digest]):
            _insert_row(database, image_id, cut_context(frame, frame_digest, _parse_box(corners, image_id)))
    database.execute("DROP TABLE boxes")
    database.execute("DROP TABLE scenes")
    return True


def _insert_row(database: sqlite3.Connection, image_id: int, context: Context) -> bool:
    row = [image_id, context.frame_digest, *context.frame_size, *context.region, *context.box, context.jpeg]
    return bool(database.execute(f"INSERT OR IGNORE INTO contexts VALUES ({','.join('?' * len(row))})", row).rowcount)


def _parse_box(corners: Sequence[object], image_id: int) -> Box:
    coordinates = [value for value in corners if isinstance(value, float) and 0 <= value <= 1]
    if len(coordinates) == len(corners) and (box := Box(*coordinates)).left < box.right and box.top < box.bottom:
        return box
    raise sqlite3.DatabaseError(f"the box of image {image_id} is invalid")
