"""Reads LabelMe: one JSON file for each image, with its shapes in pixels."""

import json
import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from tclds_rt.images.annotations.geometry import MIN_POLYGON_POINTS, compute_bounds, create_polygon_object
from tclds_rt.images.annotations.index import FileIndex, split_path
from tclds_rt.images.annotations.masks import PngMask, Point, Polygons
from tclds_rt.images.annotations.pairing import pair_files
from tclds_rt.images.annotations.parsing import parse_label, parse_size, read_text, report_parse_errors
from tclds_rt.images.annotations.records import NO_AREA_REASON, UNKNOWN_SIZE, Annotation, LabelledBox, ReadResult
from tclds_rt.images.boxes import Box

_POLYGON_TYPES = ("polygon", "oriented_rectangle", "rotation")
_CIRCLE_POINT_COUNT = 32  # A multiple of four, so that the polygon has the circle's bounds.


def read_annotations(index: FileIndex, result: ReadResult) -> None:
    """Add the LabelMe annotations in `index` to `result`."""
    documents = {}
    stated_paths = {}
    for file in index.get_files(".json"):
        text = read_text(file)
        if '"shapes"' in text and ('"imagePath"' in text or '"points"' in text):
            with report_parse_errors(file):
                document = json.loads(text)
                if isinstance(document, dict) and isinstance(document.get("shapes"), list):
                    document.pop("imageData", None)  # A copy of the whole image.
                    documents[file] = document
                    stated_paths[file] = split_path(document.get("imagePath") or "")
    pairs = pair_files(index, stated_paths, "images", result)
    for file, image in pairs.images.items():
        document = documents[file]
        groups: dict[object, list[LabelledBox]] = {}
        with report_parse_errors(file):
            size = parse_size(document.get("imageWidth"), document.get("imageHeight"))
            for shape_index, shape in enumerate(document["shapes"]):
                if not (part := _parse_shape(shape, file)):
                    result.record_skipped(NO_AREA_REASON, file)
                    continue
                # Polygons with the same label and `group_id` are the parts of one occluded object.
                is_grouped = shape.get("group_id") is not None and isinstance(part.mask, Polygons)
                groups.setdefault((part.label, shape["group_id"]) if is_grouped else shape_index, []).append(part)
        boxes = list(map(_merge_parts, groups.values()))
        result.annotations.append(Annotation(image, file, boxes, size, is_image_inferred=pairs.is_inferred))


def _parse_shape(shape: dict[str, Any], file: Path) -> LabelledBox | None:
    """Return the object of `shape`, or None if it is a point or a line."""
    label = parse_label(shape["label"], file)
    points = [(float(x), float(y)) for x, y in shape["points"]]
    shape_type = shape.get("shape_type") or "polygon"
    if shape_type == "rectangle":
        return LabelledBox(label, compute_bounds(points))
    if shape_type == "circle":
        return create_polygon_object(label, [_approximate_circle(*points)])
    if shape_type == "mask":
        left, top, right, bottom = map(int, compute_bounds(points))  # The last pixel is included.
        return LabelledBox(
            label, Box(left, top, right + 1, bottom + 1), PngMask(shape["mask"], (left, top), UNKNOWN_SIZE)
        )
    if shape_type in _POLYGON_TYPES and len(points) >= MIN_POLYGON_POINTS:
        return create_polygon_object(label, [points])
    return None


def _approximate_circle(center: Point, edge_point: Point) -> list[Point]:
    radius = math.dist(center, edge_point)
    angles = (math.tau * step / _CIRCLE_POINT_COUNT for step in range(_CIRCLE_POINT_COUNT))
    return [(center[0] + radius * math.cos(angle), center[1] + radius * math.sin(angle)) for angle in angles]


def _merge_parts(parts: Sequence[LabelledBox]) -> LabelledBox:
    outlines = [outline for part in parts if isinstance(part.mask, Polygons) for outline in part.mask.outlines]
    return create_polygon_object(parts[0].label, outlines) if outlines else parts[0]
