"""Writes and replaces bundles atomically: at every moment the directory opens as the old bundle or the new one."""

import os
import shutil
from collections.abc import Mapping
from pathlib import Path
from typing import TypeVar

from tclds_rt.bundle.manifest import BaseManifest, Manifest
from tclds_rt.bundle.reading import INCOMING_DIRECTORY, MANIFEST_FILE, Bundle, GraphDirectory
from tclds_rt.errors import TcldsError
from tclds_rt.files import flush_directory, flush_file, lock_for_writing

DirectoryT = TypeVar("DirectoryT", bound=GraphDirectory)
_STAGING_DIRECTORY = f"{INCOMING_DIRECTORY}.partial"


def write_bundle(directory: Path, manifest: Manifest, files: Mapping[str, bytes]) -> Bundle:
    """Write `manifest` and `files` to `directory`, and return the opened bundle."""
    return write_graph_directory(Bundle, directory, manifest, files)


def write_graph_directory(
    directory_type: type[DirectoryT], directory: Path, manifest: BaseManifest, files: Mapping[str, bytes]
) -> DirectoryT:
    """Write `manifest` and `files` to `directory`, and return it opened as `directory_type`.

    An existing bundle is replaced. Files that its manifest does not list are preserved.
    """
    try:
        with lock_for_writing(directory / INCOMING_DIRECTORY):
            old_names = list_replaceable_files(directory, directory_type)
            for name in files.keys() - old_names:
                if os.path.lexists(directory / name):
                    raise _create_overwrite_error(f"{directory / name} is not part of a bundle")
            _move_incoming_files(directory)  # Complete the commit of a writer that was killed.
            manifest_json = manifest.with_files(files).model_dump_json(indent=1, exclude_none=True)
            _commit_files(directory, {**files, MANIFEST_FILE: f"{manifest_json}\n".encode()})
            for name in old_names - files.keys():
                (directory / name).unlink(missing_ok=True)
            _move_incoming_files(directory)
            return directory_type(directory)
    except OSError as error:
        raise TcldsError(f"{directory}: cannot write the bundle: {error.strerror}") from error


def list_replaceable_files(directory: Path, directory_type: type[GraphDirectory] = Bundle) -> set[str]:
    """Return the file names of the `directory_type` bundle in `directory`, or an empty set if it has no manifest.

    Raises:
        TcldsError: The existing bundle is newer, foreign or damaged, and must not be overwritten.
    """
    incoming_directory = directory / INCOMING_DIRECTORY
    if incoming_directory.is_symlink():
        raise _create_overwrite_error(f"{incoming_directory} is not part of a bundle")
    if not any(os.path.lexists(parent / MANIFEST_FILE) for parent in (incoming_directory, directory)):
        return set()
    try:
        return set(directory_type(directory).read_all())
    except TcldsError as error:
        raise _create_overwrite_error(error) from error


def _commit_files(directory: Path, files: Mapping[str, bytes]) -> None:
    """Stage `files` in `directory`, and make all of them visible to readers with a single rename."""
    staging_directory = directory / _STAGING_DIRECTORY
    shutil.rmtree(staging_directory, ignore_errors=True)
    staging_directory.mkdir()
    try:
        for name, content in files.items():
            (staging_directory / name).write_bytes(content)
            flush_file(staging_directory / name)
        flush_directory(staging_directory)
        staging_directory.rename(directory / INCOMING_DIRECTORY)
        flush_directory(directory)
    finally:
        shutil.rmtree(staging_directory, ignore_errors=True)


def _move_incoming_files(directory: Path) -> None:
    if (incoming_directory := directory / INCOMING_DIRECTORY).exists():
        for path in sorted(incoming_directory.iterdir(), key=lambda path: path.name == MANIFEST_FILE):
            path.replace(directory / path.name)
        flush_directory(directory)
        incoming_directory.rmdir()


def _create_overwrite_error(reason: object) -> TcldsError:
    return TcldsError(f"{reason}. It was left untouched: delete it, or choose another directory")
