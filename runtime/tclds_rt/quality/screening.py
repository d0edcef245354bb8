"""Excludes the samples that would bias an evaluation, or that cannot be scored."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from tclds_rt.errors import TcldsError
from tclds_rt.gallery.names import BACKGROUND, normalize_class_name
from tclds_rt.gallery.store import Gallery
from tclds_rt.images.annotations.records import LabelledBox
from tclds_rt.images.boxes import Corners, crop_to_box
from tclds_rt.images.jpeg import decode_jpeg
from tclds_rt.images.reading import load_full_frame
from tclds_rt.iterators import Progress, map_with_prefetch
from tclds_rt.quality.duplicates import EnrolledImageIndex
from tclds_rt.quality.labelled import LabelledPhoto, LabelledSet
from tclds_rt.recognition.enrollment import reduce_image
from tclds_rt.recognition.task import Task


@dataclass
class Exclusions:
    """The samples that were not scored, by reason. The field names are JSON keys."""

    enrolled: list[Path] = field(default_factory=list)
    """Images that are in the gallery, and their near-duplicates."""
    repeated: list[Path] = field(default_factory=list)
    """Images with the same pixels and labels as an earlier one."""
    unlabelled: list[Path] = field(default_factory=list)
    """Images outside the class directories."""
    unreadable: dict[Path, str] = field(default_factory=dict)
    """The error message for each unreadable file."""
    untaught: dict[str, int] = field(default_factory=dict)
    """The number of images or boxes of each class that is not enrolled."""


class _SampleStatus(NamedTuple):
    digest: str
    is_enrolled: bool


def screen_samples(
    dataset: LabelledSet, gallery: Gallery, roi: Corners | None, threads: int, progress: Progress
) -> tuple[list[LabelledPhoto], Exclusions]:
    """Return the samples of `dataset` to score, with class names as stored in `gallery`, and the exclusions.

    Each image is compared with the gallery both in full and cropped to `roi`, on `threads` threads.
    """
    exclusions = Exclusions(unlabelled=list(dataset.unlabelled), unreadable=dict(dataset.unreadable))
    enrolled_classes = gallery.count_images().keys() - {BACKGROUND}
    samples = _resolve_class_names(dataset.photos, enrolled_classes, exclusions.untaught)
    indexed_classes = enrolled_classes
    if dataset.job != Task.FIND:
        indexed_classes = enrolled_classes & {sample.label for sample in samples}
    index = EnrolledImageIndex(gallery, indexed_classes)
    crop_boxes = [None] if roi is None else [None, roi]

    def inspect_sample(sample: LabelledPhoto) -> _SampleStatus | TcldsError:
        try:
            images = [reduce_image(sample.path, "rgb", box) for box in crop_boxes]
            class_names = indexed_classes if sample.boxes else [sample.label] if sample.label else []
            is_duplicate = any(
                image.digest in index.digests or index.has_duplicate(decode_jpeg(image.jpeg), class_names)
                for image in images
            )
            is_duplicate = is_duplicate or index.has_box_from(sample.path, class_names)
            return _SampleStatus(images[0].digest, is_duplicate or _has_enrolled_crop(sample, index))
        except TcldsError as error:
            return error

    retained_samples = []
    sample_keys = set()
    statuses = progress(map_with_prefetch(inspect_sample, samples, threads, threads), "Reading", len(samples))
    for status, sample in zip(statuses, samples, strict=True):
        if isinstance(status, TcldsError):
            message = str(status)
            exclusions.unreadable[sample.path] = message if str(sample.path) in message else f"{sample.path}: {message}"
        elif status.is_enrolled:
            exclusions.enrolled.append(sample.path)
        elif (key := (status.digest, sample.label, *sample.boxes)) in sample_keys:
            exclusions.repeated.append(sample.path)
        else:
            sample_keys.add(key)
            retained_samples.append(sample)
    return retained_samples, exclusions


def _has_enrolled_crop(sample: LabelledPhoto, index: EnrolledImageIndex) -> bool:
    """Return whether a box of `sample` was cropped and enrolled in `index` as a close-up."""
    if not (sample.boxes and index.close_up_digests):
        return False
    full_frame = load_full_frame(sample.path)
    crops = (crop_to_box(full_frame, labeled.box)[0] for labeled in sample.boxes)
    return any(reduce_image(crop, "rgb").digest in index.close_up_digests for crop in crops)


def _resolve_class_names(
    samples: Sequence[LabelledPhoto], enrolled_classes: set[str], unenrolled_counts: dict[str, int]
) -> list[LabelledPhoto]:
    """Return `samples` with the spelling of `enrolled_classes`, and count other classes in `unenrolled_counts`.

    Images and boxes of other classes are dropped, so that a misspelled directory does not count as unknown images.
    """
    names_by_normal_form = {normalize_class_name(name): name for name in sorted(enrolled_classes, reverse=True)}

    def resolve_name(name: str) -> str | None:
        stored_name = name if name in enrolled_classes else names_by_normal_form.get(normalize_class_name(name))
        if stored_name is None:
            unenrolled_counts[name] = unenrolled_counts.get(name, 0) + 1
        return stored_name

    def resolve_boxes(boxes: Sequence[LabelledBox]) -> list[LabelledBox]:
        return [LabelledBox(name, labeled.box) for labeled in boxes if (name := resolve_name(labeled.label))]

    return [
        LabelledPhoto(path, name, resolve_boxes(boxes), resolve_boxes(crowds))
        for path, label, boxes, crowds in samples
        if (name := None if label is None else resolve_name(label)) or label is None
    ]
