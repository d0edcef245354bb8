"""The result types of tracking, and their conversion for the supervision library."""

import zlib
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from tclds_rt.errors import TcldsError, import_native_module
from tclds_rt.live.lines import Line
from tclds_rt.recognition.origin import Origin
from tclds_rt.tasks.detection.result import Detection, Detections


@dataclass(frozen=True, slots=True)
class Track(Detection):
    """A tracked object. Its box is from the current frame, and its label and confidence are from all of its frames."""

    id: int
    """The track id. Each source counts from 1."""

    def __str__(self) -> str:
        return f"#{self.id} {Detection.__str__(self)}"

    def as_dict(self) -> dict[str, object]:
        """Return the JSON fields of the detection, with `id`."""
        return {**Detection.as_dict(self), "id": self.id}


@dataclass(frozen=True, slots=True)
class Crossing:
    """The event of a tracked object crossing the counting line."""

    id: int
    """The object's track id."""
    label: str
    """The object's class name."""
    direction: str
    """In image directions: left or right across a mostly vertical line, and otherwise up or down."""

    def __str__(self) -> str:
        return f"#{self.id} {self.label} crossed {self.direction}"

    def as_dict(self) -> dict[str, object]:
        """Return the JSON fields of the event."""
        return {"event": "crossed", "id": self.id, "label": self.label, "direction": self.direction}


class Tracks(Detections):
    """The `Track` objects that are visible in one frame, in order of decreasing confidence."""

    def __init__(
        self,
        tracks: Iterable[Track],
        origin: Origin,
        line: Line | None,
        crossings: Sequence[Crossing],
        totals: Mapping[str, Mapping[str, int]],
    ) -> None:
        super().__init__(tracks, origin)
        self.line = line
        """The counting line in normalized coordinates, or None."""
        self.crossings = crossings
        """The crossings that were completed in this frame."""
        self.totals = totals
        """The source's cumulative crossing counts, keyed by label and then by direction."""


def format_totals(totals: Mapping[str, Mapping[str, int]]) -> list[str]:
    """Return a string such as "nut: 1 left, 3 right" for each label in `totals`."""
    return [
        f"{label}: {', '.join(f'{count} {direction}' for direction, count in sorted(counts.items()))}"
        for label, counts in sorted(totals.items())
    ]


def to_supervision(found: Sequence[Detection], frame: np.ndarray, classes: Iterable[str] | None = None) -> Any:
    """Convert detections or tracks for the supervision library.

    Args:
        found: The return value of `find`, or a result of `track`.
        frame: The image in which they were detected. Its size converts the boxes to pixels.
        classes: The labels, in `class_id` order. By default, a `class_id` is a hash of its label.

    Returns:
        A `supervision.Detections` with `data["class_name"]`, and with `tracker_id` for tracks.

    Raises:
        TcldsError: A detected label is not in `classes`, or supervision is not installed.
    """
    labels = [detection.label for detection in found]
    if classes is None:
        class_ids = {label: zlib.crc32(label.encode()) >> 1 for label in labels}
    else:
        class_ids = {label: index for index, label in enumerate(classes)}
    if missing_labels := sorted({*labels} - {*class_ids}):
        raise TcldsError(f"the detected label {missing_labels[0]!r} is not in the classes argument")
    track_ids = [detection.id for detection in found if isinstance(detection, Track)]
    return import_tracking_dependency("supervision").Detections(
        xyxy=np.reshape([detection.box for detection in found], (-1, 4)) * (frame.shape[1::-1] * 2),
        confidence=np.array([detection.confidence for detection in found]),
        class_id=np.array([class_ids[label] for label in labels], int),
        tracker_id=np.array(track_ids, int) if track_ids or isinstance(found, Tracks) else None,
        data={"class_name": np.array(labels, str)},
    )


def import_tracking_dependency(module_name: str) -> Any:
    """Import and return `module_name`, a part of the `track` extra. Raise `TcldsError` if that fails."""
    try:
        return import_native_module(module_name)
    except ImportError as error:
        raise TcldsError(f'{module_name} cannot be imported ({error}): pip install ".[track]"') from error
