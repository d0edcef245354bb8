"""Writes COCO, whose JSON file must be valid after each image without being rewritten for each."""

import json
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path

from tclds_rt.files import write_atomically
from tclds_rt.images.annotations.geometry import denormalize_box
from tclds_rt.images.annotations.records import LabelledImage
from tclds_rt.images.annotations.writers import DEFAULT_SUBSET, FormatWriter, publish_files

_COORDINATE_DECIMALS = 2
_MIN_PADDING_BYTES = 4096


class PaddedJsonFile:
    """A JSON object at `path` whose arrays `array_names` end in spaces, which new elements overwrite in place.

    When an array's padding is exhausted, the file is replaced by one with twice the capacity.
    """

    def __init__(self, path: Path, array_names: Sequence[str]) -> None:
        self._path = path
        self._header: Mapping[str, object] = {}
        self._arrays = {name: bytearray() for name in array_names}
        self._extents = dict.fromkeys(array_names, range(0))

    def replace_file(self, header: Mapping[str, object], is_padded: bool = True) -> None:
        """Write the whole file, with the members of `header` before the arrays."""
        content = bytearray(json.dumps(header).removesuffix("}").encode())
        extents = {}
        for name, elements in self._arrays.items():
            content += f', "{name}": ['.encode()
            capacity = 2 * len(elements) + _MIN_PADDING_BYTES if is_padded else len(elements)
            extents[name] = range(len(content), len(content) + capacity)
            content += elements.ljust(capacity) + b"]"
        write_atomically(self._path, bytes(content + b"}"))
        self._header = header
        self._extents = extents

    def append_elements(self, elements_by_array: Mapping[str, Sequence[object]]) -> None:
        """Append to the arrays in `elements_by_array`, in order. After a failure, call `replace_file` to undo it."""
        lengths = {name: len(self._arrays[name]) for name in elements_by_array}
        try:
            for name, elements in elements_by_array.items():
                for element in elements:
                    self._arrays[name] += (b", " if self._arrays[name] else b"") + json.dumps(element).encode()
            if any(len(self._arrays[name]) > len(self._extents[name]) for name in lengths):
                self.replace_file(self._header)
                return
            with self._path.open("r+b") as file:
                for name, length in lengths.items():
                    file.seek(self._extents[name].start + length)
                    file.write(self._arrays[name][length:])
                    file.flush()
        except BaseException:
            for name, length in lengths.items():
                del self._arrays[name][length:]
            raise


class CocoWriter(FormatWriter):
    """Writes `images/`, and one file in `annotations/` for each split."""

    def __init__(self, directory: Path, class_names: Sequence[str]) -> None:
        self._files: dict[str, PaddedJsonFile] = {}
        self._image_count = 0
        self._annotation_count = 0
        super().__init__(directory, class_names)

    def close(self) -> None:
        """Remove the padding. If the disk is full, the padded files remain."""
        with suppress(OSError):
            if not self._files:
                self._open_file(DEFAULT_SUBSET)
            for file in self._files.values():
                file.replace_file(self._create_header(), is_padded=False)

    def _write_metadata(self) -> None:
        (self._directory / "images").mkdir(parents=True, exist_ok=True)
        for file in self._files.values():
            file.replace_file(self._create_header())

    def _write_image(self, image: LabelledImage, content: bytes) -> None:
        file = self._open_file(image.split or DEFAULT_SUBSET)
        self._image_count += 1
        annotations = []
        for item in image.boxes:
            self._annotation_count += 1
            left, top, right, bottom = (
                round(value, _COORDINATE_DECIMALS) for value in denormalize_box(item.box, image.size)
            )
            width = round(right - left, _COORDINATE_DECIMALS)
            height = round(bottom - top, _COORDINATE_DECIMALS)
            annotations.append(
                {
                    "id": self._annotation_count,
                    "image_id": self._image_count,
                    "category_id": self._class_indices[item.label] + 1,
                    "bbox": [left, top, width, height],
                    "area": round(width * height, _COORDINATE_DECIMALS),
                    "segmentation": [],
                    "iscrowd": 0,
                }
            )
        entry = {"id": self._image_count, "file_name": image.path.name, "width": image.size[0], "height": image.size[1]}
        # The entry comes last, so that an image is never listed without its file or its boxes.
        with publish_files({self._directory / "images" / image.path: content}):
            file.append_elements({"annotations": annotations, "images": [entry]})

    def _open_file(self, subset: str) -> PaddedJsonFile:
        if subset not in self._files:
            file = PaddedJsonFile(
                self._directory / "annotations" / f"instances_{subset}.json", ("images", "annotations")
            )
            file.replace_file(self._create_header())
            self._files[subset] = file
        return self._files[subset]

    def _create_header(self) -> dict[str, object]:
        categories = [{"id": class_index + 1, "name": name} for name, class_index in self._class_indices.items()]
        return {"info": {}, "licenses": [], "categories": categories}
