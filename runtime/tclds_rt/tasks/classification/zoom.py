"""Zoom refinement: a second inference pass on a crop, where one region matched much better than the full frame."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple, TypeAlias

import numpy as np

from tclds_rt.bundle import ranking
from tclds_rt.bundle.manifest import Manifest
from tclds_rt.bundle.reading import Bundle
from tclds_rt.images.crops import Crops
from tclds_rt.images.frames import Frame
from tclds_rt.images.views import View
from tclds_rt.recognition.session import InferenceSession
from tclds_rt.tasks.classification.postprocessing import Postprocessor
from tclds_rt.tasks.classification.prediction import Prediction, read_prediction

ZOOM_FRACTION = 0.62  # Of the frame's width and height.
_MIN_REGION_GAIN = 0.07  # The best region's cosine minus the full frame's.
_MIN_REGION_SIMILARITY = 0.3  # Below this, no region justifies a second pass.
_CONFIDENT_PROBABILITY = 0.9  # From this, the first pass is final.

Infer: TypeAlias = Callable[[Iterable[Crops]], Iterable[np.ndarray]]
"""Has the inputs and outputs of `Backend.compute_scores`."""


class _Pass(NamedTuple):
    """The outcome of one inference pass over one frame."""

    prediction: Prediction
    max_probability: float
    """Of any class or background image."""
    needs_zoom: bool


class _Zoom(NamedTuple):
    frame_index: int
    view: View
    crops: Crops


def compute_min_frame_size(manifest: Manifest) -> int:
    """Return the width and height, in pixels, above which the model of `manifest` uses no more of a frame's detail."""
    return round(manifest.image_size / ZOOM_FRACTION) if manifest.second_look else manifest.image_size


def predict_with_zoom(
    session: InferenceSession[Bundle],
    postprocessor: Postprocessor,
    frames: Iterable[Frame],
    class_count: int,
    infer: Infer | None = None,
) -> list[Prediction]:
    """Return a prediction for each of `frames`, among `class_count` named classes and the background images.

    By default `infer` is `session.compute_scores`, and then the caller must hold `session.lock`.
    """
    infer = infer or session.compute_scores
    remaining_frames = iter(frames)
    is_zoom_enabled = session.network.manifest.second_look
    max_zoom_count = session.backend.batch_size
    passes: list[_Pass] = []
    in_flight: deque[Crops] = deque()
    zooms: list[_Zoom] = []

    def crop_frames() -> Iterator[Crops]:
        """Stop when a batch of zooms is waiting, since each one keeps its frame in memory."""
        while len(zooms) < max_zoom_count and (frame := next(remaining_frames, None)) is not None:
            in_flight.append(session.preprocessor.crop_frame(frame))
            yield in_flight[-1]

    while True:
        for first_pass in _read_passes(postprocessor, infer(crop_frames()), class_count):
            crops = in_flight.popleft()
            if is_zoom_enabled and first_pass.needs_zoom:
                view = View(ZOOM_FRACTION, False, *first_pass.prediction.attribution.compute_center().tolist())
                zooms.append(_Zoom(len(passes), view, crops.select_view(view)))
            passes.append(first_pass)
        if not zooms:
            return [final_pass.prediction for final_pass in passes]
        zoomed_passes = _read_passes(postprocessor, infer([zoom.crops for zoom in zooms]), class_count)
        for (index, view, _), zoomed_pass in zip(zooms, zoomed_passes, strict=True):
            passes[index] = passes[index]._replace(prediction=_blend_passes(passes[index], zoomed_pass, view))
        zooms.clear()


def _read_passes(postprocessor: Postprocessor, batches: Iterable[np.ndarray], class_count: int) -> Iterator[_Pass]:
    for outputs in batches:
        for index in range(len(outputs)):  # Iterating over an array ends with a costly IndexError.
            row = outputs[index]
            columns = row[: ranking.RANKING_WIDTH].tolist()
            needs_zoom = (
                columns[ranking.MAX_PROBABILITY] < _CONFIDENT_PROBABILITY
                and columns[ranking.BEST_REGION_MATCH] > _MIN_REGION_SIMILARITY
                and columns[ranking.REGION_GAIN] > _MIN_REGION_GAIN
            )
            prediction = read_prediction(columns, class_count, postprocessor.read_attribution(row))
            yield _Pass(prediction, columns[ranking.MAX_PROBABILITY], needs_zoom)


def _blend_passes(first: _Pass, zoomed: _Pass, view: View) -> Prediction:
    """Weight each pass by the square of its confidence. A class outside a pass's candidates counts as 0 in it."""
    squares = [first.max_probability**2 + 1e-12, zoomed.max_probability**2 + 1e-12]
    probabilities: dict[int, float] = {}
    background_probability = 0.0
    for prediction, square in zip((first.prediction, zoomed.prediction), squares, strict=True):
        weight = square / sum(squares)
        background_probability += weight * prediction.background_probability
        for index, probability in prediction.candidates:
            probabilities[index] = probabilities.get(index, 0) + weight * probability
    candidates = sorted(probabilities.items(), key=lambda candidate: -candidate[1])[: ranking.CANDIDATE_COUNT]
    attribution = first.prediction.attribution
    if zoomed.max_probability > first.max_probability:
        attribution = zoomed.prediction.attribution._replace(view=view)
    return Prediction(candidates, background_probability, first.prediction.is_empty, attribution)
