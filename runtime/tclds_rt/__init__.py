"""Few-shot classification and detection in real time: enroll an object from a few images, with no retraining."""

import importlib
from typing import TYPE_CHECKING

from tclds_rt.errors import TcldsError

if TYPE_CHECKING:
    from tclds_rt.classifier import Classifier
    from tclds_rt.images.boxes import Boxed
    from tclds_rt.live.stream import Observation
    from tclds_rt.live.tracks import to_supervision
    from tclds_rt.tasks.classification.result import Candidate, Result
    from tclds_rt.tasks.detection.result import Detection
    from tclds_rt.video.cameras import Camera

_MODULES_BY_NAME = {
    "Boxed": "images.boxes",
    "Camera": "video.cameras",
    "Candidate": "tasks.classification.result",
    "Classifier": "classifier",
    "Detection": "tasks.detection.result",
    "Observation": "live.stream",
    "Result": "tasks.classification.result",
    "to_supervision": "live.tracks",
}
__all__ = [
    "Boxed",
    "Camera",
    "Candidate",
    "Classifier",
    "Detection",
    "Observation",
    "Result",
    "TcldsError",
    "to_supervision",
]


def __getattr__(name: str) -> object:
    """Import `name` on first use, so that `tclds-rt classes` loads neither OpenCV nor ONNX Runtime."""
    if name not in _MODULES_BY_NAME:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.{_MODULES_BY_NAME[name]}"), name)
