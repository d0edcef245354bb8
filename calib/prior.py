"""Fits the calibration coefficients (`Manifest.prior`), which map the head's features to a calibrated confidence.

The coefficients are a matrix with one row for each `Regression`, and one column for each `Feature`, then the bias.
"""

import random
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass
from enum import IntEnum, auto
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from tclds_rt.backends.base import Scores
from tclds_rt.recognition.confidence import apply_calibration, sigmoid

# The targets of queries that belong to no enrolled class.
UNKNOWN_TARGET = -1  # An object from the same domain as the gallery.
UNRELATED_TARGET = -2  # An image from another domain.
EMPTY_TARGET = -3  # A view without an object.

_BIAS_COLUMN = -1


class Regression(IntEnum):
    """The rows of the coefficients. Each is a logistic regression, and their product is the confidence."""

    IN_DOMAIN = 0
    """The query is from the gallery's domain."""
    CORRECT_CLASS = auto()
    """The top-1 class is correct, given that the query is from that domain."""
    NOT_EMPTY = auto()
    """The view contains an object. Only a model with patches has this row."""


class Feature(IntEnum):
    """The columns of `Scores.features`, as `training.head` computes them. "The class" is the top-1 class."""

    REGION_SIMILARITY = 0
    LOG_REGION_DISTANCE = auto()
    MAX_LOGIT = auto()
    MAX_LOGIT_OVER_CLASS_COUNT = auto()
    LOG_MAX_PROBABILITY = auto()
    GALLERY_DISTANCE = auto()
    """The distance from the class to the gallery's mean, which is small in a fine-grained gallery."""
    INVERSE_CLASS_COUNT = auto()
    LOG_INVERSE_CLASS_COUNT = auto()
    SUPPORT_REDUNDANCY = auto()
    """The inverse of the number of distinct support images of the class."""
    SUPPORT_SPREAD = auto()
    """The distance between the distinct support images of the class."""
    REGION_VARIANCE = auto()
    """The variation between the query's regions, which is small for a wall or noise."""

    # Only a model with patches has the remaining columns.
    PATCH_MARGIN = auto()
    """The margin by which the query's best patches match the class rather than the enrolled context."""
    COLOR_DISTANCE = auto()
    OBJECT_COVERAGE = auto()
    """How well the query covers the patches of the class."""
    TYPICAL_COVERAGE = auto()
    """How well the support images of the class cover each other."""
    COLOR_CONSISTENCY = auto()
    """The similarity in color between the support images of the class."""
    MEAN_CONTEXT_SIMILARITY = auto()
    """The mean similarity of the query's patches to the enrolled context."""
    MIN_CONTEXT_SIMILARITY = auto()
    """That similarity for the least similar patches."""


# The class depends on the regions, the patch margin and the color. The other features indicate whether any object is
# present.
_CLASS_FEATURES = (*range(Feature.REGION_VARIANCE), Feature.PATCH_MARGIN, Feature.COLOR_DISTANCE)
# These do not depend on the class, because an object that resembles no class is still present.
_CONTEXT_FEATURES = (Feature.REGION_VARIANCE, Feature.MEAN_CONTEXT_SIMILARITY, Feature.MIN_CONTEXT_SIMILARITY)


