"""Loads a directory of real images, and splits them into a calibration set and an evaluation task."""

import random
from pathlib import Path
from typing import NamedTuple

from tclds_rt.errors import TcldsError
from tclds_rt.images.directories import expand_path_argument
from tclds_rt.images.frames import Pixels, resize
from tclds_rt.images.layouts import read_class_layout
from tclds_rt.images.reading import load_image

MIN_IMAGE_COUNT = 8
_RECOMMENDED_IMAGE_COUNT = 200
_IMAGES_PER_CLASS = 8  # Classes are dropped until the image budget allows this many for each.
_SMALL_CLASS_SHOTS = 3  # The maximum number of support images of a class with at most `_IMAGES_PER_CLASS` images.
_LARGE_CLASS_IMAGES_PER_SHOT = 3  # A larger class uses one in this many images as support.
_CROP_MARGIN_DIVISOR = 8  # An unlabeled image's query omits image_size // this many pixels at each edge.


class Samples(NamedTuple):
    """RGB images at the model's input size."""

    calibration: list[Pixels]
    """The images on which activation ranges are measured."""
    support: list[list[Pixels]]
    """A small gallery, by class."""
    queries: list[list[Pixels]]
    """By class. No quantization scale is fitted to these."""
    has_classes: bool
    """Whether the classes come from labels. Otherwise each image is its own class."""

    @property
    def images(self) -> list[Pixels]:
        """The support images, followed by the queries."""
        return [image for images in (*self.support, *self.queries) for image in images]


def load_samples(directory: Path, image_size: int, max_images: int) -> Samples:
    """Load up to `max_images` images from `directory` at `image_size`. Classes are read as `enroll` reads them."""
    paths = expand_path_argument(directory)
    if len(paths) < MIN_IMAGE_COUNT:
        raise TcldsError(
            f"Calibration requires at least {MIN_IMAGE_COUNT} images ({_RECOMMENDED_IMAGE_COUNT} recommended); "
            f"{directory} contains {len(paths)}"
        )
    random.Random(0).shuffle(paths)
    labels = _read_labels(directory)
    paths_by_label: dict[str, list[Path]] = {}
    for path in filter(labels.__contains__, paths):
        paths_by_label.setdefault(labels[path], []).append(path)
    classes = [class_paths for class_paths in paths_by_label.values() if len(class_paths) > 1]
    if len(classes) < 2:
        return _load_unlabeled_samples(paths[:max_images], image_size)
    return _load_labeled_samples(classes, image_size, max_images)


def _load_unlabeled_samples(paths: list[Path], image_size: int) -> Samples:
    """Calibrate on half of `paths`. Each other image is a class, whose query is a center crop of it."""
    images = [load_image(path, image_size) for path in paths]
    held_out = images[1::2]
    margin = image_size // _CROP_MARGIN_DIVISOR
    return Samples(
        calibration=images[::2],
        support=[[image] for image in held_out],
        queries=[[resize(image[margin:-margin, margin:-margin], image_size)] for image in held_out],
        has_classes=False,
    )


def _load_labeled_samples(classes: list[list[Path]], image_size: int, max_images: int) -> Samples:
    """Split each of `classes` into support images, which are also the calibration set, and queries."""
    classes = classes[: max(2, max_images // _IMAGES_PER_CLASS)]
    max_class_size = max(2, max_images // len(classes))
    support = []
    queries = []
    for class_paths in classes:
        images = [load_image(path, image_size) for path in class_paths[:max_class_size]]
        if len(images) <= _IMAGES_PER_CLASS:
            shot_count = min(_SMALL_CLASS_SHOTS, len(images) // 2)
        else:
            shot_count = len(images) // _LARGE_CLASS_IMAGES_PER_SHOT
        support.append(images[:shot_count])
        queries.append(images[shot_count:])
    return Samples([image for images in support for image in images], support, queries, has_classes=True)


def _read_labels(directory: Path) -> dict[Path, str]:
    """Return the class of each image in `directory`. The test split is omitted, unless it is the only one."""
    try:
        splits = read_class_layout(directory).splits
    except TcldsError:  # Calibration also accepts unlabeled images.
        return {}
    used_splits = [classes for split, classes in splits.items() if split != "test" and classes] or splits.values()
    return {path: name for classes in used_splits for name, paths in classes.items() for path in paths}
