"""Writes images and their boxes as a data set that annotation tools and trainers import."""

import io
import re
from collections.abc import Iterable, Sequence
from contextlib import closing
from pathlib import Path
from typing import Literal, NamedTuple, TypeAlias

from PIL import Image

from tclds_rt.errors import TcldsError
from tclds_rt.images.annotations.coco_writer import CocoWriter
from tclds_rt.images.annotations.index import fold_name
from tclds_rt.images.annotations.masks import UPRIGHT_ORIENTATION, Size
from tclds_rt.images.annotations.records import LabelledBox, LabelledImage
from tclds_rt.images.annotations.writers import FormatWriter, VocWriter, YoloWriter
from tclds_rt.images.frames import Frame
from tclds_rt.images.layouts import Split
from tclds_rt.images.reading import load_full_frame, read_header

Format: TypeAlias = Literal["yolo", "voc", "coco"]

_WRITER_TYPES: dict[Format, type[FormatWriter]] = {"yolo": YoloWriter, "voc": VocWriter, "coco": CocoWriter}
_PORTABLE_SUFFIXES = (".jpg", ".jpeg", ".png")
_JPEG_QUALITY = 95
_MAX_STEM_BYTES = 230  # Leaves room for a number and a suffix.
# A leading dot hides a file, and the others cannot be written in a list of paths or in XML.
_UNSAFE_STEM_PATTERN = re.compile(r"^[.\s]|\s$|[\\\x00-\x1f\x85\u2028\u2029\ufeff\ufffe\uffff]")


class Scene(NamedTuple):
    """An image to write, with its upright size and its normalized boxes."""

    image: Path | Frame
    size: Size
    boxes: Sequence[LabelledBox]
    split: Split | None = None


def write_dataset(directory: Path, format: Format, scenes: Iterable[Scene], class_names: Sequence[str]) -> None:
    """Write `scenes` to the new or empty `directory`, which is a valid data set whenever the process stops.

    A label that is not in `class_names` is appended to the data set's classes.
    """
    if directory.exists() and any(directory.iterdir()):
        raise TcldsError(f"{directory} is not empty: choose a new directory")
    stem_counts: dict[str, int] = {}
    with closing(_WRITER_TYPES[format](directory, class_names)) as writer:
        for scene_index, scene in enumerate(scenes):
            image, size, boxes, split = Scene(*scene)
            stem = _choose_stem(image.stem if isinstance(image, Path) else f"frame-{scene_index:06d}", stem_counts)
            content, suffix = _encode_image(image)
            writer.add_image(LabelledImage(Path(stem + suffix), size, boxes, split), content)


def _choose_stem(name: str, stem_counts: dict[str, int]) -> str:
    """Return a portable stem like `name` that is not in `stem_counts`, and add it. Label files are named by stem."""
    name = name.encode(errors="replace")[:_MAX_STEM_BYTES].decode(errors="ignore")
    name = _UNSAFE_STEM_PATTERN.sub("_", name)
    stem = name
    while fold_name(stem) in stem_counts:
        stem_counts[fold_name(name)] += 1
        stem = f"{name}-{stem_counts[fold_name(name)]}"
    stem_counts[fold_name(stem)] = 1
    return stem


def _encode_image(image: Path | Frame) -> tuple[bytes, str]:
    """Return the file content and suffix of `image`. It is upright, because tools disagree about EXIF tags."""
    is_portable = isinstance(image, Path) and image.suffix.lower() in _PORTABLE_SUFFIXES
    if isinstance(image, Path) and is_portable and read_header(image)[1] == UPRIGHT_ORIENTATION:
        return image.read_bytes(), image.suffix.lower()
    buffer = io.BytesIO()
    Image.fromarray(load_full_frame(image).to_rgb()).save(buffer, "JPEG", quality=_JPEG_QUALITY)
    return buffer.getvalue(), ".jpg"
