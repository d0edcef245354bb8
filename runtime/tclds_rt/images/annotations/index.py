"""Lists a data set's files once, and looks up its images by path in constant time."""

import os
import posixpath
import re
import unicodedata
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import TypeAlias

from tclds_rt.errors import TcldsError
from tclds_rt.images.annotations.records import format_names
from tclds_rt.images.directories import IMAGE_SUFFIXES, list_files
from tclds_rt.images.layouts import parse_split_name

PathParts: TypeAlias = tuple[str, ...]

ABSOLUTE_ANCHOR = "/"
_ANNOTATION_SUFFIXES = frozenset([".txt", ".xml", ".json"])
_ANCHOR_PATTERN = re.compile(r"/|[A-Za-z]+:/")  # A root directory, a Windows drive or a URL scheme.


class FileIndex:
    """The images and annotation files under the absolute directory `root`."""

    def __init__(self, root: Path) -> None:
        self.root = root
        self._files = list_files(root, IMAGE_SUFFIXES | _ANNOTATION_SUFFIXES)
        self.images = [path for path in self._files if path.suffix.lower() in IMAGE_SUFFIXES]
        self._images_by_key: dict[PathParts, list[Path]] = {}
        self._images_by_ancestor: dict[PathParts, list[Path]] = {}
        for image in self.images:
            self._images_by_key.setdefault(_create_key(image.parts), []).append(image)
            for depth in range(len(root.parts), len(image.parts)):
                self._images_by_ancestor.setdefault(image.parts[:depth], []).append(image)
        self._tail_indexes: dict[Path, dict[PathParts, list[Path]]] = {}
        self._split_directories: dict[Path, list[Path]] = {}
        self._listings: dict[Path, dict[str, list[Path]]] = {}

    def get_files(self, suffix: str) -> list[Path]:
        """Return the files that have the lower-case `suffix`."""
        return [path for path in self._files if path.suffix.lower() == suffix]

    def get_images_under(self, directory: Path) -> Sequence[Path]:
        """Return the images under `directory`, at any depth."""
        if directory in self.root.parents:
            return self.images
        return self._images_by_ancestor.get(directory.parts, ())

    def get_directory_names(self, path: Path) -> PathParts:
        """Return the names of the directories between the root and the file `path`."""
        return path.parts[len(self.root.parts) : -1]

    def find_images(self, directory: Path, parts: PathParts) -> list[Path]:
        """Return the images at the relative path `parts` in `directory`.

        If there is no exact match, the file name may differ in Unicode normalization, case or suffix.
        """
        full_parts = directory.parts + parts
        if os.pardir in parts:
            full_parts = Path(os.path.normpath(Path(*full_parts))).parts
        return _prefer_exact_name(self._images_by_key.get(_create_key(full_parts), []), parts[-1])

    def search_images(self, directory: Path, parts: PathParts) -> list[Path]:
        """Return the images at any depth under `directory` whose paths end with `parts`."""
        if directory not in self._tail_indexes:
            tail_index = self._tail_indexes[directory] = {}
            for image in self.get_images_under(directory):
                key = _create_key(image.parts)
                for start in range(len(directory.parts), len(key)):
                    tail_index.setdefault(key[start:], []).append(image)
        return _prefer_exact_name(self._tail_indexes[directory].get(_create_key(parts), []), parts[-1])

    def find_path(self, directory: Path, parts: Iterable[str]) -> Path | None:
        """Return the existing file or directory at `parts` in `directory`, ignoring case if nothing matches exactly."""
        for name in parts:
            matches = [directory.parent] if name == os.pardir else self._list_directory(directory).get(fold_name(name))
            if not matches:
                return None
            directory = _prefer_exact_name(matches, name)[0]
        return directory

    def list_split_directories(self, directory: Path) -> list[Path]:
        """Return the subdirectories of `directory` that are named after a split."""
        if directory not in self._split_directories:
            paths = (path for path in sorted(directory.glob("*")) if parse_split_name(path.name))
            self._split_directories[directory] = [path for path in paths if path.is_dir()]
        return self._split_directories[directory]

    def _list_directory(self, directory: Path) -> dict[str, list[Path]]:
        if directory not in self._listings:
            listing = self._listings[directory] = {}
            for path in sorted(directory.glob("*")):
                listing.setdefault(fold_name(path.name), []).append(path)
        return self._listings[directory]


def split_path(text: str) -> PathParts:
    """Return the parts of a path from any operating system. An absolute path starts with `ABSOLUTE_ANCHOR`."""
    text = text.replace("\\", "/")
    parts = tuple(part for part in posixpath.normpath(text).split("/") if part not in ("", os.curdir))
    return (ABSOLUTE_ANCHOR, *parts) if _ANCHOR_PATTERN.match(text) else parts


def fold_name(name: str) -> str:
    """Return a form of the file name `name` that ignores case and Unicode normalization."""
    return unicodedata.normalize("NFC", name).casefold()


def require_single_image(images: Sequence[Path], source: Path) -> Path | None:
    """Return the only one of `images`, or None. Raise `TcldsError` if the annotation file `source` matches several."""
    if len(images) > 1:
        raise TcldsError(
            f"{source} matches several images: {format_names(images)}. Move it next to its image, or remove the others"
        )
    return images[0] if images else None


def _create_key(parts: PathParts) -> PathParts:
    """Return the lookup key of an image's path. Its last part may be a file name or an annotation file's name."""
    stem, dot, suffix = parts[-1].rpartition(".")
    has_known_suffix = (dot + suffix).lower() in IMAGE_SUFFIXES or (dot + suffix).lower() in _ANNOTATION_SUFFIXES
    directory_names = (unicodedata.normalize("NFC", name) for name in parts[:-1])
    return (*directory_names, fold_name(stem if has_known_suffix else parts[-1]))


def _prefer_exact_name(paths: list[Path], name: str) -> list[Path]:
    if len(paths) <= 1:
        return paths
    stem = name.rpartition(".")[0]
    return (
        [path for path in paths if path.name == name]
        or [path for path in paths if fold_name(path.name) == fold_name(name)]
        or [path for path in paths if path.stem == stem]
        or paths
    )
