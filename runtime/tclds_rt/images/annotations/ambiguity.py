"""Rejects a data set that can be read in more than one way."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np

from tclds_rt.errors import TcldsError
from tclds_rt.images.annotations.index import fold_name
from tclds_rt.images.annotations.masks import Size
from tclds_rt.images.annotations.records import Annotation, LabelledBox, LabelledImage, format_names
from tclds_rt.images.layouts import IMAGE_DIRECTORY_NAMES, UNKNOWN_DIRECTORY, read_class_layout

_CONVERSION_TOLERANCE_PIXELS = 2.5  # Converters round coordinates, and disagree about VOC's origin.
_CONVERSION_TOLERANCE_FRACTION = 0.002
_MIN_CLASS_COUNT = 2


def reject_conflicts(annotations: Sequence[Annotation], readings: Sequence[LabelledImage]) -> None:
    """Raise `TcldsError` unless `readings`, one for each of an image's `annotations`, have the same objects."""
    for annotation, reading in zip(annotations[1:], readings[1:], strict=True):
        if not _are_same_objects(readings[0].boxes, reading.boxes, reading.size):
            first_source = annotations[0].source
            sources = f"two entries of {first_source}"
            if annotation.source != first_source:
                sources = f"{first_source} and {annotation.source}"
            raise TcldsError(f"{annotation.image} has different annotations in {sources}: remove one of them")


def reject_stray_annotations(root: Path, annotations: Sequence[Annotation]) -> None:
    """Raise `TcldsError` if `root` may be a data set of class directories, in which `annotations` are leftovers."""
    if any(map(_is_in_detection_layout, annotations)):
        return
    annotated_images = {annotation.image for annotation in annotations}
    try:
        splits = read_class_layout(root, shared_class=UNKNOWN_DIRECTORY).splits
    except TcldsError:
        return
    images_by_class: dict[str, set[Path]] = {}
    for name, paths in (item for classes in splits.values() for item in classes.items()):
        if name.lower() in IMAGE_DIRECTORY_NAMES and not annotated_images.isdisjoint(paths):
            return
        if name != UNKNOWN_DIRECTORY:
            images_by_class.setdefault(name, set()).update(paths)
    image_count = sum(map(len, images_by_class.values()))
    if len(images_by_class) < _MIN_CLASS_COUNT or len(annotated_images) > image_count / 2:
        return
    labels = {fold_name(item.label) for annotation in annotations for item in annotation.boxes}
    annotated_groups = [images for images in images_by_class.values() if not annotated_images.isdisjoint(images)]
    # Annotating one batch directory after another leaves whole directories without annotations too.
    has_complete_batch = any(len(images) > 1 and images <= annotated_images for images in annotated_groups)
    is_sparse = len(annotated_groups) < len(images_by_class) and not has_complete_batch
    if is_sparse or not labels.isdisjoint(map(fold_name, images_by_class)):
        sources = format_names(sorted({annotation.source for annotation in annotations}))
        raise TcldsError(
            f"{root} has the class directories {format_names(list(images_by_class))}, but also annotations for "
            f"{len(annotated_images)} of its images: {sources}. To use the directories as classes, remove those "
            "files. To use the boxes, pass each annotated directory"
        )


def _is_in_detection_layout(annotation: Annotation) -> bool:
    """Return whether `annotation` is for an image in a directory such as `images`, and is outside that directory."""
    return not annotation.is_image_inferred and any(
        directory.name.lower() in IMAGE_DIRECTORY_NAMES and not annotation.source.is_relative_to(directory)
        for directory in annotation.image.parents
    )


def _are_same_objects(objects: Sequence[LabelledBox], other_objects: Sequence[LabelledBox], size: Size) -> bool:
    if sorted(item.label for item in objects) != sorted(item.label for item in other_objects):
        return False
    other_labels = np.array([item.label for item in other_objects])
    other_boxes = np.array([item.box for item in other_objects])
    tolerances = np.maximum(_CONVERSION_TOLERANCE_PIXELS / np.array(size * 2), _CONVERSION_TOLERANCE_FRACTION)
    is_matched = np.zeros(len(other_objects), bool)
    for item in objects:
        matches = (np.abs(other_boxes - item.box) <= tolerances).all(axis=1) & (other_labels == item.label)
        if not matches.any():
            return False
        is_matched |= matches
    return bool(is_matched.all())
