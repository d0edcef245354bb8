"""Evaluates a gallery on labeled images that are not enrolled in it."""

import numbers
import os
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing
from pathlib import Path
from typing import Protocol

from tclds_rt.errors import TcldsError
from tclds_rt.gallery.names import BACKGROUND
from tclds_rt.gallery.store import Gallery
from tclds_rt.images.boxes import Box, Corners, validate_box
from tclds_rt.iterators import Progress, batched
from tclds_rt.quality.labelled import UNKNOWN_DIRECTORY, LabelledPhoto, LabelledSet, read_labelled_set
from tclds_rt.quality.notes import (
    explain_threshold_rejection,
    generate_accuracy_notes,
    generate_class_notes,
    generate_exclusion_notes,
    generate_false_accept_notes,
)
from tclds_rt.quality.predictions import ClassificationPredictions, DetectionPredictions
from tclds_rt.quality.rates import choose_threshold, compute_lower_bound, compute_min_sample_count, compute_upper_bound
from tclds_rt.quality.report import Evaluation, compute_class_scores, compute_curve, compute_percentage, rank_mistakes
from tclds_rt.quality.screening import screen_samples
from tclds_rt.recognition.origin import Origin
from tclds_rt.recognition.task import DEFAULT_THRESHOLD, Task, parse_task
from tclds_rt.tasks.classification.result import Result
from tclds_rt.tasks.detection.result import Detections

_IMAGES_PER_CALL = 32


class ClassifierLike(Protocol):
    """The members of `Classifier` that an evaluation uses."""

    threshold: float | None

    @property
    def classes(self) -> dict[str, int]: ...
    @property
    def kept_thresholds(self) -> dict[str, float]: ...
    @property
    def origin(self) -> Origin: ...
    @property
    def threads(self) -> int: ...
    def classify(self, image: Path, *, box: Box) -> Result: ...
    def classify_batch(self, images: list[Path]) -> list[Result]: ...
    def find(self, image: Path) -> Detections: ...


