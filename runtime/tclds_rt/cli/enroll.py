"""The `enroll` subcommand."""

from collections.abc import Iterable, Mapping, Sequence
from contextlib import closing
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from tclds_rt.cli import options
from tclds_rt.cli.gallery import print_added_counts
from tclds_rt.cli.model_options import ModelOptions, add_model_options
from tclds_rt.errors import TcldsError
from tclds_rt.gallery.names import BACKGROUND, validate_class_name
from tclds_rt.gallery.store import Gallery
from tclds_rt.images.boxes import Box, Boxed
from tclds_rt.images.directories import expand_path_argument
from tclds_rt.images.layouts import PathsByClass, parse_split_name, read_class_layout
from tclds_rt.terminal import print_message

if TYPE_CHECKING:
    from tclds_rt.classifier import Classifier
    from tclds_rt.images.annotations.records import LabelledImage
    from tclds_rt.images.frames import Frame
    from tclds_rt.images.reading import ImageLike
    from tclds_rt.live.recording import Recording

_FRAME_TIMEOUT_SECONDS = 10


@add_model_options
def enroll_images(
    model_options: ModelOptions,
    paths: Annotated[
        list[str] | None, typer.Argument(help="Images, directories or glob patterns. Without --class: a data set.")
    ] = None,
    class_name: Annotated[str | None, typer.Option("--class", help="The class of the images.")] = None,
    background: Annotated[
        bool, typer.Option("--background", help="Enroll background images, which show no object.")
    ] = False,
    camera: options.CameraSource = None,
    seconds: Annotated[float, typer.Option(min=0.1, max=600, help="The duration of the camera recording.")] = 5,
    empty_view: Annotated[
        bool, typer.Option(help="At a terminal, first offer to capture a background image if the gallery has none.")
    ] = True,
    roi: options.Roi = None,
    gallery: options.GalleryFile = None,
    as_json: options.Json = False,
) -> None:
    """Enroll a class from images or a camera. If any image cannot be read, nothing is added."""
    if background and class_name is not None:
        raise typer.BadParameter("specify either --class or --background, not both")
    if bool(paths) == (camera is not None):
        raise typer.BadParameter("specify either image paths or --camera")
    label = BACKGROUND if background else None if class_name is None else validate_class_name(class_name)
    images: Mapping[str, Sequence[ImageLike]]
    scenes: list[LabelledImage] = []
    background_frame = None
    with closing(Gallery(gallery)) as store:
        if label is None:
            if not paths:
                raise typer.BadParameter("--camera requires --class NAME or --background")
            images, scenes = _read_datasets(paths)
            if scenes and roi:
                raise typer.BadParameter("--roi cannot be used with a data set that has boxes")
        elif camera is None:
            images = {label: [file for path in paths or [] for file in expand_path_argument(path)]}
        else:
            may_prompt = empty_view and not (background or as_json or BACKGROUND in store.count_images())
            recording, background_frame = _record_frames(camera, seconds, roi, may_prompt)
            if background:
                frames = recording.select_background_keyframes()
            else:
                frames, background_frame = _select_object_frames(recording, store, background_frame)
            images = {label: frames}
            roi = None  # The frames are already cropped.
        image_count = sum(map(len, images.values())) + sum(len(scene.boxes) for scene in scenes)
        with model_options.open_classifier(gallery, image_count=image_count) as classifier:
            if background:
                added_counts = {BACKGROUND: classifier.enroll_background(images[BACKGROUND], box=roi)}
            elif scenes:
                added_counts = _enroll_boxes(classifier, scenes, images)
            else:
                added_counts = classifier.enroll_classes(images, box=roi)
            if background_frame is not None:
                added_counts[BACKGROUND] = classifier.enroll_background(background_frame)
        total_counts = store.count_images()
    print_added_counts(added_counts, total_counts, as_json)


