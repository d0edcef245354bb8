"""The result of an evaluation, and its metrics. The field names are JSON keys."""

import dataclasses
import json
import os
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from tclds_rt.images.layouts import Split
from tclds_rt.quality.predictions import DetectionPredictions, Outcome
from tclds_rt.quality.rates import compute_lower_bound
from tclds_rt.quality.screening import Exclusions
from tclds_rt.recognition.origin import Origin
from tclds_rt.recognition.task import Task

_CURVE_STEP_COUNT = 100


@dataclass(frozen=True)
class ClassScore:
    """The metrics of one class, in percent."""

    label: str | None
    """The class, or None for the unknown images."""
    count: int
    """The number of images or boxes."""
    accuracy: float
    """The percentage that was predicted correctly. For boxes, this is the recall."""
    at_least: float
    """The lower bound on `accuracy`."""
    ap50: float | None


@dataclass(frozen=True)
class CurvePoint:
    """The recall and the false-accept rate, in percent, at one threshold."""

    threshold: float
    recall: float | None
    false_accepts: float | None


@dataclass(frozen=True)
class Evaluation:
    """The result of `evaluate`. Rates are in percent, or None without samples. Bounds hold with 95% confidence."""

    job: Task
    """The evaluated task."""
    split: Split | None
    """The evaluated split, or None for the whole data set."""
    photos: int
    """The number of scored images."""
    threshold: float
    """The confidence threshold of every metric except `ap50` and `curve`."""
    threshold_rejection: str | None
    """The reason why a threshold that was chosen for a false-accept rate must not be stored, or None."""
    accuracy: float | None
    """For `classify`: the percentage of images that got their true label, or no label if they are unknown."""
    accuracy_at_least: float | None
    """The lower bound on `accuracy`."""
    ap50: float | None
    """For `find`: the mean average precision over classes, at an IoU of 0.5."""
    recall: float | None
    """The percentage of the images or boxes of enrolled classes that got their true label."""
    precision: float | None
    """The percentage of the predicted labels or detections that are correct."""
    false_accepts: float | None
    """The percentage of unknown images that got a label, or of scenes with a false positive."""
    false_accepts_at_most: float | None
    """The upper bound on `false_accepts`."""
    classes: Sequence[ClassScore]
    """The metrics of each class, sorted by name, with the unknown images last."""
    confusion: dict[tuple[str | None, str | None], int]
    """The number of outcomes for each pair of true and predicted label. Localization errors are only in `mistakes`."""
    curve: Sequence[CurvePoint]
    """The recall and the false-accept rate at ascending thresholds."""
    mistakes: Sequence[Outcome]
    """Wrong labels and boxes by descending confidence, and then misses by ascending confidence."""
    left_out: Exclusions
    """The samples that were not scored."""
    notes: Sequence[str]
    """Caveats about the validity of the metrics."""
    origin: Origin
    """The model and the gallery state that were evaluated."""

    def as_dict(self) -> dict[str, Any]:
        """Convert the evaluation to JSON types.

        Returns:
            The fields that `tclds-rt evaluate --json` prints, except `saved`.
        """
        other_task_fields = ("ap50",) if self.job == Task.CLASSIFY else ("accuracy", "accuracy_at_least")
        fields = {
            field.name: getattr(self, field.name)
            for field in dataclasses.fields(self)
            if field.name not in ("origin", *other_task_fields)
        }
        fields |= {
            "classes": list(map(vars, self.classes)),
            "confusion": [
                {"truth": truth, "label": label, "count": count} for (truth, label), count in self.confusion.items()
            ],
            "curve": list(map(vars, self.curve)),
            "mistakes": [mistake._asdict() for mistake in self.mistakes],
            "left_out": {**vars(self.left_out), "unreadable": list(self.left_out.unreadable)},
        }
        return json.loads(json.dumps(fields | self.origin.as_dict(), default=os.fspath))


def compute_percentage(count: float, total: int) -> float | None:
    """Return `count` as a percentage of `total`, or None if `total` is 0."""
    return 100 * float(count) / total if total else None


def compute_class_scores(outcomes: Sequence[Outcome], detections: DetectionPredictions | None) -> list[ClassScore]:
    """Return the metrics of each true class in `outcomes`. `detections` is None for classification."""
    totals = Counter(outcome.truth for outcome in outcomes if outcome.truth or not detections)
    correct_counts = Counter(outcome.truth for outcome in outcomes if outcome.is_correct)
    return [
        ClassScore(
            label=label,
            count=totals[label],
            accuracy=100 * correct_counts[label] / totals[label],
            at_least=100 * compute_lower_bound(correct_counts[label], totals[label]),
            ap50=100 * detections.compute_average_precision(label, totals[label]) if detections and label else None,
        )
        for label in sorted(totals, key=lambda label: (label is None, label))
    ]


def compute_curve(
    correct_confidences: np.ndarray, object_count: int, false_confidences: np.ndarray
) -> list[CurvePoint]:
    """Return the recall of `object_count` objects and the false-accept rate at ascending thresholds.

    The thresholds are uniform steps, and the percentiles of `correct_confidences` and `false_confidences`.
    """
    steps = np.arange(1, _CURVE_STEP_COUNT + 1) / _CURVE_STEP_COUNT
    confidences = np.concatenate([correct_confidences, false_confidences[false_confidences > 0]])
    percentiles = np.quantile(confidences, [0, *steps], method="nearest") if len(confidences) else np.empty(0)
    return [
        CurvePoint(
            threshold=threshold,
            recall=compute_percentage((correct_confidences >= threshold).sum(), object_count),
            false_accepts=compute_percentage((false_confidences >= threshold).sum(), len(false_confidences)),
        )
        for threshold in np.union1d(steps, percentiles).tolist()
    ]


def rank_mistakes(outcomes: Sequence[Outcome]) -> list[Outcome]:
    """Return the wrong predictions in `outcomes` by descending confidence, then the misses by ascending confidence."""
    mistakes = (outcome for outcome in outcomes if not outcome.is_correct)
    return sorted(mistakes, key=lambda mistake: (0, -mistake.confidence) if mistake.label else (1, mistake.confidence))
