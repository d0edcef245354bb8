"""Runs the classifier head's graphs on the CPU. They hold all the arithmetic, except one matrix inverse."""

import functools
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from tclds_rt.backends.base import SCORE_TOLERANCE, ScoreInputs, Scores
from tclds_rt.backends.head_graphs import open_graph, open_inverter, open_ranking_graph, rank_scores
from tclds_rt.bundle.ranking import CLASS_INDICES, CLASS_PROBABILITIES
from tclds_rt.bundle.reading import SCORE_FILE, Bundle
from tclds_rt.iterators import map_with_prefetch

ENROLLMENT_GRAPHS = ("summarise", "select", "scatter", "weigh")
MAX_PATCH_IMAGES = 16  # The images of a class that contribute patch descriptors.
MAX_BACKGROUND_IMAGES = 4  # The background images whose patches are suppressed in every class.
_OUTPUTS_UNUSED_BY_SCORING = ("summaries", "selection", "one_place")


class Contrast(NamedTuple):
    """The negatives that selection contrasts a class with."""

    total: np.ndarray
    """The sum of the negative classes' mean descriptors."""
    class_count: np.ndarray
    background_descriptors: np.ndarray


class SelectedSupport(NamedTuple):
    """The outputs of selection for a group of classes. Scoring needs nothing else from their images."""

    per_class: dict[str, np.ndarray]
    moment: np.ndarray
    """The sum of the classes' second moments, (d, d)."""


