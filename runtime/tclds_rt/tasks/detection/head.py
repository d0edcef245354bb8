"""Runs the detector head's graphs on the CPU. They hold all the arithmetic, except two matrix inverses."""

import functools
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from tclds_rt.backends.base import SCORE_TOLERANCE, ScoreInputs
from tclds_rt.backends.head_graphs import open_graph, open_inverter
from tclds_rt.bundle.detector import CROPS_STAGE, SCENE_STAGE, DetectorBundle, DetectorStage

GRAPH_OUTPUTS = {
    "locate": ["box"],
    "pool": ["parts"],
    "select": ["selected", "template", "outside_mean", "spread", "part_spread"],
    "scatter": ["scene_centre", "scene_scatter", "outside_centre", "scatter"],
    "weigh": ["scene_vectors", "scene_offsets", "vectors", "offsets", "parts", "centre"],
    SCENE_STAGE.name: ["answers"],
    CROPS_STAGE.name: ["answers"],
}
_MIN_AGREEING_FRACTION = 0.8  # Of the output values. Rounding decides between boxes that almost tie.
_REFERENCE_PEAKS = np.array([[1], [0.9], [0.8]], np.float32)  # One for each class. Equal peaks come in any order.
_REFERENCE_GRID = np.array([32, 32], np.float32)
_PART_COUNT = 9


class ClassSummary(NamedTuple):
    """The outputs of selection for one class."""

    mean: np.ndarray
    template: np.ndarray
    context_mean: np.ndarray
    aspect: np.ndarray
    """The mean and the variance of log(width / height)."""


class DetectorHead:
    def __init__(self, bundle: DetectorBundle) -> None:
        # Read now, since the directory may be replaced, but opened on first use.
        files = {graph: bundle.read(f"{graph}.onnx") for graph in GRAPH_OUTPUTS}
        self._get_graph = functools.cache(lambda graph: open_graph(bundle, f"{graph}.onnx", files[graph]))
        self._get_inverter = functools.cache(open_inverter)

    def run_graph(self, graph: str, **inputs: np.ndarray) -> dict[str, np.ndarray]:
        """Return the outputs of `graph`, one of GRAPH_OUTPUTS, by name."""
        return self._get_graph(graph)(**{name: array.astype(np.float32, copy=False) for name, array in inputs.items()})

    def build_score_inputs(
        self, classes: Sequence[ClassSummary], samples: Mapping[str, np.ndarray]
    ) -> tuple[ScoreInputs, ScoreInputs]:
        """Return the scene's and the crops' score inputs for `classes`, whitened by the patches (n, d) in `samples`."""
        means, templates, context_means, aspects = (np.stack(arrays) for arrays in zip(*classes, strict=True))
        statistics = self.run_graph("scatter", **samples)
        statistics["scene_inverse"] = self._get_inverter()(statistics.pop("scene_scatter"))
        statistics["inverse"] = self._get_inverter()(statistics.pop("scatter"))
        whitened = self.run_graph("weigh", means=means, templates=templates, outsides=context_means, **statistics)
        scene = {"vectors": whitened["scene_vectors"], "offsets": whitened["scene_offsets"], "aspects": aspects}
        crops = {name: whitened[name] for name in ("vectors", "offsets", "parts")}
        shared = {"centre": whitened["centre"], "inverse": statistics["inverse"]}
        return ScoreInputs(scene, {}), ScoreInputs(crops, shared)


class StageScorer(NamedTuple):
    """The `Scorer` of one stage of the detector."""

    head: DetectorHead
    stage: DetectorStage

    def score_descriptors(self, descriptors: np.ndarray, graph_inputs: Mapping[str, np.ndarray]) -> np.ndarray:
        return self.head.run_graph(self.stage.name, descriptors=descriptors, **graph_inputs)["answers"]

    def build_reference_inputs(self, descriptors: np.ndarray) -> ScoreInputs:
        """Make a class of each of the first patches in `descriptors`."""
        class_count = len(_REFERENCE_PEAKS)
        center = descriptors[0].mean(0)
        centered = descriptors[0] - center
        vectors = _REFERENCE_PEAKS * centered[:class_count] / np.square(centered[:class_count]).sum(-1, keepdims=True)
        per_class = {"vectors": vectors, "offsets": vectors @ center}
        if self.stage == SCENE_STAGE:
            per_class["aspects"] = np.ones((class_count, 2), np.float32)
            return ScoreInputs(per_class, {"grid": _REFERENCE_GRID})
        per_class["parts"] = np.stack([centered[start : start + _PART_COUNT] for start in range(class_count)])
        return ScoreInputs(per_class, {"centre": center, "inverse": np.eye(len(center), dtype=np.float32)})

    def is_within_tolerance(self, scores: np.ndarray, expected: np.ndarray) -> bool:
        return np.isclose(scores, expected, SCORE_TOLERANCE, SCORE_TOLERANCE).mean() >= _MIN_AGREEING_FRACTION
