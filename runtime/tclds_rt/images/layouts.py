"""Infers the classes and splits of a data set from its directory layout, for enrollment and training."""

import csv
import logging
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Literal, NamedTuple, TypeAlias

from tclds_rt.errors import TcldsError
from tclds_rt.images.directories import list_files, reject_archive

Split: TypeAlias = Literal["train", "val", "test"]
PathsByClass: TypeAlias = dict[str, list[Path]]

SPLITS: tuple[Split, ...] = ("train", "val", "test")
IMAGE_DIRECTORY_NAMES = frozenset(["images", "jpegimages", "img", "imgs"])
UNKNOWN_DIRECTORY = "unknown"  # Holds the open-set images, which must get no label.
_SPLIT_NAME_PATTERN = re.compile(  # One capture group for each of SPLITS, in that order.
    r"(?:obj_|seg_)?(?:(train)(?:ing)?|(val)(?:id(?:ation)?)?|(test)(?:ing|-dev)?)(?:[-_ ]?(?:\d{4}|set|data|images))?"
)

log = logging.getLogger(__name__)


class ClassLayout(NamedTuple):
    """The images of a classification data set."""

    splits: dict[Split | None, PathsByClass]
    """The only key is None if the data set has no splits."""
    unlabeled_paths: list[Path]
    """Images that are in the root directory and not in a class directory."""


def parse_split_name(name: str) -> Split | None:
    """Return the split that a directory or list file `name` denotes, such as `valid` or `train2017`, or None."""
    match = _SPLIT_NAME_PATTERN.fullmatch(name.lower())
    return SPLITS[match.lastindex - 1] if match and match.lastindex else None


def find_split_in_names(names: Iterable[str]) -> Split | None:
    """Return the first split that one of `names` denotes, or None."""
    return next(filter(None, map(parse_split_name, names)), None)


def require_directory(directory: Path) -> None:
    """Raise `TcldsError` unless `directory` is an existing directory."""
    if not directory.is_dir():
        reject_archive(directory)
        raise TcldsError(f"{directory}: no such directory")


def list_class_images(directory: Path) -> PathsByClass:
    """Return the images under each subdirectory of `directory` that has any, keyed by the subdirectory's name."""
    require_directory(directory)
    return _group_by_subdirectory(directory, list_files(directory))[0]


def read_class_layout(root: Path, shared_class: str | None = None) -> ClassLayout:
    """Return the splits and classes of the data set at `root`.

    The layout is one directory for each class, split directories that contain those, or one CSV file for each split
    next to `images/`. It may be nested in wrapper directories. The directory of `shared_class` may also be a sibling
    of the split directories, and is then added to every split.
    """
    require_directory(root)
    if _has_csv_splits(root):
        return ClassLayout({split: _read_csv_split(root, split) for split in SPLITS}, [])
    groups, unlabeled_paths = _group_by_subdirectory(root, list_files(root))
    if splits := _find_splits(root, {name: paths for name, paths in groups.items() if name != shared_class}):
        if shared_class in groups:
            for classes in splits.values():
                classes.setdefault(shared_class, []).extend(groups[shared_class])
        return ClassLayout(splits, [])
    if len(groups) == 1 and shared_class not in groups:
        ((name, paths),) = groups.items()
        subgroups, direct_paths = _group_by_subdirectory(root / name, paths)
        # A directory that directly contains images is a class and not a wrapper, unless its subdirectories are splits.
        if subgroups and not unlabeled_paths and (not direct_paths or all(map(parse_split_name, subgroups))):
            return read_class_layout(root / name, shared_class)
        if name.lower() in IMAGE_DIRECTORY_NAMES:
            raise _create_unlabeled_error(root / name)
    return ClassLayout({None: groups}, unlabeled_paths)


def _find_splits(root: Path, groups: PathsByClass) -> dict[Split | None, PathsByClass]:
    """Return the splits among `groups`, the subdirectories of `root`. There are none if `train` is a class name."""
    candidates = {
        name: _find_split_classes(root / name, paths) for name, paths in groups.items() if parse_split_name(name)
    }
    labeled_names = [name for name, classes in candidates.items() if classes]
    other_names = [name for name in groups if name not in candidates]
    if other_names and not labeled_names:
        return {}
    if other_names and len(candidates) == 1:
        raise TcldsError(
            f"{root / labeled_names[0]} may be a split or, like {other_names[0]!r}, a class: if it is a split, pass "
            "that directory; if it is a class, rename it or move its images out of their subdirectories"
        )
    splits: dict[Split | None, PathsByClass] = {}
    for name, classes in candidates.items():
        split = parse_split_name(name)
        if not classes and not (labeled_names and split == "test"):  # A competition's test images have no labels.
            raise _create_unlabeled_error(root / name)
        for label, paths in classes.items():
            splits.setdefault(split, {}).setdefault(label, []).extend(paths)
    if other_names:
        log.warning("%s: skipping %s, outside its splits", root, ", ".join(other_names))
    return splits


def _find_split_classes(directory: Path, paths: list[Path]) -> PathsByClass:
    """Return `paths` by class, or no classes if at least half of them are directly in `directory`."""
    classes, direct_paths = _group_by_subdirectory(directory, paths)
    if len(direct_paths) >= len(paths) / 2:
        return {}
    if len(classes) == 1 and (name := next(iter(classes))).lower() in {*IMAGE_DIRECTORY_NAMES, directory.name.lower()}:
        return _find_split_classes(directory / name, classes[name])
    return classes


def _group_by_subdirectory(directory: Path, paths: list[Path]) -> tuple[PathsByClass, list[Path]]:
    """Return `paths` grouped by subdirectory of `directory`, and those that are directly in `directory`."""
    groups: PathsByClass = {}
    depth = len(directory.parts)
    for path in paths:
        groups.setdefault(path.parts[depth] if len(path.parts) > depth + 1 else "", []).append(path)
    direct_paths = groups.pop("", [])
    return groups, direct_paths


def _create_unlabeled_error(directory: Path) -> TcldsError:
    return TcldsError(
        f"{directory}: contains no class directories with images, and no YOLO, VOC, COCO or LabelMe annotations"
    )


def _has_csv_splits(root: Path) -> bool:
    return any((root / f"{split}.csv").is_file() for split in SPLITS) and (root / "images").is_dir()


def _read_csv_split(root: Path, split: Split) -> PathsByClass:
    csv_path = root / f"{split}.csv"
    classes: PathsByClass = {}
    if csv_path.is_file():
        with csv_path.open(newline="", encoding="utf-8-sig", errors="replace") as file:
            rows = csv.DictReader(file)
            for row in rows:
                if not (row.get("filename") and row.get("label")):
                    raise TcldsError(f"{csv_path}, line {rows.line_num}: expected the columns 'filename' and 'label'")
                classes.setdefault(row["label"], []).append(root / "images" / row["filename"])
    return dict(sorted(classes.items()))
