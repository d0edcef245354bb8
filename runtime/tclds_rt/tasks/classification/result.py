"""The public result of classification."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from tclds_rt.images.boxes import FULL_FRAME_BOX, Box
from tclds_rt.images.views import FULL_VIEW
from tclds_rt.recognition.origin import Origin
from tclds_rt.tasks.classification.attribution import Attribution
from tclds_rt.tasks.classification.prediction import Prediction


@dataclass(frozen=True, slots=True)
class Candidate:
    """One class that an image may show.

    Attributes:
        label: The class name.
        probability: The calibrated probability, from 0 to 1, that the image shows this class.
    """

    label: str
    probability: float


@dataclass(frozen=True, slots=True)
class Result:
    """The classification of one image.

    Attributes:
        label: The class name, or None for an unknown object. It is None when `confidence` is below the threshold, or
            when the background images together are more probable than the top class.
        confidence: The probability, from 0 to 1, that the top candidate is correct, allowing for unknown objects.
        candidates: Up to five classes, most probable first. The list is empty while the gallery has no classes.
        empty: True if `label` is None because the view shows no object, and False for an unknown object. This needs
            an enrolled background image.
        origin: The model and the gallery contents that produced the result.
    """

    label: str | None
    confidence: float
    candidates: tuple[Candidate, ...]
    empty: bool
    origin: Origin = field(repr=False, compare=False)
    _attribution: Attribution = field(repr=False, compare=False)
    _margin: float = field(repr=False, compare=False)
    _class_names: Sequence[str] = field(repr=False, compare=False)
    """The same object for as long as the gallery's classes are unchanged."""

    def __str__(self) -> str:
        if not self.candidates:
            return "unknown (the gallery is empty)"
        if self.empty:
            return "unknown (nothing in view)"
        if self.label is None:
            return f"unknown (nearest: {self.candidates[0].label}, {self.confidence:.0%})"
        return f"{self.label} ({self.confidence:.0%})"

    @property
    def box(self) -> Box:
        """A coarse box around the part of the frame that decided the result, in normalized coordinates."""
        return self._attribution.compute_box()

    def heat_map(self, width: int, height: int) -> np.ndarray:
        """Render how much each part of the frame contributed to the result.

        Args:
            width: The width of the map in pixels.
            height: The height of the map in pixels.

        Returns:
            A float32 array (height, width) with values from 0 to 1.
        """
        return self._attribution.render_heat_map(width, height)

    def to_full_frame(self, roi: Box) -> "Result":
        """Convert the result of a crop to the coordinates of the full frame.

        Args:
            roi: The crop's box in the full frame, in normalized coordinates.

        Returns:
            A copy whose `box` and `heat_map` refer to the full frame.
        """
        return replace(self, _attribution=self._attribution._replace(roi=roi))

    def as_dict(self) -> dict[str, object]:
        """Return the fields that `tclds-rt classify --json` prints."""
        return {
            "label": self.label,
            "confidence": self.confidence,
            "empty": self.empty,
            "candidates": [{"label": entry.label, "probability": entry.probability} for entry in self.candidates],
            "box": self.box,
            **self.origin.as_dict(),
        }


EMPTY_GALLERY_RESULT = Result(
    label=None,
    confidence=0.0,
    candidates=(),
    empty=False,
    origin=Origin(),
    _attribution=Attribution(np.zeros(1), np.array([FULL_FRAME_BOX], float), FULL_VIEW),
    _margin=-1.0,
    _class_names=(),
)


def build_result(prediction: Prediction, names: Sequence[str], threshold: float, origin: Origin) -> Result:
    """Return the public result of `prediction`, whose class indices refer to `names`."""
    candidates = tuple([Candidate(names[index], probability) for index, probability in prediction.candidates])
    margin = prediction.compute_margin(threshold)
    label = candidates[0].label if margin >= 0 else None
    empty = label is None and prediction.is_empty
    return Result(label, candidates[0].probability, candidates, empty, origin, prediction.attribution, margin, names)
