"""Matches predictions with the ground truth, so that the outcomes at any threshold can be derived."""

import math
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from tclds_rt.images.annotations.records import LabelledBox
from tclds_rt.images.boxes import Box
from tclds_rt.quality.labelled import LabelledPhoto
from tclds_rt.quality.rates import compute_average_precision
from tclds_rt.tasks.classification.result import Result
from tclds_rt.tasks.detection.geometry import compute_iou
from tclds_rt.tasks.detection.result import Detection

_MIN_IOU = 0.5
_MIN_CROWD_CONTAINMENT = 0.5
_MIN_LOCALIZATION_CONTAINMENT = 0.2  # The intersection over the smaller box, so that a part of an object qualifies.


class Outcome(NamedTuple):
    """The prediction for one image, or one detection or missed object in a scene."""

    source: Path
    truth: str | None
    """The true class, or None for an unknown image or a detection that matches no object."""
    label: str | None
    """The predicted class, or None for a rejected image or a missed object."""
    confidence: float
    box: Box | None = None
    """The box of the detection, or of the missed object."""
    truth_box: Box | None = None
    """The ground-truth box, if a detection has the true label but too little overlap with it."""

    @property
    def is_correct(self) -> bool:
        """Whether the label is the true one, and a box is not a localization error."""
        return self.label == self.truth and self.truth_box is None

    def format_captions(self) -> tuple[str, str]:
        """Return two phrases that describe a mistake: the expected result and the prediction, or the overlap."""
        prediction = f"{self.label} ({self.confidence:.0%})" if self.label else "no label"
        if self.truth_box is None:
            return f"expected {self.truth or 'no label'}", f"got {prediction}"
        iou, _ = compute_iou(np.array(self.box), np.array(self.truth_box))
        return f"got {prediction}", f"localization error: IoU {math.floor(100 * iou) / 100:.2f}"


class ClassificationPredictions:
    """The results of `classify`. A false accept is a label on an unknown image."""

    def __init__(self) -> None:
        self._reported_outcomes: list[Outcome] = []
        self._top1_outcomes: list[Outcome] = []

    def add_result(self, sample: LabelledPhoto, result: Result) -> None:
        """Record `result` as the prediction for `sample`."""
        outcome = Outcome(sample.path, sample.label, result.label, result.confidence)
        self._reported_outcomes.append(outcome)
        self._top1_outcomes.append(outcome._replace(label=None if result.empty else result.candidates[0].label))

    def get_outcomes(self, threshold: float | None) -> list[Outcome]:
        """Return the outcomes at `threshold`, or as the classifier reported them if `threshold` is None."""
        if threshold is None:
            return self._reported_outcomes
        return [
            outcome if outcome.confidence >= threshold else outcome._replace(label=None)
            for outcome in self._top1_outcomes
        ]

    def get_correct_confidences(self) -> np.ndarray:
        """Return the confidence of each correct top-1 prediction."""
        outcomes = self._top1_outcomes
        return np.array(
            [outcome.confidence for outcome in outcomes if outcome.label and outcome.label == outcome.truth]
        )

    def get_false_confidences(self) -> np.ndarray:
        """Return the top-1 confidence of each unknown image, or 0 for one that was classified as empty."""
        outcomes = self._top1_outcomes
        return np.array([outcome.confidence if outcome.label else 0 for outcome in outcomes if outcome.truth is None])


class _Match(NamedTuple):
    detection: Detection
    box_index: int | None
    """The index of the matched ground-truth box, or None for a false positive."""


class _MatchedScene(NamedTuple):
    sample: LabelledPhoto
    matches: list[_Match]
    """In order of descending confidence."""


