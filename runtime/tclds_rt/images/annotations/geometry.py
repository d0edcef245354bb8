"""Converts annotated shapes to boxes, and a file's coordinates to those of the upright image."""

import math
from collections.abc import Iterable, Sequence
from typing import Any

from tclds_rt.errors import TcldsError
from tclds_rt.images.annotations.masks import (
    TRANSPOSED_ORIENTATIONS,
    X_MIRRORED_ORIENTATIONS,
    Y_MIRRORED_ORIENTATIONS,
    PngMask,
    Point,
    Polygons,
    Size,
)
from tclds_rt.images.annotations.records import Annotation, LabelledBox
from tclds_rt.images.boxes import Box

MIN_POLYGON_POINTS = 3


def parse_points(coordinates: Iterable[Any]) -> list[Point]:
    """Return the flat `coordinates` x1, y1, x2, y2, ... as points."""
    values = list(map(float, coordinates))
    if len(values) % 2:
        raise ValueError(f"a polygon has an odd number of coordinates: {len(values)}")
    return list(zip(values[0::2], values[1::2], strict=True))


def compute_bounds(points: Iterable[Point]) -> Box:
    """Return the bounding box of `points`. Raise `ValueError` if a coordinate is not finite."""
    xs, ys = zip(*points, strict=True)
    if not all(map(math.isfinite, xs + ys)):
        raise ValueError("a coordinate is not a finite number")
    return Box(min(xs), min(ys), max(xs), max(ys))


def create_centered_box(x: float, y: float, width: float, height: float) -> Box:
    """Return the box of `width` and `height` whose center is (`x`, `y`)."""
    return Box(x - width / 2, y - height / 2, x + width / 2, y + height / 2)


def create_polygon_object(label: str, outlines: Sequence[Sequence[Point]]) -> LabelledBox:
    """Return an object with the polygons `outlines` and their bounding box."""
    return LabelledBox(label, compute_bounds(point for outline in outlines for point in outline), Polygons(outlines))


def create_rotated_object(label: str, box: Box, degrees: float) -> LabelledBox:
    """Return the object that `box` outlines after a clockwise rotation by `degrees` about its center."""
    if degrees % 180 == 0:
        return LabelledBox(label, box)
    center = complex(box.left + box.right, box.top + box.bottom) / 2
    rotation = complex(math.cos(math.radians(degrees)), math.sin(math.radians(degrees)))
    corners = ((box.left, box.top), (box.right, box.top), (box.right, box.bottom), (box.left, box.bottom))
    rotated_corners = (center + (complex(*corner) - center) * rotation for corner in corners)
    return create_polygon_object(label, [[(corner.real, corner.imag) for corner in rotated_corners]])


def denormalize_box(box: Box, size: Size) -> Box:
    """Return the normalized `box` in the pixels of an image of `size`."""
    return Box(*(float(value) * length for value, length in zip(box, size * 2, strict=True)))


def normalize_objects(
    objects: Sequence[LabelledBox], annotation: Annotation, size: Size, orientation: int
) -> list[LabelledBox]:
    """Return the `objects` of `annotation` in normalized coordinates, with their boxes clipped to the image.

    `size` is the upright size of the image, and `orientation` its EXIF tag. Coordinates refer to the upright image,
    unless the size in the annotation shows that its tool ignored the tag.
    """
    has_stored_size = orientation in TRANSPOSED_ORIENTATIONS and annotation.size == size[::-1] != size
    needs_rotation = has_stored_size and not annotation.is_upright
    reference_size = annotation.size or (1, 1)
    if not all(reference_size) or (has_stored_size and annotation.is_upright):
        reference_size = size

    def normalize_point(point: Point) -> Point:
        x = point[0] / reference_size[0]
        y = point[1] / reference_size[1]
        if not needs_rotation:
            return x, y
        return (
            1 - y if orientation in X_MIRRORED_ORIENTATIONS else y,
            1 - x if orientation in Y_MIRRORED_ORIENTATIONS else x,
        )

    normalized_objects = []
    for label, box, mask in objects:
        if not all(map(math.isfinite, box)):
            raise TcldsError(f"{annotation.source}: a box of {label!r} in {annotation.image.name} is not finite")
        bounds = compute_bounds(map(normalize_point, (box[:2], box[2:])))
        if isinstance(mask, PngMask):
            mask = mask._replace(size=reference_size)
        if isinstance(mask, Polygons):
            mask = Polygons([list(map(normalize_point, outline)) for outline in mask.outlines])
        elif mask and needs_rotation:
            mask = mask._replace(orientation=orientation)
        normalized_objects.append(LabelledBox(label, Box(*(min(max(value, 0), 1) for value in bounds)), mask))
    return normalized_objects
