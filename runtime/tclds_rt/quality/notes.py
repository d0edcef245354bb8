"""Generates the caveats that accompany the metrics of an evaluation."""

from collections.abc import Collection, Iterator, Sequence

from tclds_rt.quality.labelled import UNKNOWN_DIRECTORY
from tclds_rt.quality.rates import compute_lower_bound, compute_min_sample_count, compute_upper_bound
from tclds_rt.quality.report import ClassScore
from tclds_rt.quality.screening import Exclusions
from tclds_rt.recognition.task import Task

_MAX_BOUND_MARGIN = 0.1  # A larger difference between a rate and its confidence bound gets a note.
_MIN_SAMPLES_PER_CLASS = 10
_MIN_RECALL_PERCENT = 50  # A threshold that rejects most objects would disable the running clients that adopt it.
_MAX_LISTED_NAMES = 8
_SAMPLE_UNITS = {Task.CLASSIFY: "images", Task.FIND: "boxes"}


def generate_exclusion_notes(exclusions: Exclusions, task: Task) -> Iterator[str]:
    """Yield a note for each kind of sample in `exclusions`, worded for `task`."""
    for paths, reason in (
        (exclusions.enrolled, "are enrolled, or are copies of enrolled images"),
        (exclusions.repeated, "duplicate another image"),
        (exclusions.unlabelled, "are outside the class directories"),
        (exclusions.unreadable, "cannot be read"),
    ):
        if paths:
            yield f"excluded images that {reason}: {len(paths):,}, such as {next(iter(paths))}"
    if unenrolled_counts := exclusions.untaught:
        advice = (
            f"To count them as unknown images, move them to {UNKNOWN_DIRECTORY}/"
            if task == Task.CLASSIFY
            else "A detection on such a box is a false positive"
        )
        yield (
            f"excluded {_SAMPLE_UNITS[task]} of classes that are not enrolled: {sum(unenrolled_counts.values()):,}, of "
            f"{_format_names(unenrolled_counts)}. {advice}"
        )


def generate_class_notes(scores: Sequence[ClassScore], enrolled_classes: Collection[str], task: Task) -> Iterator[str]:
    """Yield notes on the `enrolled_classes` that have no entry in `scores` or a reserved name, worded for `task`."""
    tested_classes = {score.label for score in scores}
    if untested_classes := [name for name in enrolled_classes if name not in tested_classes]:
        effect = ". Every detection of these classes is a false positive" if task == Task.FIND else ""
        yield f"classes without {_SAMPLE_UNITS[task]} were not tested: {_format_names(untested_classes)}{effect}"
    if UNKNOWN_DIRECTORY in enrolled_classes and task == Task.CLASSIFY:
        yield (
            f"the gallery's class {UNKNOWN_DIRECTORY!r} counts as an ordinary label: enroll its images with "
            "`enroll --background` instead"
        )


def generate_accuracy_notes(correct_count: int, scores: Sequence[ClassScore], task: Task) -> Iterator[str]:
    """Yield a note if `scores`, with `correct_count` correct samples, has too few samples to evaluate `task`."""
    total = sum(score.count for score in scores)
    unit = _SAMPLE_UNITS[task]
    lower_bound = compute_lower_bound(correct_count, total)
    if correct_count / total - lower_bound > _MAX_BOUND_MARGIN:
        metric = "accuracy" if task == Task.CLASSIFY else "recall"
        yield f"too few {unit} ({total:,}) for a reliable estimate: {metric} may be as low as {lower_bound:.0%}"
    elif small_classes := [score.label for score in scores if score.label and score.count < _MIN_SAMPLES_PER_CLASS]:
        yield (
            f"too few {unit} (fewer than {_MIN_SAMPLES_PER_CLASS}) for a reliable per-class estimate: "
            f"{_format_names(small_classes)}"
        )


def generate_false_accept_notes(
    false_accept_count: int, trial_count: int, target_rate: float | None, task: Task
) -> Iterator[str]:
    """Yield notes on the reliability of `false_accept_count` false accepts in `trial_count` images for `task`.

    `target_rate` is the false-accept rate that the threshold was chosen for, or None if it was not chosen.
    """
    if not trial_count:
        yield f"false accepts were not measured: put images that must get no label in {UNKNOWN_DIRECTORY}/"
        return
    upper_bound = compute_upper_bound(false_accept_count, trial_count)
    location = f" in {UNKNOWN_DIRECTORY}/" if task == Task.CLASSIFY else ""
    if target_rate and trial_count < (required_count := compute_min_sample_count(target_rate)):
        yield (
            f"too few images{location} ({trial_count:,}) to confirm {100 * target_rate:g}% false accepts, which "
            f"requires {required_count:,}: the true rate may be as high as {upper_bound:.0%}"
        )
    elif upper_bound - false_accept_count / trial_count > _MAX_BOUND_MARGIN:
        yield (
            f"too few images{location} ({trial_count:,}) for a reliable estimate: the false-accept rate may be as high "
            f"as {upper_bound:.0%}"
        )
    if target_rate:
        yield "the threshold was chosen on these images, so evaluate on other images for an unbiased estimate"


def explain_threshold_rejection(recall: float | None, target_rate: float) -> str | None:
    """Return why a threshold with `recall` percent at the false-accept `target_rate` must not be stored, or None."""
    if recall is None:
        return "its recall was not measured: add images of the enrolled classes to the data set"
    if recall >= _MIN_RECALL_PERCENT:
        return None
    return (
        f"it gives a recall of {recall:.1f}%, below the minimum of {_MIN_RECALL_PERCENT}%, so the gallery does not "
        f"separate its classes from other objects at {100 * target_rate:g}% false accepts: check the labels of the "
        "mistakes, enroll more varied images, enroll similar objects as the background, or allow a higher rate"
    )


def _format_names(names: Collection[str]) -> str:
    omitted_count = len(names) - _MAX_LISTED_NAMES
    return ", ".join(list(names)[:_MAX_LISTED_NAMES]) + (f" and {omitted_count:,} more" if omitted_count > 0 else "")