def _read_datasets(paths: list[str]) -> tuple[PathsByClass, list["LabelledImage"]]:
    """Return the images by class and the annotated scenes of the data sets in `paths`, without their test splits."""
    from tclds_rt.images.annotations.reading import read_dataset

    images: PathsByClass = {}
    scenes: list[LabelledImage] = []
    # The shell expands `dataset/*` to one argument for each split.
    non_test_paths = [path for path in paths if parse_split_name(Path(path).name) != "test"]
    for path in non_test_paths or paths:
        missing_class_error = typer.BadParameter(f"{path}: specify the class of its images with --class NAME")
        if not (directory := Path(path)).is_dir():
            expand_path_argument(path)  # Raises a more specific error for a missing path or an archive.
            raise missing_class_error
        annotated_scenes = read_dataset(directory)
        if not annotated_scenes and read_dataset(directory, with_empty=True):
            raise TcldsError(f"{path}: its annotations contain no boxes")
        splits, unlabeled_paths = ({}, []) if annotated_scenes else read_class_layout(directory)
        if unlabeled_paths:
            raise missing_class_error
        new_scenes = [scene for scene in annotated_scenes if scene.split != "test"]
        new_classes = [item for split, classes in splits.items() if split != "test" for item in classes.items()]
        if not new_scenes and not new_classes:
            contents = "only a test split" if annotated_scenes or "test" in splits else "no images"
            raise TcldsError(f"{path}: the directory contains {contents}")
        scenes += new_scenes
        for class_name, files in new_classes:
            images.setdefault(class_name, []).extend(files)
    return images, scenes


def _enroll_boxes(
    classifier: "Classifier", scenes: Sequence["LabelledImage"], images: Mapping[str, Iterable["ImageLike"]]
) -> dict[str, int]:
    """Enroll the boxes of `scenes` and the `images` in one transaction, and return the added count of each class."""
    examples: dict[str, list[ImageLike | Boxed]] = {name: list(files) for name, files in images.items()}
    for scene in scenes:
        for labeled_box in scene.boxes:
            examples.setdefault(labeled_box.label, []).append(Boxed(scene.path, labeled_box.box))
    return classifier.enroll_classes(dict(sorted(examples.items())))


def _record_frames(
    source: str, seconds: float, roi: Box | None, may_prompt: bool
) -> tuple["Recording", "Frame | None"]:
    """Record the `roi` of `source` for `seconds`, or to the end of a video.

    Return the recording, and the background image if `may_prompt` is true and the user captured one.
    """
    from tclds_rt.cli.background_prompt import prompt_for_background
    from tclds_rt.images.frames import Frame
    from tclds_rt.live.recording import Recording
    from tclds_rt.video.cameras import Camera

    background = None
    with Camera(source) as camera:
        recording = Recording(camera.name, roi)
        if not camera.is_live:
            for capture in camera:
                recording.add_frame(Frame(capture.frame, "bgr"))
        elif camera.read(_FRAME_TIMEOUT_SECONDS):
            if may_prompt:
                background = prompt_for_background(camera, roi, _FRAME_TIMEOUT_SECONDS)
            print_message(
                f"Recording {camera.name} for {seconds:g} seconds: fill the view with the object, and rotate it slowly"
            )
            recording.record_frames(camera.read, seconds)
    return recording, background


def _select_object_frames(
    recording: "Recording", store: Gallery, new_background: "Frame | None"
) -> tuple[list["Frame"], "Frame | None"]:
    """Return the keyframes of `recording` that show the object, and `new_background` unless it may show it too."""
    from tclds_rt.cli.background_prompt import discard_duplicate_background
    from tclds_rt.images.jpeg import decode_jpeg

    background_ids = store.get_image_ids().get(BACKGROUND, [])
    keyframes = recording.select_keyframes(decode_jpeg(store.get_jpeg(image_id)) for image_id in background_ids)
    if new_background is None:
        return keyframes, None
    # If it matches a keyframe, either of them may be mislabeled, so neither is enrolled.
    object_frames = recording.select_keyframes([new_background.to_rgb()])
    return object_frames, discard_duplicate_background(new_background, keyframes)
