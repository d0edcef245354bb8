"""The confidence thresholds stored in a gallery: one for each model and task."""

import logging
import sqlite3
from typing import NamedTuple

from tclds_rt.gallery.file import GalleryFile
from tclds_rt.gallery.tables import has_table

# A separate table, because older releases insert into `thresholds` by position. A removed class leaves a NULL.
_CLASSES_SCHEMA = """CREATE TABLE IF NOT EXISTS threshold_classes (
    model TEXT NOT NULL, job TEXT NOT NULL, class INTEGER REFERENCES classes ON DELETE SET NULL)"""

log = logging.getLogger(__name__)


class StoredThreshold(NamedTuple):
    """A row of the `thresholds` table."""

    model: str
    """A bundle's fingerprint."""
    job: str
    """The task: "classify" or "find"."""
    threshold: float


def read_thresholds(file: GalleryFile) -> list[StoredThreshold]:
    """Return the thresholds in `file` that lie in 0..1, sorted by model and task."""
    statement = "SELECT CAST(model AS TEXT), CAST(job AS TEXT), value FROM thresholds WHERE value BETWEEN 0 AND 1"
    with file.lock_access():
        return sorted(map(StoredThreshold._make, file.query(statement))) if file.has_table("thresholds") else []


def write_threshold(database: sqlite3.Connection, fingerprint: str, task: str, value: float | None) -> None:
    """Store `value` in `database` as the threshold for the model `fingerprint` and `task`. None deletes it."""
    database.execute(
        "CREATE TABLE IF NOT EXISTS thresholds "
        "(model TEXT NOT NULL, job TEXT NOT NULL, value REAL, PRIMARY KEY (model, job))"
    )
    database.execute(_CLASSES_SCHEMA)
    for table in ("thresholds", "threshold_classes"):
        database.execute(f"DELETE FROM {table} WHERE model = ? AND job = ?", [fingerprint, task])
    if value is not None:
        database.execute("INSERT INTO thresholds VALUES (?, ?, ?)", [fingerprint, task, value])


def record_threshold_classes(database: sqlite3.Connection) -> None:
    """Record the current classes for each threshold in `database` that has no such record. Call it before a change."""
    if has_table(database, "thresholds"):
        database.execute(_CLASSES_SCHEMA)
        database.execute(
            "INSERT INTO threshold_classes SELECT model, job, classes.id FROM thresholds CROSS JOIN classes "
            "WHERE name != '' AND (model, job) NOT IN (SELECT model, job FROM threshold_classes)"
        )


def delete_outdated_thresholds(database: sqlite3.Connection) -> None:
    """Delete each threshold in `database` for which more than half of the classes it was chosen for are gone."""
    if has_table(database, "threshold_classes"):
        statement = "SELECT model, job FROM threshold_classes GROUP BY 1, 2 HAVING 2 * count(class) < count(*)"
        for fingerprint, task in database.execute(statement).fetchall():
            write_threshold(database, fingerprint, task, None)
            log.warning("Deleted the stored %s threshold, since most of the classes it was chosen for are gone", task)


def delete_thresholds(file: GalleryFile) -> int:
    """Delete the thresholds of all models from `file`, and return their count."""
    if thresholds := read_thresholds(file):
        with file.transaction() as database:
            database.execute("DELETE FROM thresholds")
            database.execute("DROP TABLE IF EXISTS threshold_classes")
    return len(thresholds)
