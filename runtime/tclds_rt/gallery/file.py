"""A gallery's SQLite file: schema, locking and validation. docs/formats.md describes the format."""

import logging
import sqlite3
import threading
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager, suppress
from pathlib import Path
from typing import TypeVar

from tclds_rt.errors import TcldsError
from tclds_rt.files import create_private_directory, get_data_directory
from tclds_rt.gallery.contexts import migrate_scenes
from tclds_rt.gallery.fork_guard import block_forks
from tclds_rt.gallery.prototype_files import erase_prototype_files
from tclds_rt.gallery.revisions import Revision, read_revision
from tclds_rt.gallery.tables import has_table

APPLICATION_ID = int.from_bytes(b"TCDS", "big")
FORMAT_VERSION = 3
LOCK_TIMEOUT_SECONDS = 60
_MAX_INTEGRITY_CHECK_BYTES = 200 * 10**6  # The check reads the whole file.
# The rollback journal is deliberate: with WAL, a copy of only the main file would miss committed rows.
_PRAGMAS = ("foreign_keys = ON", "secure_delete = ON", "trusted_schema = OFF", "synchronous = EXTRA")
# `photos` stores the enrolled images. A `photo` column is an image id, and a `model` column is a model's fingerprint.
_SCHEMA = (
    "CREATE TABLE classes (id INTEGER PRIMARY KEY, name TEXT NOT NULL UNIQUE)",
    """CREATE TABLE photos (
        id INTEGER PRIMARY KEY AUTOINCREMENT,
        class INTEGER NOT NULL REFERENCES classes ON DELETE CASCADE,
        digest TEXT NOT NULL,
        source TEXT NOT NULL,
        jpeg BLOB NOT NULL,
        UNIQUE (class, digest))""",
    """CREATE TABLE descriptors (
        photo INTEGER NOT NULL REFERENCES photos ON DELETE CASCADE,
        model TEXT NOT NULL,
        data BLOB NOT NULL,
        PRIMARY KEY (photo, model))""",
    f"PRAGMA application_id = {APPLICATION_ID}",
    "PRAGMA user_version = 1",
)

Value = TypeVar("Value")

log = logging.getLogger(__name__)


class GalleryError(TcldsError):
    """An operation on the gallery at `path` failed.

    `reason` contains no path and no command, so a remote client may show it. `message` replaces the default text.
    """

    def __init__(self, path: Path, reason: str, message: str | None = None) -> None:
        super().__init__(message or f"{path}: {reason}")
        self.path = path
        self.reason = reason


class BusyGalleryError(GalleryError):
    """Another connection holds the lock."""


class GalleryAccessError(GalleryError):
    """The operating system or SQLite could not read or write the file."""


class InvalidGalleryError(GalleryError):
    """The file is corrupt, or is not a gallery."""


