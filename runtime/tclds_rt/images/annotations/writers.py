"""The base class of the format writers, and the writers of the formats that have one annotation file for each image."""

import abc
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from xml.etree import ElementTree
from xml.etree.ElementTree import Element, SubElement

import yaml

from tclds_rt.errors import TcldsError
from tclds_rt.files import write_atomically
from tclds_rt.images.annotations import voc
from tclds_rt.images.annotations.geometry import denormalize_box
from tclds_rt.images.annotations.records import LabelledImage
from tclds_rt.images.annotations.splits import VOC_LIST_DIRECTORY
from tclds_rt.images.layouts import Split

DEFAULT_SUBSET = "default"  # CVAT's name for the images that are in no split.
_INVALID_XML_PATTERN = re.compile("[\x00-\x08\x0b-\x1f\ufffe\uffff]")


class FormatWriter(abc.ABC):
    """Adds images to a data set in `directory`, in amortized constant time, and keeps it valid between all writes."""

    def __init__(self, directory: Path, class_names: Sequence[str]) -> None:
        self._directory = directory
        self._class_indices = {name: class_index for class_index, name in enumerate(dict.fromkeys(class_names))}
        self._write_metadata()

    def add_image(self, image: LabelledImage, content: bytes) -> None:
        """Add `image`, whose `path` is a unique file name and whose file has `content`."""
        class_count = len(self._class_indices)
        for item in image.boxes:
            self._class_indices.setdefault(item.label, len(self._class_indices))
        if len(self._class_indices) > class_count:
            self._write_metadata()
        self._write_image(image, content)

    def close(self) -> None:  # noqa: B027
        """Finish the data set, which is valid without this call too."""

    @abc.abstractmethod
    def _write_metadata(self) -> None:
        """Create or replace the files that describe the whole data set."""

    @abc.abstractmethod
    def _write_image(self, image: LabelledImage, content: bytes) -> None: ...


class YoloWriter(FormatWriter):
    """Writes Ultralytics' layout. It has no images outside splits, so those go to the train split."""

    def __init__(self, directory: Path, class_names: Sequence[str]) -> None:
        self._splits: set[Split] = {"train"}
        super().__init__(directory, class_names)

    def _write_metadata(self) -> None:
        for split in self._splits:
            for name in ("images", "labels"):
                (self._directory / name / split).mkdir(parents=True, exist_ok=True)
        paths = {"val": "images/train"} | {split: f"images/{split}" for split in self._splits}  # `val` is required.
        config = {**paths, "names": dict(enumerate(self._class_indices))}
        write_atomically(self._directory / "data.yaml", yaml.safe_dump(config, allow_unicode=True, encoding="utf-8"))

    def _write_image(self, image: LabelledImage, content: bytes) -> None:
        split = image.split or "train"
        if split not in self._splits:
            self._splits.add(split)
            self._write_metadata()
        rows = []
        for item in image.boxes:
            left, top, right, bottom = item.box
            values = ((left + right) / 2, (top + bottom) / 2, right - left, bottom - top)
            rows.append(f"{self._class_indices[item.label]} {' '.join(f'{value:.6f}' for value in values)}\n")
        label_path = self._directory / "labels" / split / f"{image.path.stem}.txt"
        # The labels come first, because trainers take an image without labels as background.
        with publish_files(
            {label_path: "".join(rows).encode(), self._directory / "images" / split / image.path: content}
        ):
            pass


class VocWriter(FormatWriter):
    """Writes Pascal VOC, whose corners are the 1-based indices of a box's first and last pixels."""

    def _write_metadata(self) -> None:
        if invalid_name := next(filter(_INVALID_XML_PATTERN.search, self._class_indices), None):
            raise TcldsError(f"the class name {invalid_name!r} cannot be written in XML: choose another format")
        for name in ("Annotations", voc.IMAGE_DIRECTORY_NAME, VOC_LIST_DIRECTORY):
            (self._directory / name).mkdir(parents=True, exist_ok=True)

    def _write_image(self, image: LabelledImage, content: bytes) -> None:
        document = _add_children(Element("annotation"), folder=voc.IMAGE_DIRECTORY_NAME, filename=image.path)
        _add_children(SubElement(document, "size"), width=image.size[0], height=image.size[1], depth=3)
        for item in image.boxes:
            element = SubElement(document, "object")
            _add_children(element, name=item.label, pose="Unspecified", truncated=0, difficult=0)
            left, top, right, bottom = map(round, denormalize_box(item.box, image.size))
            corners = (left + 1, top + 1, max(right, left + 1), max(bottom, top + 1))
            _add_children(SubElement(element, "bndbox"), **dict(zip(voc.CORNER_TAGS, corners, strict=True)))
        ElementTree.indent(document)
        contents = {
            self._directory / "Annotations" / f"{image.path.stem}.xml": ElementTree.tostring(document, "utf-8"),
            self._directory / voc.IMAGE_DIRECTORY_NAME / image.path: content,
        }
        with publish_files(contents):
            _append_line(self._directory / VOC_LIST_DIRECTORY / f"{image.split or DEFAULT_SUBSET}.txt", image.path.stem)


@contextmanager
def publish_files(contents: Mapping[Path, bytes]) -> Iterator[None]:
    """Create the files in `contents`, in order, and remove them all if that or the block fails.

    No file gets its name until all are complete. Unlike `write_atomically`, this does not wait for the storage device,
    since it runs for every frame.
    """
    partial_paths = {path: path.with_name(f".{path.suffix[1:]}.partial") for path in contents}
    try:
        for path, content in contents.items():
            partial_paths[path].write_bytes(content)
        for path, partial_path in partial_paths.items():
            partial_path.replace(path)
        yield
    except BaseException:
        for path in (*reversed(partial_paths), *partial_paths.values()):
            path.unlink(missing_ok=True)
        raise


def _append_line(path: Path, line: str) -> None:
    """Append `line` to the file at `path`, or leave the file unchanged if the disk is full."""
    original_size = path.stat().st_size if path.exists() else 0
    path.touch()
    try:
        with path.open("ab") as file:
            file.write(f"{line}\n".encode())
    except BaseException:
        os.truncate(path, original_size)
        raise


def _add_children(element: Element, /, **children: object) -> Element:
    for tag, value in children.items():
        SubElement(element, tag).text = str(value)
    return element
