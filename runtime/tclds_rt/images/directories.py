"""Lists the image and video files in directories, and expands a user's path arguments."""

import glob
import os
from collections.abc import Iterator
from pathlib import Path

from tclds_rt.errors import TcldsError

IMAGE_SUFFIXES = frozenset(
    [".apng", ".avif", ".bmp", ".gif", ".heic", ".heif", ".jfif", ".jp2", ".jpe", ".jpeg", ".jpg", ".mpo"]
) | {".hif", ".pbm", ".pgm", ".png", ".pnm", ".ppm", ".tif", ".tiff", ".webp"}
VIDEO_SUFFIXES = (
    frozenset([".3g2", ".3gp", ".f4v", ".m4v", ".mov", ".mp4", ".mkv", ".webm", ".asf", ".wmv", ".avi", ".divx"])
    | {".m2t", ".m2ts", ".mts", ".ts", ".m2v", ".mpeg", ".mpg", ".vob", ".dv", ".flv", ".mxf", ".ogv"}
    | {".264", ".265", ".h264", ".h265", ".hevc", ".ivf", ".mjpeg", ".mjpg", ".y4m"}
)
_ARCHIVE_SUFFIXES = (".zip", ".tar", ".tgz", ".tar.gz", ".tar.bz2", ".tar.xz", ".7z", ".rar")
_SYSTEM_NAMES = frozenset(
    ["@eadir", "#recycle", "#snapshot", "@recycle", "@recently-snapshot", "@__thumb", "__macosx", "lost+found"]
) | {"$recycle.bin", "recycler", "system volume information", "thumbs.db", "desktop.ini"}
# These identify a training run's output, which is written by default to the working directory, possibly the data set.
_TRAINING_RUN_FILES = {"run.json", "curves.png"}


def is_hidden_or_system_name(name: str) -> bool:
    """Return whether the file or directory `name` is hidden, or is created by a NAS, an archiver or an OS."""
    return name.startswith(".") or name.lower() in _SYSTEM_NAMES


def list_files(directory: Path, suffixes: frozenset[str] = IMAGE_SUFFIXES) -> list[Path]:
    """Return the sorted files under `directory`, at any depth, that have one of `suffixes`.

    Hidden and system files are skipped, symbolic links are followed, and an unreadable directory raises `TcldsError`.
    """
    return [path for path in _walk_files(directory, _resolve_ancestors(directory)) if path.suffix.lower() in suffixes]


def expand_path_argument(argument: str | Path, suffixes: frozenset[str] = IMAGE_SUFFIXES) -> list[Path]:
    """Return the files for `argument`: a file, a directory to search for `suffixes`, or an unexpanded glob pattern."""
    path = Path(argument)
    if not path.exists():
        if not (files := _expand_glob(str(argument), suffixes)):
            raise TcldsError(f"{argument}: no such file or directory")
        return files
    if path.name.lower() in _SYSTEM_NAMES:  # The shell's `*` matches them.
        return []
    if path.is_dir():
        if not (files := list_files(path, suffixes)):
            raise TcldsError(f"{argument}: the directory contains no images")
        return files
    reject_archive(path)
    return [path]


def reject_archive(path: Path) -> None:
    """Raise `TcldsError` if `path` is an archive file."""
    if path.name.lower().endswith(_ARCHIVE_SUFFIXES) and path.is_file():
        raise TcldsError(f"{path} is a {path.suffix[1:].lower()} archive: unpack it, and pass the directory")


def _expand_glob(pattern: str, suffixes: frozenset[str]) -> list[Path]:
    excluded_names = _SYSTEM_NAMES - set(Path(pattern.lower()).parts)
    files = []
    for match in map(Path, sorted(glob.glob(pattern, recursive=True))):  # noqa: PTH207
        if excluded_names.isdisjoint(map(str.lower, match.parts)):
            files += list_files(match, suffixes) if match.is_dir() else [match]
    return list(dict.fromkeys(files))


def _walk_files(directory: Path, ancestors: frozenset[str], is_root: bool = True) -> Iterator[Path]:
    """Yield the files under `directory`. Skip links to `ancestors`, which would loop and include other classes."""
    try:
        with os.scandir(directory) as listing:
            entries = {entry.name: entry for entry in listing if not is_hidden_or_system_name(entry.name)}
        subdirectory_names = {name for name, entry in entries.items() if entry.is_dir()}
    except OSError as error:
        raise TcldsError(f"{error.filename or directory}: cannot be read ({error.strerror})") from error
    if not is_root and entries.keys() >= _TRAINING_RUN_FILES:
        return
    for name in sorted(entries):
        path = directory / name
        if name in subdirectory_names:
            if os.path.realpath(path) not in ancestors:
                yield from _walk_files(path, ancestors | _resolve_ancestors(path), is_root=False)
        elif entries[name].is_symlink() and not path.suffix and not path.exists():
            raise TcldsError(f"{path}: the link target {path.readlink()} is missing")
        else:
            yield path


def _resolve_ancestors(directory: Path) -> frozenset[str]:
    """Return the real paths of `directory` and of all its parents."""
    real_path = directory.resolve()
    return frozenset(map(str, (real_path, *real_path.parents)))