class ClassifierHead:
    """The head of `bundle`. A class is given as the descriptors (P, m, d) of its P images.

    Few classes are in memory at a time, so iterables may read them on demand.
    """

    def __init__(self, bundle: Bundle) -> None:
        self.bundle = bundle
        # Read now, since the directory may be replaced, but opened on first use. Racing threads each open a complete
        # session, so no lock is needed, and a fork cannot inherit one that is held.
        files = {name: bundle.read(name) for name in (*(f"{graph}.onnx" for graph in ENROLLMENT_GRAPHS), SCORE_FILE)}
        self._get_graph = functools.cache(lambda name: open_graph(bundle, name, files[name]))
        self._get_inverter = functools.cache(open_inverter)

    def fit(self, classes: Sequence[np.ndarray], background_count: int = 0) -> ScoreInputs:
        """Return the score inputs for `classes`, of which the last `background_count` are background images."""
        named_count = len(classes) - background_count
        flagged_classes = [(descriptors, index >= named_count) for index, descriptors in enumerate(classes)]
        contrast = self.compute_contrast(classes, classes[named_count:][:MAX_BACKGROUND_IMAGES])
        return self.build_score_inputs([self.select_support(flagged_classes, contrast)])

    def compute_contrast(self, classes: Iterable[np.ndarray], backgrounds: Iterable[np.ndarray] = ()) -> Contrast:
        """Return the contrast of the negative `classes` and the images in `backgrounds`."""
        means = [self._run_graph("summarise", photos=_to_batch(descriptors))["summaries"][0] for descriptors in classes]
        shape = self.bundle.descriptor_shape
        full_views = [descriptors[0, : shape[0]] for descriptors in backgrounds] or [np.zeros(shape)]
        return Contrast(np.sum(means, 0), np.array(len(means), np.float32), np.array(full_views, np.float32))

    def select_support(
        self, classes: Iterable[tuple[np.ndarray, bool]], contrast: Contrast, threads: int = 1
    ) -> SelectedSupport:
        """Run selection for `classes`, each a pair of descriptors and whether it is a background image."""
        class_outputs = []
        moment = np.zeros((len(contrast.total),) * 2)
        selections = map_with_prefetch(lambda pair: self.select_class(*pair, contrast), classes, threads, 1)
        for outputs in selections:
            moment += outputs.pop("moment")
            class_outputs.append({name: outputs[name] for name in outputs if name not in _OUTPUTS_UNUSED_BY_SCORING})
        return SelectedSupport(_concatenate_by_name(class_outputs), moment.astype(np.float32))

    def select_class(self, descriptors: np.ndarray, is_background: bool, contrast: Contrast) -> dict[str, np.ndarray]:
        """Return every output of the `summarise` and `select` graphs for one class's `descriptors`, by name."""
        batch = _to_batch(descriptors)
        inputs = {
            "photos": batch,
            "sample": batch[0, :MAX_PATCH_IMAGES],
            "is_background": np.array([is_background], np.float32),
            "total": contrast.total,
            "count": contrast.class_count,
            "ignored": contrast.background_descriptors,
        }
        outputs = self._run_graph("summarise", **inputs) | self._run_graph("select", **inputs)
        return outputs | {"named": 1 - inputs["is_background"]}

    def build_score_inputs(self, groups: Sequence[SelectedSupport]) -> ScoreInputs:
        """Return the whitened prototypes of the classes in `groups`, in that order."""
        per_class = _concatenate_by_name([group.per_class for group in groups])
        moment = np.sum([group.moment for group in groups], 0)
        class_count = np.array(len(per_class["means"]), np.float32)
        scatter = self._run_graph("scatter", **per_class, moment=moment, count=class_count)["scatter"]
        inverse = self._get_inverter()(scatter)
        whitened = self._run_graph("weigh", **per_class, inverse=inverse, count=class_count)
        shared = {"centre": whitened.pop("centre"), "inverse": inverse}
        shared["prior"] = np.array(self.bundle.manifest.prior, np.float32)  # An input, so refitting builds no engine.
        return ScoreInputs(per_class | whitened, shared)

    def open_score_graphs(self) -> None:
        """Open the graphs that a frame needs, so that the first frame does not wait for them."""
        self._get_graph(SCORE_FILE)
        open_ranking_graph()

    def score(self, descriptors: np.ndarray, score_inputs: ScoreInputs) -> Scores:
        """Return the score graph's outputs, before ranking, for the `descriptors` (B, m, d) of B images."""
        return self._run_score_graph(descriptors.astype(np.float32), score_inputs.to_graph_inputs())

    def score_descriptors(self, descriptors: np.ndarray, graph_inputs: Mapping[str, np.ndarray]) -> np.ndarray:
        scores = self._run_score_graph(descriptors, graph_inputs)
        return rank_scores(scores, graph_inputs["prior"], graph_inputs["named"])

    def build_reference_inputs(self, descriptors: np.ndarray) -> ScoreInputs:
        return self.fit(list(descriptors[:-1, None]))  # The last image stays unknown.

    def is_within_tolerance(self, scores: np.ndarray, expected: np.ndarray) -> bool:
        """Allow one image to differ: where two regions almost tie at the gate, rounding decides between them."""
        is_close = np.isclose(_blend_indices(scores), _blend_indices(expected), SCORE_TOLERANCE, SCORE_TOLERANCE)
        return (~is_close.all(-1)).sum() <= 1

    def _run_score_graph(self, descriptors: np.ndarray, graph_inputs: Mapping[str, np.ndarray]) -> Scores:
        return Scores(*self._get_graph(SCORE_FILE)(descriptors=descriptors, **graph_inputs).values())

    def _run_graph(self, graph: str, **inputs: np.ndarray) -> dict[str, np.ndarray]:
        return self._get_graph(f"{graph}.onnx")(**inputs)


def _blend_indices(outputs: np.ndarray) -> np.ndarray:
    """Return `outputs` with the class indices summed by their probabilities, since tied classes come in any order."""
    blended = (outputs[:, CLASS_INDICES] * outputs[:, CLASS_PROBABILITIES]).sum(-1)
    return np.column_stack([blended, np.delete(outputs, CLASS_INDICES, 1)])


def _to_batch(descriptors: np.ndarray) -> np.ndarray:
    return descriptors.astype(np.float32, copy=False)[None]


def _concatenate_by_name(groups: Sequence[Mapping[str, np.ndarray]]) -> dict[str, np.ndarray]:
    return {name: np.concatenate([group[name] for group in groups]) for name in groups[0]}
