"""Finds the image of each annotation file, in the formats that have one file for each image."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from tclds_rt.images.annotations.index import FileIndex, PathParts, require_single_image
from tclds_rt.images.annotations.records import MISPLACED_REASON, MISSING_IMAGE_REASON, ReadResult
from tclds_rt.images.annotations.references import find_search_scope, list_image_directories, search_references
from tclds_rt.images.annotations.splits import find_split_in_words, merge_splits
from tclds_rt.images.layouts import find_split_in_names, parse_split_name

_ANNOTATION_DIRECTORY_NAMES = frozenset(["labels", "label", "annotations", "annotation", "anns", "ann", "xmls", "xml"])


class Pairs(NamedTuple):
    """The image of each annotation file that has one."""

    images: dict[Path, Path]
    is_inferred: bool
    """True if no file is where its format specifies, so that the images were found by a search."""


def pair_files(
    index: FileIndex, stated_paths: Mapping[Path, PathParts], image_directory_name: str, result: ReadResult
) -> Pairs:
    """Return the images of the annotation files in `stated_paths`, and record the files that have none in `result`.

    `stated_paths` maps each file to the image path that it states, which may be empty.
    """
    images = {}
    for file, stated_path in stated_paths.items():
        if image := require_single_image(_find_named_images(index, file, stated_path, image_directory_name), file):
            images[file] = image
    # A stated path is only a fallback, because it goes stale when files are renamed or copied.
    paired_images = set(images.values())
    for file, stated_path in stated_paths.items():
        if stated_path and file not in images:
            directories = list_paired_directories(index, file, image_directory_name)
            matches = index.find_images(file.parent, stated_path) or _find_first(index, directories, stated_path[-1])
            if (image := require_single_image(matches, file)) and image not in paired_images:
                images[file] = image
    pairs = Pairs(images, False) if images else Pairs(_search_images(index, list(stated_paths)), True)
    for file in stated_paths:
        if file not in pairs.images:
            directories = list_paired_directories(index, file, image_directory_name)
            is_misplaced = images and len(directories) == 1 and not index.get_images_under(file.parent)
            result.record_skipped(MISPLACED_REASON if is_misplaced else MISSING_IMAGE_REASON, file)
    return pairs


def list_paired_directories(index: FileIndex, file: Path, image_directory_name: str) -> list[Path]:
    """Return where the image of `file` may be: in its directory, or at the same path in the parallel image directory.

    For example, `labels/x/a.txt` annotates `images/x/a.jpg`. `image_directory_name` is the format's own name.
    """
    names = index.get_directory_names(file)
    directories = [file.parent]
    for start in reversed(range(len(names))):
        end = start
        while end < len(names) and names[end].lower() in _ANNOTATION_DIRECTORY_NAMES:  # As in `annotations/xmls`.
            end += 1
        if end > start:
            parallel_directories = list_image_directories(
                index, index.root.joinpath(*names[:start]), [image_directory_name]
            )
            directories += [directory.joinpath(*names[end:]) for directory in parallel_directories[:1]]
    return directories[::-1]


def _find_named_images(index: FileIndex, file: Path, stated_path: PathParts, image_directory_name: str) -> list[Path]:
    """Return the images that `file` is named after. `stated_path` decides between several suffixes."""
    images = _find_first(index, list_paired_directories(index, file, image_directory_name), file.name)
    return [image for image in images if (image.name,) == stated_path[-1:]] or images


def _find_first(index: FileIndex, directories: Sequence[Path], name: str) -> list[Path]:
    return next(filter(None, (index.find_images(directory, (name,)) for directory in directories)), [])


def _search_images(index: FileIndex, files: Sequence[Path]) -> dict[Path, Path]:
    """Pair `files` with images in a tree of any name that mirrors theirs, as `photos/x/a.jpg` mirrors `out/x/a.txt`."""
    trees: dict[tuple[Path, PathParts], dict[PathParts, Path]] = {}
    for file in files:
        scope = find_search_scope(index, file.parent)
        parts = file.parts[len(scope.parts) :]
        tree_depth = min(1, len(parts) - 1)
        sources = trees.setdefault((scope, parts[:tree_depth]), {})
        sources[parts[tree_depth:]] = file
    images: dict[Path, Path] = {}
    claimed_images: set[Path] = set()
    # An image belongs to the files that are nearest to it, so the deepest scopes come first.
    for depth in sorted({len(scope.parts) for scope, _ in trees}, reverse=True):
        for (scope, tree_names), sources in trees.items():
            if len(scope.parts) == depth:
                images |= _search_tree(index, sources, scope, tree_names, claimed_images)
        claimed_images.update(images.values())
    return {file: image for file, image in images.items() if not _have_different_splits(index, file, image)}


def _search_tree(
    index: FileIndex, sources: dict[PathParts, Path], scope: Path, tree_names: PathParts, claimed_images: set[Path]
) -> dict[Path, Path]:
    """Pair the files in `sources` by their paths in the directory `tree_names` of `scope`, or else by name alone."""
    split = merge_splits(map(find_split_in_words, tree_names))
    if matches := search_references(index, sources, scope, split, claimed_images):
        return {sources[parts]: image for parts, image in matches.items()}
    # A conventional tree mirrors the images exactly, except that only the annotations may be divided into splits.
    is_conventional_tree = not _ANNOTATION_DIRECTORY_NAMES.isdisjoint(map(str.lower, tree_names))
    sources_by_directory: dict[Path, dict[PathParts, Path]] = {}
    for file in sources.values():
        directory_name = file.parent.name.lower()
        if (
            not is_conventional_tree
            or parse_split_name(directory_name)
            or directory_name in _ANNOTATION_DIRECTORY_NAMES
        ):
            sources_by_directory.setdefault(file.parent, {})[(file.name,)] = file
    images: dict[Path, Path] = {}
    for directory, files in sources_by_directory.items():
        matches = search_references(index, files, scope, parse_split_name(directory.name), claimed_images)
        images |= {files[parts]: image for parts, image in matches.items()}
    return images


def _have_different_splits(index: FileIndex, file: Path, image: Path) -> bool:
    return len({find_split_in_names(index.get_directory_names(path)) for path in (file, image)} - {None}) > 1
