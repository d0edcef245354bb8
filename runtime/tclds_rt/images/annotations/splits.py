"""Reads the lists that assign images to splits, and infers splits from names."""

import os
import re
from collections.abc import Collection, Iterable, Sequence
from pathlib import Path

from tclds_rt.images.annotations.index import FileIndex, PathParts, split_path
from tclds_rt.images.annotations.parsing import read_text
from tclds_rt.images.annotations.references import (
    find_search_scope,
    list_image_directories,
    resolve_references,
    search_references,
)
from tclds_rt.images.layouts import SPLITS, Split, find_split_in_names, parse_split_name

VOC_LIST_DIRECTORY = Path("ImageSets", "Main")
_WORD_PATTERN = re.compile(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])")


def merge_splits(splits: Iterable[Split | None]) -> Split | None:
    """Return the split of an image that is in all of `splits`: test before val, and val before train."""
    return max(filter(None, splits), key=SPLITS.index, default=None)


def find_split_in_words(name: str) -> Split | None:
    """Return the split that the last such word of `name` denotes, as in `parts-test` or `trainLabels`."""
    return find_split_in_names(reversed(_WORD_PATTERN.findall(name)))


def is_voc_list(file: Path) -> bool:
    """Return whether `file` is in a subdirectory of VOC's `ImageSets`."""
    return file.parent.parent.name.lower() == VOC_LIST_DIRECTORY.parent.name.lower()


def read_image_list(index: FileIndex, file: Path, base_directories: Sequence[Path]) -> Collection[Path]:
    """Return the images that `file` lists, one on each line, relative to one of `base_directories`."""
    references = _read_references(index, file)
    images = resolve_references(index, references, base_directories, file)
    if not images and file.is_relative_to(index.root):
        scope = find_search_scope(index, file.parent)
        images = search_references(index, dict.fromkeys(references, file), scope, find_split_in_words(file.stem))
    return images.values()


def read_named_lists(index: FileIndex, annotation_files: Collection[Path]) -> dict[Path, Split]:
    """Return the split of each image in a list that is named after its split, such as `ImageSets/Main/test.txt`."""
    splits: dict[Path, Split] = {}
    for file in index.get_files(".txt"):
        if file in annotation_files or not (split := parse_split_name(file.stem)):
            continue
        directory = file.parent
        if is_voc_list(file):
            if index.find_path(directory.parent, [VOC_LIST_DIRECTORY.name]) not in (None, directory):
                continue  # The lists of another task, such as segmentation, split the images differently.
            directory = directory.parent.parent
        directory = find_search_scope(index, max(directory, index.root, key=lambda path: len(path.parts)))
        image_directories = list_image_directories(index, directory, ["JPEGImages"])
        split_directories = filter(None, (index.find_path(path, [file.stem]) for path in image_directories))
        for image in read_image_list(index, file, [*split_directories, *image_directories, directory]):
            splits[image] = merge_splits([split, splits.get(image)]) or split
    return splits


def infer_directory_splits(index: FileIndex, paths: Collection[Path]) -> dict[Path, Split | None]:
    """Return the split that the directories of each of `paths` denote.

    A directory that contains all of `paths` may be a wrapper, so it counts only if no directory below it is a split.
    """
    names = {path: index.get_directory_names(path) for path in paths}
    wrapper_names = os.path.commonprefix(list(names.values()))  # noqa: RUF071 (it compares tuples of names)
    splits = {path: find_split_in_names(names[path][len(wrapper_names) :]) for path in paths}
    return splits if any(splits.values()) else dict.fromkeys(paths, find_split_in_names(reversed(wrapper_names)))


def _read_references(index: FileIndex, file: Path) -> list[PathParts]:
    references = list(filter(None, (split_path(line.strip()) for line in read_text(file).splitlines())))
    if is_voc_list(file):
        # VOC lists the stems of its XML files, and a stem may itself end in `.jpg`.
        xml_references = [(*parts[:-1], f"{parts[-1]}.xml") for parts in references]
        if any(index.search_images(index.root, parts) for parts in xml_references):
            return xml_references
    return references
