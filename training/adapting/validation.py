"""Evaluates a model on held-out images, with the runtime's own enrollment, zoom refinement and threshold."""

from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import NamedTuple, TypeAlias

import numpy as np

from calib.prior import UNKNOWN_TARGET, EpisodePool
from tclds_rt.bundle.reading import Bundle
from tclds_rt.images.frames import Frame
from tclds_rt.images.jpeg import decode_jpeg
from tclds_rt.images.reading import load_frame
from tclds_rt.images.views import FULL_VIEW
from tclds_rt.iterators import batched
from tclds_rt.quality.rates import compute_lower_bound
from tclds_rt.recognition.enrollment import extract_support_descriptors, reduce_image
from tclds_rt.recognition.session import InferenceSession
from tclds_rt.tasks.classification.postprocessing import create_postprocessor
from tclds_rt.tasks.classification.zoom import compute_min_frame_size, predict_with_zoom
from tclds_rt.terminal import track_progress
from training.adapting.feature_cache import FeatureCache
from training.adapting.holdout import HoldoutSplit
from training.adapting.torch_backend import open_torch_session, pack_support
from training.model import TCDSNet

_Session: TypeAlias = InferenceSession[Bundle]

# The tolerated mean loss per query in a secondary metric. With none, one noisy query would veto any gain.
_MAX_REGRESSION = 0.02


class Query(NamedTuple):
    image: Path | np.ndarray
    target: int
    """The index of a support class, or UNKNOWN_TARGET."""


class QueryOutcomes(NamedTuple):
    """For each query, whether its label was correct in each of three galleries."""

    all_classes: np.ndarray
    """With every class enrolled. As in `tclds-rt evaluate`, rejecting a query of an enrolled class is an error."""
    one_shot: np.ndarray
    """With one image of each class."""
    half_classes: np.ndarray
    """With half of the classes, so that queries of the others are unknown."""
    top1_counts: np.ndarray
    """In how many of the three galleries the query's class ranked first, regardless of the confidence."""

    @classmethod
    def concatenate(cls, parts: Iterable["QueryOutcomes"]) -> "QueryOutcomes":
        return cls(*map(np.concatenate, zip(*parts, strict=True)))

    def is_better_than(self, baseline: "QueryOutcomes") -> bool:
        """Return whether these outcomes improve on `baseline` by a sign test at 95%, without a regression.

        Accuracy with every class enrolled must not fall, and each other metric may fall by `_MAX_REGRESSION`.
        """
        gains = np.array(self, int) - np.array(baseline, int)
        query_gains = gains.sum(0)
        improved_count = int((query_gains > 0).sum())
        changed_count = int(np.count_nonzero(query_gains))
        if self.all_classes.sum() < baseline.all_classes.sum() or (gains.mean(1) < -_MAX_REGRESSION).any():
            return False
        return bool(improved_count and compute_lower_bound(improved_count, changed_count) > 0.5)


class Validator:
    """Enrolls the support images of `split` with any model that `feature_cache` serves, and classifies queries."""

    def __init__(self, feature_cache: FeatureCache, split: HoldoutSplit) -> None:
        self._feature_cache = feature_cache
        self._support_images = [
            [decode_jpeg(reduce_image(path, "rgb").jpeg) for path in paths] for paths in split.support.values()
        ]
        self.queries = [Query(path, index) for index, paths in enumerate(split.queries.values()) for path in paths]
        self.queries += [Query(path, UNKNOWN_TARGET) for path in split.unknown_queries]

    def build_episode_pool(self, model: TCDSNet, queries: Sequence[Query]) -> EpisodePool:
        """Return the support and query descriptors, from `model`, of the classes that occur in `queries`."""
        session = open_torch_session(model, self._feature_cache)
        targets = np.array([query.target for query in queries])
        query_descriptors = session.extract_descriptors(
            _load_query(session, query).render_view(FULL_VIEW, model.config.image_size) for query in queries
        )
        support = self._embed_support(session)
        class_indices = np.unique(targets[targets != UNKNOWN_TARGET])
        return EpisodePool(
            [support[index] for index in class_indices],
            [query_descriptors[targets == index] for index in class_indices],
        )

    def evaluate_model(self, model: TCDSNet, queries: Sequence[Query]) -> QueryOutcomes:
        """Return the outcomes of `model` on `queries`."""
        session = open_torch_session(model, self._feature_cache)
        support = self._embed_support(session)
        targets = np.array([query.target for query in queries])
        galleries = (support, [descriptors[:1] for descriptors in support], support[: len(support) // 2])
        is_correct = []
        top1_counts = np.zeros(len(queries), int)
        for gallery in galleries:
            top_classes, is_accepted = _classify_queries(session, gallery, queries)
            labels = np.where(is_accepted, top_classes, UNKNOWN_TARGET)
            is_correct.append(labels == np.where(targets < len(gallery), targets, UNKNOWN_TARGET))
            top1_counts += top_classes == targets
        return QueryOutcomes._make([*is_correct, top1_counts])

    def count_false_positives(self, model: TCDSNet, images: Iterable[np.ndarray]) -> int:
        """Return how many of the RGB `images`, which show none of the classes, get a label from `model`."""
        session = open_torch_session(model, self._feature_cache)
        queries = [Query(image, UNKNOWN_TARGET) for image in images]
        _, is_accepted = _classify_queries(session, self._embed_support(session), queries)
        return int(is_accepted.sum())

    def _embed_support(self, session: _Session) -> list[np.ndarray]:
        return [
            np.stack(list(extract_support_descriptors(session, images)))
            for images in track_progress(self._support_images, "Enrolling")
        ]


def _classify_queries(
    session: _Session, support: Sequence[np.ndarray], queries: Sequence[Query]
) -> tuple[np.ndarray, np.ndarray]:
    """Return the top class among `support` for each of `queries`, and whether it passes the default threshold."""
    session.set_score_inputs(pack_support(support))
    postprocessor = create_postprocessor(session.network.manifest)
    frames = (_load_query(session, query) for query in track_progress(queries, "Validating"))
    predictions = []
    for batch in batched(frames, session.batch_size):
        with session.lock:
            predictions += predict_with_zoom(session, postprocessor, batch, len(support))
    top_classes = np.array([prediction.candidates[0][0] for prediction in predictions])
    return top_classes, np.array([prediction.compute_margin() >= 0 for prediction in predictions])


def _load_query(session: _Session, query: Query) -> Frame:
    return load_frame(query.image, compute_min_frame_size(session.network.manifest), "rgb")
