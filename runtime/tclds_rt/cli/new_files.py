"""Writes output files without replacing an existing file."""

import itertools
import os
from contextlib import suppress
from pathlib import Path

_MAX_FILE_NAME_BYTES = 255  # The limit of every common file system.


def write_new_file(path: Path, content: bytes) -> None:
    """Write `content` to `path`, or raise `FileExistsError`. A failed write leaves no partial file."""
    path.parent.mkdir(parents=True, exist_ok=True)
    file = path.open("xb")
    try:
        with file:
            file.write(content)
    except BaseException:
        path.unlink()
        raise


def write_unique_file(directory: Path, stem: str, tag: str, suffix: str, content: bytes) -> Path:
    """Write `content` to a new file in `directory` named `stem + tag + suffix`, and return its path.

    If the name exists, a counter follows `tag`. If the name is too long, `stem` is truncated.
    """
    directory.mkdir(parents=True, exist_ok=True)
    counter = itertools.count(2)
    ending = tag + suffix
    while True:
        while len(os.fsencode(stem + ending)) > _MAX_FILE_NAME_BYTES:
            stem = stem[:-1]
        with suppress(FileExistsError):
            write_new_file(path := directory / (stem + ending), content)
            return path
        ending = f"{tag}-{next(counter)}{suffix}"
