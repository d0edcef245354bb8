"""Cached prototype files. They are derived from a gallery's images, so they are private and erased with them."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

from tclds_rt.files import create_private_directory, get_cache_directory, replace_atomically

_MAX_CACHED_FILES = 8

log = logging.getLogger(__name__)


def get_prototype_directory() -> Path:
    """Return the cache directory for prototype files."""
    return get_cache_directory() / "class-vectors"


@contextmanager
def write_prototype_file(path: Path) -> Iterator[BinaryIO]:
    """Yield a file that replaces `path` atomically and that only its owner can read. Then evict the oldest files."""
    create_private_directory(path.parent)
    with replace_atomically(path) as partial_path:
        partial_path.touch(0o600)
        with partial_path.open("wb") as file:
            yield file
    oldest_first = sorted(path.parent.glob("*.npz"), key=lambda cached_path: cached_path.stat().st_mtime)
    for evicted_path in oldest_first[:-_MAX_CACHED_FILES]:
        evicted_path.unlink()


def erase_prototype_files() -> None:
    """Delete the files of all galleries, since a removed image may also be cached under its gallery's former path."""
    try:
        for pattern in (".*.partial", "*.npz"):
            for path in get_prototype_directory().glob(pattern):
                path.unlink(missing_ok=True)
    except OSError as error:
        log.warning("%s may still contain prototypes of removed images: %s", get_prototype_directory(), error.strerror)
