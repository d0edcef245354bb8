"""Detects changes to a gallery's file.

Only SQLite opens the file: closing any other descriptor for it would release all of the process's POSIX locks on it.
"""

import sqlite3
import time
from pathlib import Path
from typing import NamedTuple

TIMESTAMP_RESOLUTION_SECONDS = 0.012  # An upper bound on the tick of the kernel's clock for file timestamps.
_FAT_TIMESTAMP_RESOLUTION_SECONDS = 2.1
_FAT_TIMESTAMP_UNIT_NS = 10**7  # Timestamps that are multiples of this are assumed to come from FAT.


class Revision(NamedTuple):
    """A file's version, from its metadata. SQLite's change counter needs a lock, and misses a copy over the file."""

    file_id: tuple[int, int] | None = None
    """The device and inode numbers, or None if there is no file."""
    size: int = 0
    mtime_ns: int = 0
    ctime_ns: int = 0

    def is_settled(self) -> bool:
        """Return whether the file system's clock has advanced since, so that any further write changes the revision."""
        is_fine_grained = self.mtime_ns % _FAT_TIMESTAMP_UNIT_NS or self.ctime_ns % _FAT_TIMESTAMP_UNIT_NS
        resolution = TIMESTAMP_RESOLUTION_SECONDS if is_fine_grained else _FAT_TIMESTAMP_RESOLUTION_SECONDS
        return all(abs(time.time() - time_ns / 1e9) > resolution for time_ns in (self.mtime_ns, self.ctime_ns))


def read_revision(path: Path) -> Revision:
    """Return the revision of the file at `path`, which may be missing."""
    try:
        status = path.stat()
    except FileNotFoundError:
        return Revision()
    return Revision((status.st_dev, status.st_ino), status.st_size, status.st_mtime_ns, status.st_ctime_ns)


class OverwriteDetector:
    """Distinguishes a copy over the file at `path` from an SQLite transaction.

    An in-place copy in progress, such as scp's, can appear to be a valid gallery with the wrong descriptors.
    """

    def __init__(self, path: Path, lock_timeout: float) -> None:
        self._path = path
        self._lock_timeout = lock_timeout
        self._connection: sqlite3.Connection | None = None
        self._data_version: int | None = None
        self._revision = Revision()

    def was_overwritten(self) -> bool:
        """Return whether the file was modified since the last call without an SQLite commit."""
        if not self._connection or read_revision(self._path).file_id != self._revision.file_id:
            self.close()
            self._connection = sqlite3.connect(
                f"{self._path.as_uri()}?mode=rw", self._lock_timeout, check_same_thread=False, uri=True
            )
        previous_data_version = self._data_version
        previous_revision = self._revision
        with self._connection as database:
            database.execute("BEGIN")  # No commit may come between the two reads.
            (self._data_version,) = database.execute("PRAGMA data_version").fetchone()
            self._revision = read_revision(self._path)
        return self._data_version == previous_data_version and self._revision.mtime_ns != previous_revision.mtime_ns

    def close(self) -> None:
        if self._connection:
            self._connection.close()
        self._connection = None
        self._data_version = None
