"""Builds the detector's prototypes incrementally."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np

from tclds_rt.backends.base import ScoreInputs
from tclds_rt.errors import TcldsError
from tclds_rt.gallery.revisions import Revision
from tclds_rt.gallery.store import Gallery
from tclds_rt.images.context import render_frame
from tclds_rt.images.jpeg import decode_jpeg
from tclds_rt.iterators import Progress
from tclds_rt.limits import MAX_DETECTION_CLASSES
from tclds_rt.recognition.support import EnrolledClass, RecordReader
from tclds_rt.tasks.detection.examples import extract_example_record, get_record_dtype, sample_evenly, unpack_records
from tclds_rt.tasks.detection.head import ClassSummary, DetectorHead
from tclds_rt.tasks.detection.networks import DetectorNetworks

MAX_EXAMPLES_PER_CLASS = 32  # More barely change the means, and each costs the time of a frame.
_WHITENING_CLASS_COUNT = 48
_WHITENING_ROW_COUNT = 2048
_RECORDS_PER_TRANSACTION = 64  # So that an interrupted run keeps most of its work.

_SummaryKey = tuple[str, tuple[int | None, ...]]


class DetectorPrototypes(NamedTuple):
    names: list[str]
    example_counts: np.ndarray
    scene: ScoreInputs
    crops: ScoreInputs


class DetectorPrototypeBuilder:
    """Extracts each image's detection record on first use, and stores it in `gallery`."""

    def __init__(self, gallery: Gallery, get_networks: Callable[[], DetectorNetworks], progress: Progress) -> None:
        self._gallery = gallery
        self._get_networks = get_networks
        self._progress = progress
        self._summaries: dict[_SummaryKey, ClassSummary] = {}

    def build_prototypes(self, classes: list[EnrolledClass], revision: Revision) -> DetectorPrototypes:
        """Return the prototypes of `classes`. Samples are chosen by hash, so the order of enrollment has no effect."""
        classes = [enrolled.take_first(MAX_EXAMPLES_PER_CLASS) for enrolled in classes]
        named = [enrolled for enrolled in classes if not enrolled.is_background]
        if len(named) > MAX_DETECTION_CLASSES:
            raise TcldsError(f"the gallery has {len(named):,} classes, above find's limit of {MAX_DETECTION_CLASSES:,}")
        sampled = sorted(named, key=lambda enrolled: enrolled.key)[:_WHITENING_CLASS_COUNT]
        backgrounds = classes[len(named) :][:_WHITENING_CLASS_COUNT]
        unsummarized = [enrolled for enrolled in named if _get_summary_key(enrolled) not in self._summaries]
        networks = self._get_networks()
        read = RecordReader(
            self._gallery,
            [*unsummarized, *sampled, *backgrounds],
            networks.manifest.fingerprint,
            get_record_dtype(networks.manifest.descriptor_width),
            partial(self._extract_records, networks),
        )
        samples = WhiteningSamples(len(sampled) + len(backgrounds))
        for enrolled in sampled:
            self._summaries[_get_summary_key(enrolled)] = summarize_class(networks.head, read(enrolled), samples)
        for enrolled in backgrounds:
            samples.add_context(unpack_records(read(enrolled)))
        self._summaries = {
            key: self._summaries.get(key) or summarize_class(networks.head, read(enrolled))
            for key, enrolled in zip(map(_get_summary_key, named), named, strict=True)
        }
        summaries = [self._summaries[_get_summary_key(enrolled)] for enrolled in named]
        return DetectorPrototypes(
            [enrolled.name for enrolled in named],
            np.array([len(enrolled.digests) for enrolled in named]),
            *networks.head.build_score_inputs(summaries, samples.concatenate()),
        )

    def _extract_records(self, networks: DetectorNetworks, image_ids: Sequence[int]) -> Iterator[dict[str, bytes]]:
        records: dict[str, bytes] = {}
        for image_id in self._progress(image_ids, "Preparing the detector", len(image_ids)):
            for digest, jpeg in self._gallery.get_jpegs([image_id]).items():  # Empty if it was removed since.
                if context := self._gallery.get_context(image_id):
                    records[digest] = extract_example_record(
                        networks, render_frame(context), context.box, context.region
                    )
                else:
                    records[digest] = extract_example_record(networks, decode_jpeg(jpeg), None)
            if len(records) == _RECORDS_PER_TRANSACTION or image_id == image_ids[-1]:
                yield records
                records = {}


class WhiteningSamples:
    """The patch descriptors that whitening is estimated from. Each of `class_count` classes has an equal quota."""

    def __init__(self, class_count: int) -> None:
        self._max_rows_per_class = math.ceil(_WHITENING_ROW_COUNT / class_count)
        self._rows = defaultdict[str, list[np.ndarray]](list)

    def add_rows(self, input_name: str, rows: np.ndarray) -> None:
        """Add a sample of one class's `rows` to the `scatter` graph's input `input_name`."""
        rows = rows.reshape(-1, rows.shape[-1])
        self._rows[input_name].append(sample_evenly(rows, min(len(rows), self._max_rows_per_class)))

    def add_context(self, rows: dict[str, np.ndarray]) -> None:
        """Add the patches outside the object from one class's unpacked records."""
        nearby = rows["around"].repeat(rows["scene"].shape[1] // rows["around"].shape[1], 1)  # For an equal weight.
        self.add_rows("scene", np.concatenate([rows["scene"], nearby], 1))
        self.add_rows("outside", rows["outside"])

    def concatenate(self) -> dict[str, np.ndarray]:
        return {input_name: np.concatenate(rows) for input_name, rows in self._rows.items()}


def summarize_class(head: DetectorHead, records: np.ndarray, samples: WhiteningSamples | None = None) -> ClassSummary:
    """Return the summary of one class's `records`, and add its patches to `samples`."""
    rows = unpack_records(records)
    outputs = head.run_graph("select", **rows)
    if samples:
        samples.add_context(rows)
        for input_name in ("spread", "part_spread"):
            samples.add_rows(input_name, outputs[input_name])
    aspect = np.array([records["log_aspect"].mean(), records["log_aspect"].var()], np.float32)
    return ClassSummary(outputs["selected"], outputs["template"], outputs["outside_mean"], aspect)


def _get_summary_key(enrolled: EnrolledClass) -> _SummaryKey:
    return enrolled.key, enrolled.context_versions