def evaluate(
    classifier: ClassifierLike,
    photos: str | os.PathLike[str] | LabelledSet,
    gallery: str | os.PathLike[str] | None = None,
    *,
    false_accepts: float | None = None,
    roi: Corners | None = None,
    progress: Progress = lambda items, description, total: items,
) -> Evaluation:
    """Evaluate `classifier` on the labeled images in `photos`, without modifying its gallery.

    To store a chosen threshold, call `classifier.keep_threshold(report.threshold, report.job)`, unless
    `report.threshold_rejection` gives a reason against it.

    Args:
        classifier: A `Classifier`. Its threshold is 0 while boxes are scored, so other threads should use another one.
        photos: A directory with a subdirectory for each class or with box annotations, or a `LabelledSet`.
        gallery: The classifier's gallery file, whose images are excluded. The default is that of `Classifier`.
        false_accepts: The false-accept rate, 0 to 1, to choose a threshold for. By default, the classifier's threshold
            is used.
        roi: The region of each image to classify.
        progress: The progress callback, as for `Classifier`.

    Returns:
        The metrics, the mistakes and the excluded samples.

    Raises:
        TcldsError: An argument is invalid, no sample can be scored, or the gallery changed during the evaluation.
    """
    if false_accepts is not None and not (isinstance(false_accepts, numbers.Real) and 0 < false_accepts < 1):
        raise TcldsError(f"false_accepts must be a fraction above 0 and below 1, such as 0.05, not {false_accepts!r}")
    dataset = photos if isinstance(photos, LabelledSet) else read_labelled_set(photos)
    task = parse_task(dataset.job)
    roi_box = None if roi is None else validate_box(roi)
    origin = classifier.origin
    if task == Task.FIND and roi_box:
        raise TcldsError("roi cannot be used with a data set that has boxes")
    with closing(Gallery(gallery)) as store:
        if {name: count for name, count in store.count_images().items() if name != BACKGROUND} != classifier.classes:
            raise TcldsError(f"{store.path} is not the classifier's gallery: pass the file that it was opened with")
        store.require_classes()
        samples, exclusions = screen_samples(dataset, store, roi_box, classifier.threads, progress)
    notes = list(generate_exclusion_notes(exclusions, task))
    if not any(sample.boxes or task == Task.CLASSIFY for sample in samples):
        raise TcldsError("; ".join(["no samples remain to evaluate", *notes]))
    if false_accepts and task == Task.CLASSIFY and all(sample.label for sample in samples):
        raise TcldsError(
            f"measuring false accepts requires images that must get no label, and there are none: put "
            f"{compute_min_sample_count(false_accepts):,} or more that are not enrolled in a directory named "
            f"{UNKNOWN_DIRECTORY}"
        )

    threshold = classifier.threshold
    if threshold is None:
        threshold = classifier.kept_thresholds.get(task, DEFAULT_THRESHOLD)
    predictions = (
        _detect_samples(classifier, samples, progress)
        if task == Task.FIND
        else _classify_samples(classifier, samples, roi_box, progress)
    )
    if classifier.origin != origin:
        raise TcldsError("the gallery changed during the evaluation: evaluate again, or evaluate a backup")
    correct_confidences = predictions.get_correct_confidences()
    false_confidences = predictions.get_false_confidences()
    if false_accepts:
        threshold = choose_threshold(false_confidences, correct_confidences, false_accepts, threshold)

    if isinstance(predictions, DetectionPredictions):
        detections = predictions
        outcomes = predictions.get_outcomes(threshold)
        false_positives = (outcome for outcome in outcomes if outcome.label and not outcome.is_correct)
        false_accept_count = len({outcome.source for outcome in false_positives})
    else:
        detections = None
        outcomes = predictions.get_outcomes(threshold if false_accepts else None)
        false_accept_count = sum(outcome.truth is None and outcome.label is not None for outcome in outcomes)
    class_scores = compute_class_scores(outcomes, detections)
    mistakes = rank_mistakes(outcomes)
    trial_count = len(false_confidences)
    object_count = sum(outcome.truth is not None for outcome in outcomes)
    correct_count = len(outcomes) - len(mistakes)
    labeled_outcomes = [outcome for outcome in outcomes if outcome.label]
    true_positive_count = sum(outcome.is_correct for outcome in labeled_outcomes)
    recall = compute_percentage(true_positive_count, object_count)
    notes += generate_class_notes(class_scores, classifier.classes, task)
    notes += generate_accuracy_notes(true_positive_count if detections else correct_count, class_scores, task)
    notes += generate_false_accept_notes(false_accept_count, trial_count, false_accepts, task)
    return Evaluation(
        job=task,
        split=dataset.split,
        photos=len(samples),
        threshold=threshold,
        threshold_rejection=explain_threshold_rejection(recall, false_accepts) if false_accepts else None,
        accuracy=None if detections else compute_percentage(correct_count, len(samples)),
        accuracy_at_least=None if detections else 100 * compute_lower_bound(correct_count, len(samples)),
        ap50=sum(score.ap50 or 0 for score in class_scores) / len(class_scores) if detections else None,
        recall=recall,
        precision=compute_percentage(true_positive_count, len(labeled_outcomes)),
        false_accepts=compute_percentage(false_accept_count, trial_count),
        false_accepts_at_most=100 * compute_upper_bound(false_accept_count, trial_count) if trial_count else None,
        classes=class_scores,
        confusion=dict(Counter((outcome.truth, outcome.label) for outcome in outcomes if not outcome.truth_box)),
        curve=compute_curve(correct_confidences, object_count, false_confidences),
        mistakes=mistakes,
        left_out=exclusions,
        notes=notes,
        origin=origin,
    )


def _classify_samples(
    classifier: ClassifierLike, samples: Sequence[LabelledPhoto], roi: Box | None, progress: Progress
) -> ClassificationPredictions:
    def classify_paths(paths: Iterable[Path]) -> Iterator[Result]:
        for batch in batched(paths, _IMAGES_PER_CALL):
            if roi:
                yield from (classifier.classify(path, box=roi) for path in batch)
            else:
                yield from classifier.classify_batch(batch)

    predictions = ClassificationPredictions()
    results = progress(classify_paths(sample.path for sample in samples), "Classifying", len(samples))
    for result, sample in zip(results, samples, strict=True):
        predictions.add_result(sample, result)
    return predictions


def _detect_samples(
    classifier: ClassifierLike, samples: Sequence[LabelledPhoto], progress: Progress
) -> DetectionPredictions:
    predictions = DetectionPredictions()
    original_threshold = classifier.threshold
    classifier.threshold = 0  # Average precision needs the detections of every confidence.
    try:
        for sample in progress(samples, "Detecting", len(samples)):
            predictions.add_detections(sample, classifier.find(sample.path))
    finally:
        classifier.threshold = original_threshold
    return predictions
