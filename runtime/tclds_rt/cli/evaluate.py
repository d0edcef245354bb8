"""The `evaluate` subcommand."""

from contextlib import closing
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from tclds_rt.cli import options
from tclds_rt.cli.model_options import ModelOptions, add_model_options
from tclds_rt.cli.new_files import write_unique_file
from tclds_rt.cli.printing import format_count, print_class_table, print_json
from tclds_rt.errors import TcldsError, escape_unprintable
from tclds_rt.gallery.store import Gallery
from tclds_rt.recognition.task import Task
from tclds_rt.terminal import print_message, track_progress

if TYPE_CHECKING:
    from tclds_rt.quality.report import Evaluation

_MAX_LISTED_MISTAKES = 5


@add_model_options
def evaluate_gallery(
    model_options: ModelOptions,
    directory: Annotated[
        Path,
        typer.Argument(help="A data set: class subdirectories, with unknown/ for open-set images, or box annotations."),
    ],
    false_accepts: Annotated[
        float | None,
        typer.Option(metavar="RATE", help="Choose and store the threshold for this false-accept rate, such as 0.05."),
    ] = None,
    threshold: options.Threshold = None,
    chart_directory: Annotated[
        Path | None,
        typer.Option("--save", help="A directory for the confusion matrix, the recall curve and the worst mistakes."),
    ] = None,
    roi: options.Roi = None,
    gallery: options.GalleryFile = None,
    as_json: options.Json = False,
) -> None:
    """Evaluate the gallery on labeled images that are not enrolled: accuracy or AP, false accepts and mistakes."""
    if false_accepts is not None and not 0 < false_accepts < 1:
        raise typer.BadParameter(f"--false-accepts must be above 0 and below 1, such as 0.05, not {false_accepts:g}")
    if false_accepts is not None and threshold is not None:
        raise typer.BadParameter("specify either --threshold or --false-accepts, not both")
    with closing(Gallery(gallery)) as store:
        store.require_classes()
    from tclds_rt.quality.evaluation import evaluate
    from tclds_rt.quality.labelled import read_labelled_set

    dataset = read_labelled_set(directory)
    if chart_directory:
        chart_directory.mkdir(parents=True, exist_ok=True)  # Fail before the evaluation, not after it.
    with model_options.open_classifier(gallery, threshold, image_count=len(dataset.photos)) as classifier:
        report = evaluate(classifier, dataset, gallery, false_accepts=false_accepts, roi=roi, progress=track_progress)
        for message in (*report.left_out.unreadable.values(), *(f"note: {note}" for note in report.notes)):
            print_message(message)
        chart_paths = _save_charts(report, chart_directory) if chart_directory else []
        if as_json:
            print_json({**report.as_dict(), "saved": list(map(str, chart_paths))})
        else:
            _print_report(report)
        if report.threshold_rejection:
            raise TcldsError(f"the threshold {report.threshold:g} was not stored, because {report.threshold_rejection}")
        if false_accepts is not None:
            classifier.keep_threshold(report.threshold, report.job)
            print_message(
                f"Stored the threshold {report.threshold:g} for {report.job}. `tclds-rt remove --thresholds` deletes it"
            )
    if not (chart_directory or as_json):
        print_message("--save DIR draws the confusion matrix, the recall curve and the worst mistakes")
    raise typer.Exit(1 if report.left_out.unreadable else 0)


def _save_charts(report: "Evaluation", directory: Path) -> list[Path]:
    from tclds_rt.cli.charts import draw_confusion_matrix, draw_mistakes_sheet, draw_recall_curve
    from tclds_rt.drawing import encode_image

    charts = {"confusion": draw_confusion_matrix, "curve": draw_recall_curve, "mistakes": draw_mistakes_sheet}
    paths = []
    for stem, draw_chart in charts.items():
        paths.append(write_unique_file(directory, stem, "", ".png", encode_image(draw_chart(report), ".png")))
        print_message(f"Wrote {paths[-1]}")
    return paths


def _print_report(report: "Evaluation") -> None:
    titles = ("boxes", "recall", "at least", "AP50") if report.job == Task.FIND else ("images", "accuracy", "at least")
    rows = []
    for score in report.classes:
        rates = (f"{rate:.1f}%" for rate in (score.accuracy, score.at_least, score.ap50) if rate is not None)
        rows.append((score.label or "(unknown)", str(score.count), *rates))
    print_class_table(rows, titles)
    split_description = f" of the {report.split} split" if report.split else ""
    print(f"\n{format_count(report.photos, 'image')}{split_description}, at a threshold of {report.threshold:g}")
    _print_metric("accuracy", report.accuracy, "at least", report.accuracy_at_least)
    _print_metric("AP50", report.ap50)
    _print_metric("recall", report.recall)
    _print_metric("precision", report.precision)
    _print_metric("false accepts", report.false_accepts, "at most", report.false_accepts_at_most)
    for mistake in report.mistakes[:_MAX_LISTED_MISTAKES]:
        print(escape_unprintable(f"mistake: {mistake.source}: {', '.join(mistake.format_captions())}"))


def _print_metric(name: str, percentage: float | None, bound_kind: str = "", bound: float | None = None) -> None:
    if percentage is not None:
        bound_description = "" if bound is None else f" ({bound_kind} {bound:.1f}%, 95% confidence)"
        print(f"{name}: {percentage:.1f}%{bound_description}")
