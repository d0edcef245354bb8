"""The `find` subcommand."""

import enum
from collections import deque
from collections.abc import Iterable, Iterator
from contextlib import closing
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from tclds_rt.cli import options
from tclds_rt.cli.inference import InferenceLoop, validate_inputs
from tclds_rt.cli.model_options import ModelOptions, add_model_options
from tclds_rt.gallery.names import BACKGROUND
from tclds_rt.gallery.store import Gallery
from tclds_rt.live.lines import Line, parse_line
from tclds_rt.recognition.task import Task

if TYPE_CHECKING:
    from tclds_rt.classifier import Classifier
    from tclds_rt.images.annotations.writing import Scene
    from tclds_rt.live.playback import FrameResult


class LabelFormat(str, enum.Enum):
    YOLO = "yolo"
    VOC = "voc"
    COCO = "coco"


@add_model_options
def detect_objects(
    model_options: ModelOptions,
    paths: options.InputPaths = None,
    cameras: options.CameraSources = None,
    roi: options.Roi = None,
    threshold: Annotated[float | None, typer.Option(min=0, max=1, help="The minimum confidence of a box.")] = None,
    track: Annotated[
        bool, typer.Option("--track", help="Give each object a persistent id and a smoothed label.")
    ] = False,
    line: Annotated[
        Line | None,
        typer.Option(
            parser=options.create_coordinates_parser(parse_line),
            metavar="X1,Y1,X2,Y2",
            help="Track objects and count those that cross this line, in pixels or as fractions of the frame.",
        ),
    ] = None,
    changes: Annotated[
        bool, typer.Option("--changes", help="Print a result only when the labels or ids change.")
    ] = False,
    show: options.Show = False,
    overlay_directory: Annotated[
        Path | None, typer.Option("--save", help="A directory for images with the boxes drawn on them.")
    ] = None,
    save_video: options.SaveVideo = None,
    save_labels: Annotated[
        Path | None, typer.Option(help="A new directory for a data set of the images and their boxes.")
    ] = None,
    label_format: Annotated[
        LabelFormat, typer.Option("--format", help="The annotation format of --save-labels.")
    ] = LabelFormat.YOLO,
    gallery: options.GalleryFile = None,
    as_json: options.Json = False,
) -> None:
    """Detect the enrolled objects in each image or frame, and report a box for each."""
    validate_inputs(paths, cameras, save_video)
    with closing(Gallery(gallery)) as store:
        store.require_classes()
        class_names = [name for name in store.count_images() if name != BACKGROUND]

    from tclds_rt.cli.outputs import ResultWriter
    from tclds_rt.images.annotations.writing import write_dataset
    from tclds_rt.live.stream import StreamProcessor

    def open_classifier(image_count: int | None) -> "Classifier":
        return model_options.open_classifier(gallery, threshold, image_count=image_count)

    def create_processor(classifier: "Classifier") -> StreamProcessor:
        return StreamProcessor(classifier.get_predictor(Task.FIND), roi, track=track, line=line)

    writer = ResultWriter(as_json, changes, overlay_directory)
    loop = InferenceLoop(
        "Detecting",
        open_classifier,
        create_processor,
        writer,
        requires_videos=track or line is not None,
        keep_full_frames=save_labels is not None,
    )
    with closing(loop.process_inputs(paths, cameras, show, save_video)) as results:
        if save_labels:
            write_dataset(save_labels, label_format.value, _convert_to_scenes(results, paths or []), class_names)
        deque(results, maxlen=0)  # Exhaust the generator.
    raise typer.Exit(1 if writer.has_errors else 0)


def _convert_to_scenes(frames: Iterable["FrameResult"], input_paths: Iterable[str]) -> Iterator["Scene"]:
    """Yield the image and boxes of each of `frames`. A split directory below `input_paths` is preserved."""
    from tclds_rt.images.annotations.records import LabelledBox
    from tclds_rt.images.annotations.writing import Scene
    from tclds_rt.images.layouts import find_split_in_names
    from tclds_rt.images.reading import read_header
    from tclds_rt.tasks.detection.result import Detections

    roots = set(map(Path, input_paths))
    for frame in frames:
        detections = frame.result
        assert isinstance(detections, Detections)
        boxes = [LabelledBox(detection.label, detection.box) for detection in detections]
        if frame.frame_number is None and (path := Path(frame.source)).is_file():
            root = next((parent for parent in path.parents if parent in roots), path.parent)
            yield Scene(path, read_header(path)[0], boxes, find_split_in_names(path.parent.relative_to(root).parts))
        else:
            height, width = frame.image.pixels.shape[:2]
            yield Scene(frame.image, (width, height), boxes)