@dataclass(frozen=True)
class CalibrationConfig:
    """The distribution of the calibration episodes, and the settings of the regressions."""

    class_counts: tuple[int, ...] = (1, 1, 2, 3, 5, 8, 12, 20, 40)
    """The gallery sizes, sampled uniformly. A repeated value is more probable."""
    shot_counts: tuple[int, ...] = (1, 2, 3, 5, 5)
    """The numbers of support images per class, sampled in the same way."""
    classes_per_unknown: int = 6
    """At least one in this many of a pool's classes is not enrolled, and supplies the unknown queries."""
    known_query_count: int = 16
    """The number of queries of enrolled classes in each episode."""
    unrelated_query_count: int = 8
    """The number of queries from other domains in each episode, if the pool has any."""
    min_unknown_ratio: float = 0.2
    """The number of unknown queries per known query, in the limit of a large gallery."""
    extra_unknown_ratio: float = 1.3
    """Divided by the gallery size and added to that ratio, because a small gallery meets more unknown objects."""
    false_empty_cost: float = 10
    """The cost of predicting "empty" for an object, relative to missing an empty view, which gets no label anyway."""
    l2_weight: float = 1e-3
    """The default weight of the L2 penalty on the distance from the initial coefficients."""
    newton_iterations: int = 25
    std_epsilon: float = 1e-3
    """Added to each feature's standard deviation, so that a constant feature can be standardized."""


CONFIG = CalibrationConfig()


class EpisodePool(NamedTuple):
    """The descriptors of the classes of one domain. An episode enrolls some, and treats the others as unknown."""

    support: Sequence[np.ndarray]
    """For each class: (images, views * m, d)."""
    queries: Sequence[np.ndarray]
    """For each class: (images, m, d), from other images than `support`."""
    unrelated: np.ndarray | None = None
    """(images, m, d), from other domains."""


class Episode(NamedTuple):
    """A gallery and its labeled queries."""

    support: list[np.ndarray]
    queries: np.ndarray
    targets: np.ndarray
    """(B,): a class index, `UNKNOWN_TARGET`, `UNRELATED_TARGET` or `EMPTY_TARGET`."""
    background_count: int = 0
    """The number of trailing entries of `support` that are background images."""