class DetectionPredictions:
    """The results of `find`. A false accept is a scene with any detection that matches no ground-truth box."""

    def __init__(self) -> None:
        self._scenes: list[_MatchedScene] = []
        self._matches_by_class: dict[str, list[_Match]] = {}

    def add_detections(self, sample: LabelledPhoto, detections: Sequence[Detection]) -> None:
        """Match `detections`, most confident first, to the unmatched box of their class in `sample` with the best IoU.

        An unmatched detection inside a crowd of its class is ignored.
        """
        matches = []
        unmatched_boxes = dict(enumerate(sample.boxes))
        for detection in sorted(detections, key=lambda detection: -detection.confidence):
            candidates = {index: box for index, box in unmatched_boxes.items() if box.label == detection.label}
            match = _Match(detection, _find_best_match(detection.box, candidates))
            if match.box_index is not None:
                del unmatched_boxes[match.box_index]
            elif any(_is_in_crowd(detection, crowd) for crowd in sample.crowds):
                continue
            matches.append(match)
            self._matches_by_class.setdefault(detection.label, []).append(match)
        self._scenes.append(_MatchedScene(sample, matches))

    def get_outcomes(self, threshold: float) -> list[Outcome]:
        """Return an outcome for each detection and each missed object at `threshold`."""
        return [outcome for scene in self._scenes for outcome in _iterate_outcomes(scene, threshold)]

    def get_correct_confidences(self) -> np.ndarray:
        """Return the confidence of each true positive."""
        matches = (match for class_matches in self._matches_by_class.values() for match in class_matches)
        return np.array([detection.confidence for detection, box_index in matches if box_index is not None])

    def get_false_confidences(self) -> np.ndarray:
        """Return the highest confidence of a false positive in each scene, or 0 for a scene without one."""
        return np.array(
            [
                next((detection.confidence for detection, box_index in scene.matches if box_index is None), 0)
                for scene in self._scenes
            ]
        )

    def compute_average_precision(self, label: str, object_count: int) -> float:
        """Return the average precision, 0 to 1, of the class `label`, which has `object_count` ground-truth boxes."""
        matches = sorted(self._matches_by_class.get(label, []), key=lambda match: -match.detection.confidence)
        is_correct = np.array([match.box_index is not None for match in matches], bool)
        return compute_average_precision(is_correct, object_count)


def _iterate_outcomes(scene: _MatchedScene, threshold: float) -> Iterator[Outcome]:
    """Yield the outcomes of `scene` at `threshold`.

    A false positive on a missed object is one outcome: a confusion, or a localization error if it has the true label.
    """
    sample = scene.sample
    accepted_matches = [match for match in scene.matches if match.detection.confidence >= threshold]
    matched_indices = {match.box_index for match in accepted_matches}
    missed_boxes = {index: box for index, box in enumerate(sample.boxes) if index not in matched_indices}
    unmatched_detections = []
    for detection, box_index in accepted_matches:
        if box_index is None and (box_index := _find_best_match(detection.box, missed_boxes)) is not None:
            del missed_boxes[box_index]
        if box_index is None:
            unmatched_detections.append(detection)
        else:
            truth = sample.boxes[box_index].label
            yield Outcome(sample.path, truth, detection.label, detection.confidence, detection.box)
    for detection in unmatched_detections:
        outcome = Outcome(sample.path, None, detection.label, detection.confidence, detection.box)
        if (box_index := _find_mislocalized_box(detection, missed_boxes)) is not None:
            outcome = outcome._replace(truth=detection.label, truth_box=missed_boxes.pop(box_index).box)
        yield outcome
    confidences = {match.box_index: match.detection.confidence for match in scene.matches}
    for index, missed in missed_boxes.items():
        yield Outcome(sample.path, missed.label, None, confidences.get(index, 0.0), missed.box)


def _find_best_match(box: Box, candidates: dict[int, LabelledBox]) -> int | None:
    """Return the key in `candidates` with the highest IoU with `box`, or None if that IoU is below `_MIN_IOU`."""
    if not candidates:
        return None
    ious, _ = compute_iou(np.array(box), np.array([candidate.box for candidate in candidates.values()]))
    return list(candidates)[ious.argmax()] if ious.max() >= _MIN_IOU else None


def _find_mislocalized_box(detection: Detection, missed_boxes: dict[int, LabelledBox]) -> int | None:
    """Return the key in `missed_boxes` of the box of the same class that `detection` overlaps best, or None."""
    ious = {}
    for index, candidate in missed_boxes.items():
        iou, containment = compute_iou(np.array(detection.box), np.array(candidate.box))
        if candidate.label == detection.label and containment >= _MIN_LOCALIZATION_CONTAINMENT:
            ious[index] = float(iou)
    return max(ious, key=ious.__getitem__, default=None)


def _is_in_crowd(detection: Detection, crowd: LabelledBox) -> bool:
    _, containment = compute_iou(np.array(detection.box), np.array(crowd.box))
    return crowd.label == detection.label and bool(containment >= _MIN_CROWD_CONTAINMENT)
