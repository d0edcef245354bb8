"""The CPU back end: an ONNX Runtime or OpenVINO backbone, followed by the score graph."""

import platform
from collections.abc import Iterable, Iterator
from typing import Protocol

import numpy as np

from tclds_rt.backends.base import ScoreInputs, Scorer
from tclds_rt.images.crops import NetworkInput, Preprocessor
from tclds_rt.images.frames import Pixels


class CpuBackbone(Protocol):
    graph: str
    """The graph's file name in the bundle."""
    engine: str
    """The inference library's name and version."""

    def __call__(self, image: Pixels) -> np.ndarray:
        """Return the descriptors (1, m, d) of `image`."""


class CpuBackend:
    """Implements `Backend` on the CPU. The class name is part of the self-check's cache key."""

    name = "cpu"
    batch_size = 1  # A larger batch is no faster, and its images would share their dynamic INT8 scales.

    def __init__(self, backbone: CpuBackbone, precision: str, scorer: Scorer, preprocessor: Preprocessor) -> None:
        self.precision = precision
        self.device_name = f"{platform.machine()}, {backbone.engine}"
        self._backbone = backbone
        self._scorer = scorer
        self._preprocessor = preprocessor
        self._graph_inputs: dict[str, np.ndarray] = {}

    def extract_descriptors(self, images: Iterable[Pixels]) -> np.ndarray:
        descriptors = [self._backbone(image) for image in images]
        return descriptors[0] if len(descriptors) == 1 else np.concatenate(descriptors)

    def set_score_inputs(self, score_inputs: ScoreInputs) -> None:
        self._graph_inputs = score_inputs.to_graph_inputs()

    def compute_scores(self, inputs: Iterable[NetworkInput]) -> Iterator[np.ndarray]:
        for image in map(self._preprocessor.prepare_on_host, inputs):
            yield self._scorer.score_descriptors(self.extract_descriptors([image]), self._graph_inputs)

    def close(self) -> None:
        vars(self).pop("_backbone", None)
