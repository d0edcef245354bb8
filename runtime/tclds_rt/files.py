"""Default directories, atomic file writes and checksums."""

import hashlib
import os
import zlib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import platformdirs

from tclds_rt.errors import TcldsError

_MAX_STEM_BYTES = 200  # Leaves room for a prefix and a suffix within the usual file name limit of 255 bytes.
_SHORTENED_STEM_LENGTH = 40  # Characters, of at most 4 bytes each.


def get_cache_directory() -> Path:
    """Return `$TCLDS_CACHE`, or the platform's per-user cache directory."""
    return Path(os.environ.get("TCLDS_CACHE") or platformdirs.user_cache_path("tclds"))


def get_data_directory() -> Path:
    """Return the platform's per-user data directory."""
    return platformdirs.user_data_path("tclds")


def get_default_gallery_path() -> Path:
    """Return `$TCLDS_GALLERY`, or `default.gallery` in the data directory."""
    return Path(os.environ.get("TCLDS_GALLERY") or get_data_directory() / "default.gallery")


def expand_user_path(path: str | os.PathLike[str]) -> Path:
    """Return `path` as an absolute path with `~` expanded. A file name such as `~old.gallery` is taken literally."""
    unexpanded = Path(path)
    try:
        return unexpanded.expanduser().absolute()
    except RuntimeError as error:
        if len(unexpanded.parts) > 1 and not Path(unexpanded.parts[0]).is_dir():
            raise TcldsError(f"{unexpanded}: no such user or directory: {unexpanded.parts[0]}") from error
        return unexpanded.absolute()


def create_private_directory(directory: Path) -> None:
    """Create `directory` if it is missing, and restrict access to its owner."""
    directory.mkdir(0o700, parents=True, exist_ok=True)
    if directory.stat().st_mode & 0o077:
        with suppress(PermissionError):  # Another user owns it, or its file system has no permissions.
            directory.chmod(0o700)


def write_atomically(path: Path, content: bytes) -> None:
    """Write `content` to `path`, so that a reader sees either the old file or the complete new one."""
    with replace_atomically(path) as partial_path:
        partial_path.write_bytes(content)


@contextmanager
def replace_atomically(path: Path) -> Iterator[Path]:
    """Yield a temporary path, and rename it to `path` if the block succeeds."""
    partial_path = _get_sibling_path(path, "partial")  # A fixed name, so the next writer cleans up after a killed one.
    with lock_for_writing(path):
        partial_path.unlink(missing_ok=True)
        try:
            yield partial_path
            flush_file(partial_path)
            partial_path.replace(path)
            flush_directory(path.parent)
        finally:
            partial_path.unlink(missing_ok=True)


@contextmanager
def lock_for_writing(path: Path) -> Iterator[None]:
    """Create the parent directory of `path`, and hold its inter-process lock, which a killed process releases."""
    from filelock import FileLock  # Slow to import, and not needed by a process that only reads.

    path.parent.mkdir(parents=True, exist_ok=True)
    lock_path = _get_sibling_path(path, "lock")
    with FileLock(lock_path):
        try:
            yield
        finally:
            with suppress(OSError):
                lock_path.unlink()  # While it is held: waiting processes detect that and create a new lock file.


def _get_sibling_path(path: Path, suffix: str) -> Path:
    """Return a hidden path with `suffix` in the directory of `path`. A long name is shortened with its CRC."""
    stem = path.name
    encoded_name = os.fsencode(stem)
    if len(encoded_name) > _MAX_STEM_BYTES:
        stem = f"{stem[:_SHORTENED_STEM_LENGTH]}{zlib.crc32(encoded_name):08x}"
    return path.with_name(f".{stem}.{suffix}")


def flush_file(path: Path) -> None:
    """Flush the content of the file at `path` to storage."""
    with path.open("r+b") as file:
        os.fsync(file.fileno())


def flush_directory(directory: Path) -> None:
    """Flush the entries of `directory` to storage, so that renames survive a power failure."""
    with suppress(OSError):  # Windows and some network file systems do not support it.
        descriptor = os.open(directory, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


def add_checksum(content: bytes) -> bytes:
    """Return `content` followed by its SHA-256, for a file whose reader may crash on corrupt data."""
    return content + hashlib.sha256(content).digest()


def strip_checksum(stored: bytes) -> bytes | None:
    """Return the content that was passed to `add_checksum`, or None if `stored` is corrupt."""
    digest_size = hashlib.sha256().digest_size
    content = stored[:-digest_size]
    return content if hashlib.sha256(content).digest() == stored[-digest_size:] else None
