"""Parses the rows of YOLO label files: a class index, a box or a polygon, and an optional confidence and track id."""

import enum
import re
from collections.abc import Iterable, Sequence
from typing import TypeAlias

from tclds_rt.images.annotations.geometry import create_centered_box, create_polygon_object, parse_points
from tclds_rt.images.annotations.records import LabelledBox

Row: TypeAlias = Sequence[str]
"""The fields of one line. The first is the class index."""

_NUMBER_PATTERN = re.compile(r"[-+]?[.,]?\d[\d.,]*(?:e[-+]?\d+)?|nan", re.IGNORECASE)
_BOX_VALUE_COUNT = 4
_TRIANGLE_VALUE_COUNT = 6  # Also the count of a box with a confidence and a track id.
_MAX_COORDINATE = 2  # Exclusive. It is not 1, because a box may extend past the image.
_ROUNDING_TOLERANCE = 0.01


class RowEnding(enum.Enum):
    """What the last two values of a row with an even count of six or more are."""

    VERTEX = enum.auto()
    CONFIDENCE_AND_ID = enum.auto()


def split_rows(text: str) -> list[Row]:
    """Return the fields of each line of `text` that is not blank."""
    return [fields for line in text.splitlines() if (fields := line.split())]


def is_numeric(row: Row) -> bool:
    """Return whether `row` resembles a label: its first field is followed by four numbers, or by fractions."""
    values = row[1:]
    has_fractions = len(values) > 1 and all("." in value for value in values)
    return (has_fractions or len(values) >= _BOX_VALUE_COUNT) and all(map(_NUMBER_PATTERN.fullmatch, values))


def is_label_row(row: Row) -> bool:
    """Return whether `row` starts with a class and four normalized coordinates."""
    try:
        values = list(map(float, row[1 : 1 + _BOX_VALUE_COUNT]))
    except ValueError:
        return False
    return len(values) == _BOX_VALUE_COUNT and all(abs(value) < _MAX_COORDINATE for value in values)


def find_endings(rows: Iterable[Row]) -> set[RowEnding]:
    """Return the endings of those `rows` that can be read in only one way."""
    return set(filter(None, map(_find_ending, rows)))


def parse_row(row: Row, label: str, has_keypoints: bool, endings: set[RowEnding]) -> LabelledBox:
    """Return the object of `row`. If its last value may be a coordinate or a track id, other rows' `endings` decide."""
    values = list(map(float, row[1:]))
    if len(values) < _BOX_VALUE_COUNT:
        raise ValueError(f"the row {' '.join(row)!r} has fewer than {_BOX_VALUE_COUNT} coordinates")
    if has_keypoints:
        values = values[:_BOX_VALUE_COUNT]
    elif len(values) % 2:
        values.pop()
    elif len(values) > _BOX_VALUE_COUNT and _choose_ending(row, endings) is RowEnding.CONFIDENCE_AND_ID:
        values = values[:-2]
    if max(values) >= _MAX_COORDINATE:
        raise ValueError("YOLO coordinates must be normalized to 0..1, not in pixels")
    if len(values) == _BOX_VALUE_COUNT:
        return LabelledBox(label, create_centered_box(*values))
    return create_polygon_object(label, [parse_points(values)])


def _find_ending(row: Row) -> RowEnding | None:
    """Return the ending of `row`, or None if it has no such values or they can be read in both ways."""
    value_count = len(row) - 1
    if value_count < _TRIANGLE_VALUE_COUNT or value_count % 2 or not is_label_row(row):
        return None
    if not row[-1].isdecimal():
        return RowEnding.VERTEX
    if int(row[-1]) >= _MAX_COORDINATE:
        return RowEnding.CONFIDENCE_AND_ID
    box = create_centered_box(*map(float, row[1 : 1 + _BOX_VALUE_COUNT]))
    is_in_image = min(box) >= -_ROUNDING_TOLERANCE and max(box) <= 1 + _ROUNDING_TOLERANCE
    return RowEnding.VERTEX if value_count == _TRIANGLE_VALUE_COUNT and not is_in_image else None


def _choose_ending(row: Row, endings: set[RowEnding]) -> RowEnding:
    if ending := _find_ending(row):
        return ending
    if len(endings) > 1:
        raise ValueError(f"the row {' '.join(row)!r} may end with a polygon's vertex, or a confidence and a track id")
    # A triangle with a vertex on the image's edge is much rarer than a tracked box.
    default = RowEnding.CONFIDENCE_AND_ID if len(row) - 1 == _TRIANGLE_VALUE_COUNT else RowEnding.VERTEX
    return next(iter(endings), default)
