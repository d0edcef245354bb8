"""Refits a bundle's calibration coefficients on the user's classes, and validates them on held-out images."""

import random
from collections.abc import Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from calib.prior import Episode, EpisodePool, fit_coefficients, sample_episode
from calib.samples import Samples
from tclds_rt.backends.base import Scores
from tclds_rt.backends.head_graphs import rank_scores
from tclds_rt.bundle.ranking import MAX_PROBABILITY
from tclds_rt.bundle.reading import Bundle
from tclds_rt.recognition.enrollment import extract_support_descriptors
from tclds_rt.recognition.task import DEFAULT_THRESHOLD
from tclds_rt.tasks.classification.head import ClassifierHead
from tclds_rt.tasks.classification.pipeline import open_session
from tclds_rt.terminal import track_progress

MIN_CLASS_COUNT = 5
MIN_SEPARATION = 0.5
MIN_LOG_LOSS_REDUCTION = 0.02  # As a fraction of the log loss before the refit.
_EPISODE_COUNT = 200
_PSEUDO_IMAGE_COUNT = 5  # The existing coefficients have about the weight of this many images, for each feature.
_MIN_LIKELIHOOD = 1e-6  # Bounds the log loss of one query.


class _ScoredEpisode(NamedTuple):
    scores: Scores
    targets: np.ndarray


@dataclass(frozen=True)
class OpenSetMetrics:
    """The quality of a set of coefficients at the default threshold. The field names are keys of the JSON report."""

    labelled_right: float
    """The fraction of the queries of enrolled classes that get the correct label."""
    strangers_unknown: float
    """The fraction of the queries of unknown classes that get no label."""
    log_loss: float
    """The log loss of the confidence, taken as the probability that the top-1 class is correct."""


@dataclass(frozen=True)
class Refit:
    """Refitted coefficients and their validation. The field names are keys of the JSON report."""

    prior: list[list[float]]
    """The new coefficients, for `Manifest.prior`."""
    held_out_images: int
    separation: float
    """The top-1 accuracy, scaled so that 0 is chance level and 1 is perfect."""
    before: OpenSetMetrics
    after: OpenSetMetrics

    @property
    def rejection_reason(self) -> str | None:
        """The reason not to adopt the new coefficients, or None if they should be adopted."""
        # If the directories are not classes, any fit reduces the loss by lowering every confidence.
        if self.separation < MIN_SEPARATION:
            return f"the directories do not appear to be classes (separation {self.separation:.2f} < {MIN_SEPARATION})"
        accuracy_before = self.before.labelled_right + self.before.strangers_unknown
        accuracy_after = self.after.labelled_right + self.after.strangers_unknown
        has_lower_loss = self.after.log_loss < (1 - MIN_LOG_LOSS_REDUCTION) * self.before.log_loss
        if accuracy_after < accuracy_before or not has_lower_loss:
            return "the refit does not improve the results on the held-out images"
        return None


def refit_coefficients(bundle: Bundle, samples: Samples) -> Refit | None:
    """Refit the coefficients of `bundle` on half of the queries in `samples`, and validate them on the other half.

    Return None if fewer than `MIN_CLASS_COUNT` classes have a query for each half.
    """
    classes = [
        (support_images, query_images)
        for support_images, query_images in zip(samples.support, samples.queries, strict=True)
        if len(query_images) > 1
    ]
    if not samples.has_classes or len(classes) < MIN_CLASS_COUNT:
        return None
    support = []
    queries = []
    with closing(open_session(bundle)) as session:
        for support_images, query_images in track_progress(classes, "Confidence"):
            support.append(np.stack(list(extract_support_descriptors(session, support_images))))
            queries.append(session.extract_descriptors(query_images))
    head = ClassifierHead(bundle)
    rng = random.Random(0)

    def score_episode(episode: Episode) -> Scores:
        return head.score(episode.queries, head.fit(episode.support))

    def sample_episodes(queries: list[np.ndarray]) -> Iterator[Episode]:
        return (sample_episode(EpisodePool(support, queries), rng) for _ in range(_EPISODE_COUNT))

    training_queries = [class_queries[::2] for class_queries in queries]
    held_out_queries = [class_queries[1::2] for class_queries in queries]
    old_coefficients = bundle.manifest.prior
    l2_weight = _PSEUDO_IMAGE_COUNT / sum(map(len, training_queries))
    new_coefficients = fit_coefficients(sample_episodes(training_queries), score_episode, old_coefficients, l2_weight)
    held_out = [
        _ScoredEpisode(score_episode(episode), episode.targets) for episode in sample_episodes(held_out_queries)
    ]
    return Refit(
        prior=new_coefficients,
        held_out_images=sum(map(len, held_out_queries)),
        separation=_compute_separation(held_out),
        before=_compute_metrics(held_out, old_coefficients),
        after=_compute_metrics(held_out, new_coefficients),
    )


def _compute_separation(episodes: Sequence[_ScoredEpisode]) -> float:
    known_count = correct_count = chance_count = 0.0
    for scores, targets in episodes:
        episode_known_count = (targets >= 0).sum()
        known_count += episode_known_count
        chance_count += episode_known_count / scores.probabilities.shape[1]
        correct_count += (scores.probabilities.argmax(-1) == targets).sum()
    return float((correct_count - chance_count) / (known_count - chance_count))


def _compute_metrics(episodes: Sequence[_ScoredEpisode], coefficients: list[list[float]]) -> OpenSetMetrics:
    confidence = np.concatenate([rank_scores(scores, coefficients)[:, MAX_PROBABILITY] for scores, _ in episodes])
    targets = np.concatenate([episode.targets for episode in episodes])
    is_correct = np.concatenate([episode.scores.probabilities.argmax(-1) for episode in episodes]) == targets
    is_known = targets >= 0
    is_accepted = confidence >= DEFAULT_THRESHOLD
    losses = -np.log(np.where(is_correct, confidence, 1 - confidence).clip(_MIN_LIKELIHOOD))
    return OpenSetMetrics(
        labelled_right=float((is_correct & is_accepted)[is_known].mean()),
        strangers_unknown=float((~is_accepted[~is_known]).mean()),
        log_loss=float(losses.mean()),
    )