def sample_episode(pool: EpisodePool, rng: random.Random, config: CalibrationConfig = CONFIG) -> Episode:
    """Sample a gallery and its queries from `pool` with `rng`, in the sizes that `config` defines."""
    pool_size = len(pool.support)
    shuffled_classes = rng.sample(range(pool_size), pool_size)
    class_count = min(rng.choice(config.class_counts), pool_size - max(1, pool_size // config.classes_per_unknown))
    shot_count = rng.choice(config.shot_counts)
    support = [pool.support[pool_index] for pool_index in shuffled_classes[:class_count]]
    support = [images[rng.sample(range(len(images)), min(shot_count, len(images)))] for images in support]

    targets = rng.choices(range(class_count), k=config.known_query_count)
    unknown_ratio = config.min_unknown_ratio + config.extra_unknown_ratio / class_count
    unknown_classes = rng.choices(shuffled_classes[class_count:], k=round(config.known_query_count * unknown_ratio))
    query_classes = [shuffled_classes[target] for target in targets] + unknown_classes
    queries = [rng.choice(pool.queries[pool_index]) for pool_index in query_classes]
    targets += [UNKNOWN_TARGET] * len(unknown_classes)
    if pool.unrelated is not None:
        queries += [rng.choice(pool.unrelated) for _ in range(config.unrelated_query_count)]
        targets += [UNRELATED_TARGET] * config.unrelated_query_count
    return Episode(support, np.stack(queries), np.array(targets))


def fit_coefficients(
    episodes: Iterable[Episode],
    score_episode: Callable[[Episode], Scores],
    initial_coefficients: ArrayLike,
    l2_weight: float = CONFIG.l2_weight,
) -> list[list[float]]:
    """Return the coefficients fitted to `episodes`, whose features and probabilities `score_episode` computes.

    `l2_weight` penalizes the distance from `initial_coefficients`. The `IN_DOMAIN` and `NOT_EMPTY` rows are unchanged
    if no query is a negative example for them.
    """
    episode_results = []
    for episode in episodes:
        scores = score_episode(episode)
        class_count = len(episode.support) - episode.background_count
        predictions = scores.probabilities[:, : class_count or None].argmax(-1)
        episode_results.append((scores.features, episode.targets, predictions == episode.targets))
    features, targets, is_correct = map(np.concatenate, zip(*episode_results, strict=True))
    is_in_domain = targets > UNRELATED_TARGET
    coefficients = np.array(initial_coefficients, np.float64)

    def fit_row(row: Regression, features: np.ndarray, labels: np.ndarray) -> None:
        coefficients[row] = fit_logistic_regression(features, labels, coefficients[row], l2_weight)

    if not is_in_domain.all():
        # Wrong predictions and unknown objects of the same domain are left to the `CORRECT_CLASS` row.
        is_used = is_correct | ~is_in_domain
        fit_row(Regression.IN_DOMAIN, features[is_used], is_in_domain[is_used])
    fit_row(Regression.CORRECT_CLASS, _mask_features(features[is_in_domain], _CLASS_FEATURES), is_correct[is_in_domain])
    if len(coefficients) > Regression.NOT_EMPTY and (targets == EMPTY_TARGET).any():
        # This includes the class features. Without them, an enrolled texture would count as an empty view.
        fit_row(Regression.NOT_EMPTY, features, targets != EMPTY_TARGET)
        coefficients[Regression.NOT_EMPTY, _BIAS_COLUMN] += np.log(CONFIG.false_empty_cost)
    return coefficients.tolist()


def transfer_coefficients(
    coefficients: ArrayLike, old_features: np.ndarray, new_features: np.ndarray, l2_weight: float = CONFIG.l2_weight
) -> list[list[float]]:
    """Return coefficients that map `new_features` to the probabilities that `coefficients` give for `old_features`.

    The two feature matrices (B, n) come from different heads on the same queries. `l2_weight` penalizes the distance
    from `coefficients`.
    """
    old_rows = np.array(coefficients, np.float64)
    probabilities = apply_calibration(old_features, old_rows)
    inputs = {
        Regression.IN_DOMAIN: new_features,
        Regression.CORRECT_CLASS: _mask_features(new_features, _CLASS_FEATURES),
        Regression.NOT_EMPTY: _mask_features(new_features, _CONTEXT_FEATURES),
    }
    return [
        fit_logistic_regression(inputs[Regression(row)], probabilities[:, row], old_row, l2_weight).tolist()
        for row, old_row in enumerate(old_rows)
    ]


def fit_logistic_regression(
    features: np.ndarray, targets: np.ndarray, initial_coefficients: np.ndarray, l2_weight: float
) -> np.ndarray:
    """Fit `features` (B, n) to the probabilities `targets` (B,) by Newton's method. Return n weights and the bias.

    `l2_weight` penalizes the distance from `initial_coefficients`. The features are standardized internally, so that
    the penalty affects all of them equally.
    """
    mean = features.mean(0)
    std = features.std(0) + CONFIG.std_epsilon
    design = np.column_stack([(features - mean) / std, np.ones(len(features))])
    initial_weights, initial_bias = _split_bias(initial_coefficients)
    penalty_center = np.append(initial_weights * std, initial_bias + initial_weights @ mean)
    solution = np.zeros_like(penalty_center)
    for _ in range(CONFIG.newton_iterations):
        probabilities = sigmoid(design @ solution)
        gradient = design.T @ (probabilities - targets) / len(design) + l2_weight * (solution - penalty_center)
        hessian = (design.T * (probabilities * (1 - probabilities))) @ design / len(design)
        solution -= np.linalg.solve(hessian + l2_weight * np.eye(len(solution)), gradient)
    weights, bias = _split_bias(solution)
    return np.append(weights / std, bias - weights / std @ mean)


def _split_bias(coefficients: np.ndarray) -> tuple[np.ndarray, float]:
    return coefficients[:_BIAS_COLUMN], coefficients[_BIAS_COLUMN]


def _mask_features(features: np.ndarray, columns: Collection[int]) -> np.ndarray:
    """Return `features` (B, n) with zeros in all columns other than `columns`."""
    return features * np.isin(np.arange(features.shape[1]), list(columns))