class GalleryFile:
    """A thread-safe connection to the gallery at `path`. Reading never creates or modifies the file.

    `read_timeout` is the number of seconds that a read waits for another connection's lock.
    """

    def __init__(self, path: Path, read_timeout: float = LOCK_TIMEOUT_SECONDS) -> None:
        self.path = path
        self._read_timeout = read_timeout
        self._connection: sqlite3.Connection | None = None
        self._connected_revision: Revision | None = None  # The revision that the connection's page cache is valid for.
        self._verified_revision: Revision | None = None  # The last revision that needs no integrity check.
        self._lock = threading.RLock()
        self._is_closed = False

    def query(self, statement: str, *parameters: object) -> list:
        """Return the rows of `statement` with `parameters` bound, or no rows if the file is missing or empty."""
        with self.lock_access():
            database = self._connect()
            if database and self._is_initialized(database):
                return database.execute(statement, parameters).fetchall()
            return []

    def read(self, reader: Callable[[sqlite3.Connection], Value], default: Value) -> Value:
        """Return what `reader` reads from one snapshot, or `default` if the file is missing or empty."""
        with self.lock_access():
            if not (database := self._connect()) or not self._is_initialized(database):
                return default
            if database.in_transaction:
                return reader(database)
            database.execute("BEGIN")
            with database:
                return reader(database)

    def has_table(self, name: str) -> bool:
        """Return whether the table `name` exists."""
        return self.read(lambda database: has_table(database, name), False)

    @contextmanager
    def snapshot(self) -> Iterator[sqlite3.Connection]:
        """Yield a connection in a read transaction, after an integrity check. Writers wait until the block ends."""
        with block_forks(), self._lock:
            with self.translate_errors():
                if not (database := self._connect()) or not self._is_initialized(database):
                    raise GalleryError(self.path, "no such gallery")
                database.execute("BEGIN")
            with database:
                with self.translate_errors():
                    self._check_integrity(database)
                yield database

    @contextmanager
    def transaction(self, migrate: bool = True) -> Iterator[sqlite3.Connection]:
        """Yield a connection in a write transaction, creating the file and its tables if they are missing.

        With `migrate`, the same transaction first upgrades an older format.
        """
        with self.lock_access():
            self._create_file()
            self._connected_revision = None  # Forces a new connection: one stale cached page would corrupt the file.
            if (database := self._connect(LOCK_TIMEOUT_SECONDS)) is None:
                raise GalleryError(self.path, "the gallery was deleted while it was being written")
            self._connected_revision = None  # The next read reconnects with its own timeout.
            database.execute("BEGIN IMMEDIATE")
            with database:
                if not self._is_initialized(database):
                    for statement in _SCHEMA:
                        database.execute(statement)
                else:
                    revision = read_revision(self.path)
                    if revision != self._verified_revision and revision.size <= _MAX_INTEGRITY_CHECK_BYTES:
                        self._check_integrity(database)
                is_migrated = migrate and migrate_scenes(database)
                yield database
            if is_migrated:
                log.info("Upgraded %s to version %d, which stores only each box's context", self.path, FORMAT_VERSION)
                self._purge_deleted_data(database)
            self._verified_revision = read_revision(self.path)

    @contextmanager
    def erasing_transaction(self) -> Iterator[sqlite3.Connection]:
        """Yield a write transaction whose deleted rows are then purged from the file and from the prototype cache."""
        with self.lock_access():
            with self.transaction() as database:
                yield database
            erase_prototype_files()
            self._purge_deleted_data(database)

    def overwrite_with(self, source: sqlite3.Connection) -> None:
        """Replace the content with that of `source` in one transaction, so other processes may have the file open."""
        with self.lock_access():
            with self.transaction(migrate=False) as database:
                pass  # Rejects a file that is not a valid gallery.
            source.backup(database)
            self.migrate()
        erase_prototype_files()

    def migrate(self) -> None:
        """Upgrade an older format now."""
        with self.transaction():
            pass

    def close(self) -> None:
        """Close the connection. Later reads and writes raise `GalleryError`."""
        self._is_closed = True
        with block_forks(), self._lock:
            self._disconnect()

    @contextmanager
    def lock_access(self) -> Iterator[None]:
        """Exclude other threads and forks during the block, and translate its errors."""
        with block_forks(), self._lock, self.translate_errors():
            yield

    @contextmanager
    def translate_errors(self) -> Iterator[None]:
        """Re-raise the block's SQLite and operating system errors as subclasses of `GalleryError`."""
        try:
            yield
        except (sqlite3.OperationalError, OSError) as error:
            # Before Python 3.11, sqlite3 exposes no error code, only SQLite's fixed text for it.
            error_type = BusyGalleryError if str(error) == "database is locked" else GalleryAccessError
            raise error_type(self.path, f"cannot use the gallery: {getattr(error, 'strerror', error)}") from error
        except (sqlite3.Error, UnicodeDecodeError) as error:  # SQLite's message may quote the corrupt bytes.
            raise self.create_corruption_error(error) from error

    def create_corruption_error(self, detail: object) -> TcldsError:
        """Return the error for a corrupt file, with `detail` in its message."""
        return InvalidGalleryError(self.path, f"corrupt, or not a tclds gallery ({detail})")

    def _purge_deleted_data(self, database: sqlite3.Connection) -> None:
        try:
            database.execute("VACUUM")  # `secure_delete` misses the copies left by rows that moved between pages.
        except sqlite3.Error as error:
            log.warning("%s: deleted data may remain in the file until the next removal (%s)", self.path, error)

    def _create_file(self) -> None:
        if is_private := self.path.parent == get_data_directory():
            create_private_directory(self.path.parent)
        if not self.path.exists():
            self.path.parent.mkdir(parents=True, exist_ok=True)
            sqlite3.connect(self.path).close()
            if is_private:
                self.path.chmod(0o600)  # Backups inherit this mode.

    def _connect(self, lock_timeout: float | None = None) -> sqlite3.Connection | None:
        """Return the connection, or None if there is no file. Reconnect after any change, which may be a new file."""
        if self._is_closed:
            raise GalleryError(self.path, "the gallery is closed")
        if self._connection and self._connection.in_transaction:
            return self._connection
        if (revision := read_revision(self.path)) != self._connected_revision:
            self._disconnect()
            is_settled = revision.is_settled()
            if revision.file_id:
                self._reject_foreign_file()
                self._connection = sqlite3.connect(
                    f"{self.path.as_uri()}?mode=rw",
                    timeout=lock_timeout or self._read_timeout,
                    isolation_level=None,
                    check_same_thread=False,
                    uri=True,
                )
                for pragma in _PRAGMAS:
                    self._connection.execute(f"PRAGMA {pragma}")
            self._connected_revision = revision if is_settled else None
        return self._connection

    def _disconnect(self) -> None:
        if self._connection:
            self._connection.close()
        self._connection = None
        self._connected_revision = None

    def _reject_foreign_file(self) -> None:
        """Validate the file read-only, since a normal connection would replay another program's journal into it."""
        if not self.path.is_file():
            raise InvalidGalleryError(self.path, "not a tclds gallery, which is a regular file")
        with (
            closing(sqlite3.connect(f"{self.path.as_uri()}?immutable=1", uri=True)) as database,
            suppress(sqlite3.Error),  # Without its journal, a gallery that is being written may appear corrupt.
        ):
            if not self._is_gallery(database) and Path(f"{self.path}-wal").exists():
                raise InvalidGalleryError(self.path, "not a tclds gallery")

    def _is_initialized(self, database: sqlite3.Connection) -> bool:
        """Return `_is_gallery(database)`, after rejecting a truncated last page, which SQLite would pad with zeros."""
        if not self._is_gallery(database):
            return False
        if self.path.stat().st_size % database.execute("PRAGMA page_size").fetchone()[0]:
            raise self.create_corruption_error("its last page is truncated")
        return True

    def _is_gallery(self, database: sqlite3.Connection) -> bool:
        """Return True if `database` is a supported gallery and False if it is empty. Otherwise raise `GalleryError`."""
        application_id, version, object_count, trigger_or_view_count = database.execute(
            "SELECT *, (SELECT count(*) FROM sqlite_master), "
            "(SELECT count(*) FROM sqlite_master WHERE type NOT IN ('table', 'index')) "
            "FROM pragma_application_id, pragma_user_version"
        ).fetchone()
        if application_id == object_count == 0 and self.path.stat().st_size != 1:  # SQLite treats one byte as empty.
            return False
        if application_id != APPLICATION_ID:
            raise InvalidGalleryError(self.path, "not a tclds gallery")
        if version > FORMAT_VERSION:
            raise GalleryError(self.path, f"gallery version {version} needs a newer tclds")
        if trigger_or_view_count:
            raise self.create_corruption_error("it contains triggers or views")
        return True

    def _check_integrity(self, database: sqlite3.Connection) -> None:
        (result,) = database.execute("PRAGMA quick_check(1)").fetchone()
        if result != "ok":
            raise self.create_corruption_error(result.splitlines()[-1])
