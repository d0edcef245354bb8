"""The public results of detection."""

from collections.abc import Iterable
from dataclasses import dataclass, replace

from tclds_rt.images.boxes import Box
from tclds_rt.recognition.origin import Origin


@dataclass(frozen=True, slots=True)
class Detection:
    """One object in a frame.

    Attributes:
        label: The class name.
        confidence: The probability, from 0 to 1, that `label` is correct and `box` has an IoU of 0.5 with the object.
        box: The object's `left`, `top`, `right` and `bottom`, in normalized coordinates.
    """

    label: str
    confidence: float
    box: Box

    def __str__(self) -> str:
        return f"{self.label} ({self.confidence:.0%})"

    def as_dict(self) -> dict[str, object]:
        """Return the fields that `tclds-rt find --json` prints for one detection."""
        return {"label": self.label, "confidence": self.confidence, "box": self.box}


class Detections(list[Detection]):
    """A list of the detections in one frame, most confident first.

    Attributes:
        origin: The model and the gallery contents that produced the detections.
    """

    def __init__(self, detections: Iterable[Detection] = (), origin: Origin | None = None) -> None:
        super().__init__(detections)
        self.origin = origin or Origin()

    def __str__(self) -> str:
        entries = (f"{detection} at {','.join(f'{edge:.2f}' for edge in detection.box)}" for detection in self)
        return "; ".join(entries) or "nothing"

    @property
    def labels(self) -> list[str]:
        """The detections' labels, sorted, so that two frames with the same objects have equal lists."""
        return sorted(detection.label for detection in self)

    def to_full_frame(self, roi: Box) -> "Detections":
        """Convert the detections in a crop to the coordinates of the full frame.

        Args:
            roi: The crop's box in the full frame, in normalized coordinates.

        Returns:
            A copy whose boxes refer to the full frame.
        """
        converted = (replace(detection, box=detection.box.to_frame_coordinates(roi)) for detection in self)
        return Detections(converted, self.origin)

    def as_dict(self) -> dict[str, object]:
        """Return the fields that `tclds-rt find --json` prints for one frame."""
        return {"detections": [detection.as_dict() for detection in self], **self.origin.as_dict()}
