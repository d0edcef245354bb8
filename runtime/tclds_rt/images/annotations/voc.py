"""Reads Pascal VOC: one XML file for each image, in `Annotations/` next to `JPEGImages/`, or next to the image."""

import math
import re
from pathlib import Path
from xml.etree import ElementTree
from xml.etree.ElementTree import Element

from tclds_rt.images.annotations.geometry import (
    MIN_POLYGON_POINTS,
    create_centered_box,
    create_polygon_object,
    create_rotated_object,
    parse_points,
)
from tclds_rt.images.annotations.index import FileIndex, split_path
from tclds_rt.images.annotations.masks import Polygons
from tclds_rt.images.annotations.pairing import pair_files
from tclds_rt.images.annotations.parsing import parse_label, parse_size, read_text, report_parse_errors
from tclds_rt.images.annotations.records import NO_AREA_REASON, Annotation, LabelledBox, ReadResult
from tclds_rt.images.boxes import Box

IMAGE_DIRECTORY_NAME = "JPEGImages"
CORNER_TAGS = ("xmin", "ymin", "xmax", "ymax")
_ROOT_TAG_PATTERN = re.compile(r"<annotation[\s>]")
_CVAT_PATTERN = re.compile(r"<annotations>\s*<version>")
_CVAT_REASON = "files in CVAT's own XML format, which must be exported as COCO, YOLO or Pascal VOC"
_VERTEX_TAG_PATTERN = re.compile(r"[xy]\d*")


def read_annotations(index: FileIndex, result: ReadResult) -> None:
    """Add the Pascal VOC annotations in `index` to `result`."""
    documents = {}
    for file in index.get_files(".xml"):
        text = read_text(file, errors="replace")
        if _CVAT_PATTERN.search(text):
            result.record_skipped(_CVAT_REASON, file)
        elif _ROOT_TAG_PATTERN.search(text):
            with report_parse_errors(file):
                document = ElementTree.fromstring(text.lstrip())
            if document.tag == "annotation":
                documents[file] = document
    stated_paths = {file: split_path(document.findtext("filename", "").strip()) for file, document in documents.items()}
    pairs = pair_files(index, stated_paths, IMAGE_DIRECTORY_NAME, result)
    for file, image in pairs.images.items():
        document = documents[file]
        with report_parse_errors(file):
            size = parse_size(document.findtext("size/width"), document.findtext("size/height"))
            origin = _find_origin(document)
            objects = [_parse_object(element, origin, file) for element in document.iterfind("object")]
        if None in objects:
            result.record_skipped(NO_AREA_REASON, file)
        boxes = list(filter(None, objects))
        result.annotations.append(Annotation(image, file, boxes, size, is_image_inferred=pairs.is_inferred))


def _find_origin(document: Element) -> int:
    """Return the coordinate of the first pixel: 1 as VOC specifies, or 0 if a corner is 0 or is not an integer."""
    texts = (box.findtext(tag, "").strip() for box in document.iterfind("object/bndbox") for tag in CORNER_TAGS)
    return int(all(text.isdecimal() and int(text) > 0 for text in texts))


def _parse_object(element: Element, origin: int, file: Path) -> LabelledBox | None:
    """Return the object of `element`, or None if it has no area."""
    outlines = []
    for polygon in element.iterfind("polygon"):
        points = parse_points(child.text for child in polygon.iter() if _VERTEX_TAG_PATTERN.fullmatch(child.tag))
        if len(points) >= MIN_POLYGON_POINTS:
            outlines.append([(x - origin, y - origin) for x, y in points])
    if not outlines and element.find("bndbox") is None and element.find("robndbox") is None:
        return None
    label = parse_label(element.findtext("name", "").strip(), file)
    if element.find("robndbox") is not None:  # From roLabelImg.
        *geometry, radians = _parse_numbers(element, "robndbox", ("cx", "cy", "w", "h", "angle"))
        return create_rotated_object(label, create_centered_box(*geometry), math.degrees(radians))
    if element.find("bndbox") is None:
        return create_polygon_object(label, outlines)
    left, top, right, bottom = _parse_numbers(element, "bndbox", CORNER_TAGS)
    box = Box(min(left, right) - origin, min(top, bottom) - origin, max(left, right), max(top, bottom))
    if outlines:
        return LabelledBox(label, box, Polygons(outlines))
    cvat_rotation = element.findtext("attributes/attribute[name='rotation']/value")
    return create_rotated_object(label, box, float(cvat_rotation or 0))


def _parse_numbers(element: Element, parent_tag: str, tags: tuple[str, ...]) -> list[float]:
    texts = {tag: text for tag in tags if (text := element.findtext(f"{parent_tag}/{tag}"))}
    return [float(texts[tag]) for tag in tags]
