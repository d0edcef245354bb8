"""Resolves the image paths that are written in a COCO file or a split list, possibly on another machine."""

import os
from collections import Counter
from collections.abc import Collection, Iterable, Sequence, Set
from pathlib import Path

from tclds_rt.images.annotations.index import ABSOLUTE_ANCHOR, FileIndex, PathParts, require_single_image
from tclds_rt.images.layouts import IMAGE_DIRECTORY_NAMES, Split, find_split_in_names


def resolve_references(
    index: FileIndex, references: Collection[PathParts], base_directories: Sequence[Path], source: Path
) -> dict[PathParts, Path]:
    """Return the image of each of `references`, the paths in the file `source`, that exists.

    A leading part of a path may stand for one of `base_directories`. Once a path shows which, every path with that
    prefix is resolved exactly, so the path of a deleted image never matches another directory's image.
    """
    match_counts: dict[PathParts, Counter[Path]] = {}
    for parts in references:
        for length in _get_prefix_lengths(parts):
            candidates = {
                base: found[0] for base in base_directories if (found := index.find_images(base, parts[length:]))
            }
            if candidates:  # An exact name takes precedence, since a mask differs from its image only in the suffix.
                exact_bases = [base for base, image in candidates.items() if image.name == parts[-1]]
                match_counts.setdefault(parts[:length], Counter()).update(exact_bases or list(candidates))
                break
    bases_by_prefix = {prefix: max(base_directories, key=counts.__getitem__) for prefix, counts in match_counts.items()}
    images = {}
    for parts in references:
        matches = index.find_images(Path(), parts) if parts[0] == ABSOLUTE_ANCHOR else []
        prefixes = (parts[:length] for length in _get_prefix_lengths(parts))
        prefix = next((prefix for prefix in prefixes if prefix in bases_by_prefix), None)
        if not matches and prefix is not None:
            matches = index.find_images(bases_by_prefix[prefix], parts[len(prefix) :])
        if image := require_single_image(matches, source):
            images[parts] = image
    return _discard_inexact_duplicates(images)


def search_references(
    index: FileIndex,
    sources: dict[PathParts, Path],
    scope: Path,
    split: Split | None,
    claimed_images: Set[Path] = frozenset(),
) -> dict[PathParts, Path]:
    """Return the image under `scope` of each path in `sources`, which maps paths to the files that contain them.

    This serves image directories with unconventional names. Images in a directory of `split` are preferred. If a
    name matches one of `claimed_images`, which have other annotations, the intended images are taken to be missing.
    """
    if claimed_images and any(not claimed_images.isdisjoint(index.search_images(scope, parts)) for parts in sources):
        return {}
    images = {}
    base_counts: Counter[Path] = Counter()
    nested_references = [parts for parts in sources if len(parts) > 1 and not _is_foreign(parts)]
    for parts in nested_references:
        base_counts.update(image.parents[len(parts) - 1] for image in index.search_images(scope, parts))
    max_count = max(base_counts.values(), default=0)
    best_bases = [base for base, count in base_counts.items() if count == max_count]
    for parts, source in sources.items():
        if _is_foreign(parts):
            tails = (parts[length:] for length in _get_prefix_lengths(parts))
            matches = next(filter(None, (index.search_images(scope, tail) for tail in tails)), [])
        elif nested_references:
            matches = [image for base in best_bases for image in index.find_images(base, parts)]
        else:
            matches = index.search_images(scope, parts)
        if image := require_single_image(_prefer_conventional_images(index, matches, split), source):
            images[parts] = image
    return _discard_inexact_duplicates(images)


def find_search_scope(index: FileIndex, directory: Path) -> Path:
    """Return `directory` if there are images under it, or else the nearest parent that has some, up to the root."""
    while directory != index.root and not index.get_images_under(directory):
        directory = directory.parent
    return directory


def list_image_directories(index: FileIndex, parent: Path, names: Iterable[str] = ()) -> list[Path]:
    """Return the subdirectories of `parent` that have one of `names`, and then those with a conventional name."""
    directories = (index.find_path(parent, [name]) for name in (*names, *sorted(IMAGE_DIRECTORY_NAMES)))
    return list(dict.fromkeys(filter(None, directories)))


def _get_prefix_lengths(parts: PathParts) -> range:
    return range(1 if parts[0] == ABSOLUTE_ANCHOR else 0, len(parts))


def _is_foreign(parts: PathParts) -> bool:
    """Return whether the path `parts` starts outside the image directory, which may have been moved or renamed."""
    return parts[0] in (ABSOLUTE_ANCHOR, os.pardir) or (len(parts) == 2 and parts[0].lower() in IMAGE_DIRECTORY_NAMES)


def _prefer_conventional_images(index: FileIndex, images: list[Path], split: Split | None) -> list[Path]:
    """Narrow `images` to those of `split`, and then to those in an image directory, since masks share their names."""
    names = {image: index.get_directory_names(image) for image in images}
    images = [image for image in images if find_split_in_names(names[image]) == split] or images
    return [image for image in images if IMAGE_DIRECTORY_NAMES.intersection(map(str.lower, names[image]))] or images


def _discard_inexact_duplicates(images: dict[PathParts, Path]) -> dict[PathParts, Path]:
    """Remove the match of a deleted `a.png` to `a.jpg`, if `a.jpg` has its own entry."""
    exact_images = {image for parts, image in images.items() if image.name == parts[-1]}
    return {parts: image for parts, image in images.items() if image.name == parts[-1] or image not in exact_images}
