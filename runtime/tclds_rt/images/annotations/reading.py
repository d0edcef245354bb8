"""Reads a detection data set in any supported format."""

import logging
from collections.abc import Callable
from pathlib import Path

from tclds_rt.errors import TcldsError
from tclds_rt.images.annotations import coco, labelme, voc, yolo
from tclds_rt.images.annotations.ambiguity import reject_conflicts, reject_stray_annotations
from tclds_rt.images.annotations.geometry import normalize_objects
from tclds_rt.images.annotations.index import FileIndex
from tclds_rt.images.annotations.masks import Size
from tclds_rt.images.annotations.records import (
    MISPLACED_REASON,
    UNKNOWN_SIZE,
    Annotation,
    LabelledImage,
    ReadResult,
    format_names,
)
from tclds_rt.images.annotations.splits import infer_directory_splits, merge_splits, read_named_lists
from tclds_rt.images.layouts import Split, parse_split_name, require_directory
from tclds_rt.images.reading import read_header

_READERS = (coco, labelme, voc, yolo)  # If several formats agree about an image, the first one's masks are kept.

log = logging.getLogger(__name__)


def read_dataset(
    root: Path, with_empty: bool = False, on_unreadable: Callable[[LabelledImage, TcldsError], None] | None = None
) -> list[LabelledImage]:
    """Return the images under `root` that have boxes, from every split. There are none if it has no annotations.

    `with_empty` adds the images whose annotations have no object. If an image's header cannot be read, the image and
    the error are passed to `on_unreadable`, or the error is raised. An ambiguous data set raises `TcldsError`.
    """
    require_directory(root)
    index = FileIndex(root.resolve())
    result = ReadResult()
    for reader in _READERS:
        reader.read_annotations(index, result)
    annotations_by_image = _select_annotations(index, result)
    splits = _assign_splits(index, annotations_by_image)
    if set(splits.values()) == {"test"} and parse_split_name(index.root.name) == "test":
        splits = dict.fromkeys(splits)  # The caller selected the test split by passing its directory.
    images = []
    has_unreadable_images = False
    for image, annotations in sorted(annotations_by_image.items()):
        if not with_empty and not any(annotation.boxes for annotation in annotations):
            continue
        path = root / image.relative_to(index.root)
        try:
            size, orientation = read_header(path)
        except TcldsError as error:
            if on_unreadable is None:
                raise
            on_unreadable(LabelledImage(path, UNKNOWN_SIZE, [], splits[image]), error)
            has_unreadable_images = True
            continue
        readings = [_normalize_annotation(annotation, size, orientation) for annotation in annotations]
        reject_conflicts(annotations, readings)
        if len(readings[0].boxes) < len(annotations[0].boxes):
            result.record_skipped("boxes less than two pixels wide or high", f"{path} in {annotations[0].source}")
        if readings[0].boxes or not annotations[0].boxes:
            images.append(readings[0]._replace(path=path, split=splits[image]))
    _report_skipped(root, result, is_fatal=not has_unreadable_images and not any(image.boxes for image in images))
    if images and (unannotated_count := len(index.images) - len(images)):
        log.info("%s: skipping images that have no box (%d)", root, unannotated_count)
    return images


def _select_annotations(index: FileIndex, result: ReadResult) -> dict[Path, list[Annotation]]:
    """Return the annotations in `result` that belong to the data set, by image, and record the others as skipped."""
    annotations = result.annotations
    if any(annotation.boxes and not annotation.is_image_inferred for annotation in annotations):
        conventional_images = {annotation.image for annotation in annotations if not annotation.is_image_inferred}
        # A search in one format may find the rendered predictions of a data set in another.
        for annotation in annotations:
            if annotation.is_image_inferred and annotation.image not in conventional_images:
                result.record_skipped(MISPLACED_REASON, annotation.source)
        annotations = [item for item in annotations if not item.is_image_inferred or item.image in conventional_images]
    if any(annotation.boxes for annotation in annotations):
        reject_stray_annotations(index.root, annotations)
    else:  # An empty file next to an image does not show that its directory is not a class.
        annotations = [item for item in annotations if item.is_list_entry or item.source.parent != item.image.parent]
    annotations_by_image: dict[Path, list[Annotation]] = {}
    for annotation in annotations:
        annotations_by_image.setdefault(annotation.image, []).append(annotation)
    return {
        image: [annotation for annotation in group if annotation.boxes or not annotation.is_list_entry] or group
        for image, group in annotations_by_image.items()
    }


def _assign_splits(index: FileIndex, annotations: dict[Path, list[Annotation]]) -> dict[Path, Split | None]:
    """Return each image's split: the one that its format declares, or else that of its lists and directories."""
    splits = {image: merge_splits(annotation.split for annotation in group) for image, group in annotations.items()}
    if all(splits.values()):
        return splits
    sources = {annotation.source for group in annotations.values() for annotation in group}
    listed_splits = read_named_lists(index, sources)
    image_splits = infer_directory_splits(index, annotations)
    source_splits = infer_directory_splits(index, sources)
    for image, group in annotations.items():
        candidates = [listed_splits.get(image), image_splits[image], *(source_splits[item.source] for item in group)]
        splits[image] = splits[image] or ("test" if "test" in candidates else next(filter(None, candidates), None))
    return splits


def _normalize_annotation(annotation: Annotation, size: Size, orientation: int) -> LabelledImage:
    """Return `annotation` for an image of the upright `size` and EXIF `orientation`, without its degenerate boxes."""
    width, height = size
    boxes, crowds = (
        [
            item
            for item in normalize_objects(objects, annotation, size, orientation)
            if item.box.has_min_size(height, width)
        ]
        for objects in (annotation.boxes, annotation.crowds)
    )
    return LabelledImage(annotation.image, size, boxes, crowds=crowds)


def _report_skipped(root: Path, result: ReadResult, is_fatal: bool) -> None:
    """Log what `result` has skipped, or raise `TcldsError` if `is_fatal`, so that directories do not become classes."""
    messages = [
        f"{reason} ({len(names)}): {format_names(list(dict.fromkeys(names)))}"
        for reason, names in result.skipped.items()
    ]
    if messages and is_fatal:
        raise TcldsError(f"{root} has no usable box, only {'; '.join(messages)}")
    for message in messages:
        log.warning("%s: skipping %s", root, message)
