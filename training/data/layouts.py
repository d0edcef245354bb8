"""Splits a data set's classes into train, val and test."""

import hashlib
from pathlib import Path
from typing import NamedTuple

from tclds_rt.errors import TcldsError
from tclds_rt.images.annotations.reading import read_dataset
from tclds_rt.images.layouts import (
    IMAGE_DIRECTORY_NAMES,
    SPLITS,
    PathsByClass,
    Split,
    list_class_images,
    read_class_layout,
)
from training.data.episodes import DEFAULT_WAY

MIN_SPLIT_CLASS_COUNT = 2

_CUB_SPLIT_CYCLE: tuple[Split, ...] = ("train", "val", "train", "test")


class Layout(NamedTuple):
    """A data set's image paths, by split and class. No class is in two splits, and a split may be empty."""

    splits: dict[Split, PathsByClass]
    is_auto_split: bool = False
    """True if `split_by_class` made the split, and False if the data set defines it."""

    @property
    def classes(self) -> PathsByClass:
        """The classes of all splits."""
        return {name: paths for split in self.splits.values() for name, paths in split.items()}


def find_layout(root: Path) -> Layout:
    """Detect the directory structure of the data set in `root`, and return its layout."""
    for directory in (root, root / "CUB_200_2011"):
        if (directory / "classes.txt").is_file() and (directory / "image_class_labels.txt").is_file():
            return Layout(_read_cub_splits(directory))
    try:
        splits = read_class_layout(root).splits
    except TcldsError:
        _reject_detection_dataset(root)
        raise
    if None not in splits:
        return _resplit_if_classes_overlap({split: splits.get(split, {}) for split in SPLITS})
    classes = splits[None]
    if len(classes) < MIN_SPLIT_CLASS_COUNT or not IMAGE_DIRECTORY_NAMES.isdisjoint(map(str.lower, classes)):
        _reject_detection_dataset(root)
    if len(classes) < MIN_SPLIT_CLASS_COUNT:
        reason = f"only {next(iter(classes))!r} contains images" if classes else "no subdirectory contains images"
        raise TcldsError(
            f"{root}: {reason}. Expected one directory per class; or train/, val/ and test/ with such directories; "
            "or train.csv, val.csv and test.csv next to images/; or CUB-200-2011"
        )
    return Layout(split_by_class(classes), is_auto_split=True)


def split_by_class(classes: PathsByClass) -> dict[Split, PathsByClass]:
    """Assign a fifth of `classes` each to val and test, or up to a third if 5-way episodes require it.

    Classes are ordered by the hash of their name, so similar names are spread out and all machines agree.
    """
    names = sorted(classes, key=lambda name: hashlib.sha256(name.encode(errors="surrogateescape")).digest())
    val_count = max(MIN_SPLIT_CLASS_COUNT, len(names) // 5, min(DEFAULT_WAY, len(names) // 3))
    test_count = val_count if len(names) >= 3 * val_count else 0
    names_by_split = {
        "train": names[val_count + test_count :],
        "val": names[:val_count],
        "test": names[val_count : val_count + test_count],
    }
    return {split: {name: classes[name] for name in sorted(names_by_split[split])} for split in SPLITS}


def _resplit_if_classes_overlap(splits: dict[Split, PathsByClass]) -> Layout:
    """Return the layout of `splits`, merged and split by class if a class is in more than one.

    A standard classification data set is split by image, so it has no unseen classes until it is split again.
    """
    merged: PathsByClass = {}
    for classes in splits.values():
        for name, paths in classes.items():
            merged.setdefault(name, []).extend(paths)
    if len(merged) < sum(map(len, splits.values())):
        return Layout(split_by_class(merged), is_auto_split=True)
    return Layout(splits)


def _reject_detection_dataset(root: Path) -> None:
    if read_dataset(root):
        raise TcldsError(f"{root} is a detection data set: training requires one directory of images per class")


def _read_cub_splits(root: Path) -> dict[Split, PathsByClass]:
    """Return the standard few-shot split of CUB-200-2011 in `root`, which is by class number modulo 4."""
    splits: dict[Split, PathsByClass] = {split: {} for split in SPLITS}
    for name, paths in list_class_images(root / "images").items():
        class_number = name.partition(".")[0]
        if not class_number.isdecimal():
            raise TcldsError(f"{root / 'images' / name}: expected a CUB-200-2011 class directory named like 001.Name")
        splits[_CUB_SPLIT_CYCLE[int(class_number) % len(_CUB_SPLIT_CYCLE)]][name] = paths
    return splits
