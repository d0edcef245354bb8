"""The `classify` subcommand."""

from collections import deque
from contextlib import closing
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from tclds_rt.cli import options
from tclds_rt.cli.inference import InferenceLoop, validate_inputs
from tclds_rt.cli.model_options import ModelOptions, add_model_options
from tclds_rt.gallery.store import Gallery
from tclds_rt.recognition.task import Task

if TYPE_CHECKING:
    from tclds_rt.classifier import Classifier


@add_model_options
def classify_inputs(
    model_options: ModelOptions,
    paths: options.InputPaths = None,
    cameras: options.CameraSources = None,
    roi: options.Roi = None,
    threshold: options.Threshold = None,
    smooth: Annotated[bool | None, typer.Option(help="Smooth the label over time. Default: on for cameras.")] = None,
    changes: Annotated[bool, typer.Option("--changes", help="Print a result only when the label changes.")] = False,
    show: options.Show = False,
    overlay_directory: Annotated[
        Path | None, typer.Option("--save", help="A directory for images with the heat map of each result.")
    ] = None,
    save_video: options.SaveVideo = None,
    gallery: options.GalleryFile = None,
    as_json: options.Json = False,
) -> None:
    """Classify each image or frame. An unreadable input is reported and skipped."""
    validate_inputs(paths, cameras, save_video)
    with closing(Gallery(gallery)) as store:
        store.require_classes()

    from tclds_rt.cli.outputs import ResultWriter
    from tclds_rt.live.stream import StreamProcessor

    def open_classifier(image_count: int | None) -> "Classifier":
        return model_options.open_classifier(gallery, threshold, warm_up=bool(cameras), image_count=image_count)

    def create_processor(classifier: "Classifier") -> StreamProcessor:
        predictor = classifier.get_predictor(Task.CLASSIFY)
        return StreamProcessor(predictor, roi, smooth=bool(cameras) if smooth is None else smooth)

    writer = ResultWriter(as_json, changes, overlay_directory)
    loop = InferenceLoop("Classifying", open_classifier, create_processor, writer)
    with closing(loop.process_inputs(paths, cameras, show, save_video)) as results:
        deque(results, maxlen=0)  # Exhaust the generator.
    raise typer.Exit(1 if writer.has_errors else 0)
