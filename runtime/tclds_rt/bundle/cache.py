"""Locking and eviction of entries in the cache directory, which other processes and releases share."""

import os
import time
from collections.abc import Callable, Iterable
from contextlib import suppress
from pathlib import Path

from tclds_rt.files import get_cache_directory

_MAX_IDLE_SECONDS = 30 * 24 * 3600  # Another installed release that is idle for longer must rebuild its entries.
_lock_descriptors: dict[Path, int] = {}


def get_models_directory() -> Path:
    """Return the cache directory in which pretrained models are assembled."""
    return get_cache_directory() / "models"


def lock_cache_entry(path: Path) -> None:
    """Mark the file or directory `path` as used now, and protect it from eviction until this process exits."""
    with suppress(OSError, ImportError):  # Without file locks, nothing is evicted either.
        import fcntl

        descriptor = os.open(path, os.O_RDONLY)
        previous_descriptor = _lock_descriptors.pop(path, None)
        _lock_descriptors[path] = descriptor
        try:
            fcntl.flock(descriptor, fcntl.LOCK_SH)
        finally:
            if previous_descriptor is not None:
                os.close(previous_descriptor)
        os.utime(path)


def remove_if_idle(path: Path, remove: Callable[[Path], None]) -> None:
    """Call `remove(path)`, unless `path` is a symbolic link, was used recently or is locked. Ignore I/O errors."""
    with suppress(OSError, ImportError):
        import fcntl

        if path.is_symlink() or time.time() - max(_iterate_usage_times(path)) < _MAX_IDLE_SECONDS:
            return
        descriptor = os.open(path, os.O_RDONLY)
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            remove(path)
        except BlockingIOError:
            os.utime(path)  # The entry must survive a restart of the process that has locked it.
        finally:
            os.close(descriptor)


def _iterate_usage_times(path: Path) -> Iterable[float]:
    """Yield the modification times in `path`, and the access times, which reveal releases that take no locks."""
    yield path.stat().st_mtime
    for file_path in path.iterdir() if path.is_dir() else [path]:
        status = file_path.lstat()
        yield from (status.st_atime, status.st_mtime)
