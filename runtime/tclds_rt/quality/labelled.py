"""Reads the labeled data set that a gallery is evaluated on."""

import os
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from tclds_rt.errors import TcldsError
from tclds_rt.files import expand_user_path
from tclds_rt.images.annotations.reading import read_dataset
from tclds_rt.images.annotations.records import LabelledBox, LabelledImage
from tclds_rt.images.directories import list_files
from tclds_rt.images.layouts import SPLITS, Split, parse_split_name, read_class_layout
from tclds_rt.recognition.task import Task

UNKNOWN_DIRECTORY = "unknown"  # Holds the open-set images, which must get no label.


class LabelledPhoto(NamedTuple):
    """An image file and its ground truth."""

    path: Path
    label: str | None = None
    """The class, or None for an unknown (open-set) image. A detection sample has `boxes` instead."""
    boxes: Sequence[LabelledBox] = ()
    """The objects in the image, in normalized coordinates."""
    crowds: Sequence[LabelledBox] = ()
    """COCO crowd regions. An unmatched detection inside a crowd of its class is ignored."""


@dataclass(frozen=True)
class LabelledSet:
    """The samples of an evaluation."""

    job: Task | str
    """The task to evaluate: "classify" or "find"."""
    photos: Sequence[LabelledPhoto]
    split: Split | None = None
    """The split that `photos` were taken from, or None for the whole data set."""
    unreadable: Mapping[Path, str] = field(default_factory=dict)
    """The error message for each file that is already known to be unreadable."""
    unlabelled: Sequence[Path] = ()
    """The images that are outside the class directories."""


def read_labelled_set(directory: str | os.PathLike[str]) -> LabelledSet:
    """Return the data set in `directory`: its test split, or else its validation split, or else every sample."""
    root = Path(directory) if Path(directory).exists() else expand_user_path(directory)
    failures: list[tuple[LabelledImage, TcldsError]] = []
    scenes = read_dataset(root, with_empty=True, on_unreadable=lambda scene, error: failures.append((scene, error)))
    if not scenes and not failures:
        return _read_class_directories(root)
    split = _choose_split({scene.split for scene in scenes if scene.boxes})
    samples = [
        LabelledPhoto(scene.path, None, scene.boxes, scene.crowds) for scene in scenes if split in (None, scene.split)
    ]
    excluded_paths = {sample.path for sample in samples} | {scene.path for scene, _ in failures}
    excluded_paths |= {scene.path for scene in scenes if scene.boxes}
    samples += [LabelledPhoto(path) for path in _list_unknown_images(root, split) if path not in excluded_paths]
    unreadable = {scene.path: str(error) for scene, error in failures if split in (None, scene.split)}
    return LabelledSet(Task.FIND, samples, split, unreadable)


def _list_unknown_images(root: Path, split: Split | None) -> Iterator[Path]:
    """Yield the images in each `UNKNOWN_DIRECTORY` under `root`, except those of the splits that precede `split`."""
    skipped_splits = SPLITS[: SPLITS.index(split)] if split else ()
    for path in list_files(root):
        names = [name.lower() for name in path.relative_to(root).parent.parts]
        if UNKNOWN_DIRECTORY in names:
            parent_splits = map(parse_split_name, names[: names.index(UNKNOWN_DIRECTORY)])
            if not any(parent_split in skipped_splits for parent_split in parent_splits):
                yield path


def _read_class_directories(root: Path) -> LabelledSet:
    splits, unlabeled_paths = read_class_layout(root, shared_class=UNKNOWN_DIRECTORY)
    chosen_split = _choose_split([split for split, paths_by_class in splits.items() if paths_by_class])
    samples = [
        LabelledPhoto(path, None if class_name == UNKNOWN_DIRECTORY else class_name)
        for split, paths_by_class in splits.items()
        if chosen_split in (None, split)
        for class_name, paths in paths_by_class.items()
        for path in paths
    ]
    if not samples:
        raise TcldsError(
            f"no labeled images found in {root}: expected a subdirectory for each class, or YOLO, VOC, COCO or "
            "LabelMe annotations"
        )
    return LabelledSet(Task.CLASSIFY, samples, chosen_split, unlabelled=unlabeled_paths)


def _choose_split(splits: Collection[Split | None]) -> Split | None:
    return "test" if "test" in splits else "val" if "val" in splits else None
