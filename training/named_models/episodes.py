"""Samples calibration episodes from a descriptor bank, over the range of difficulty of users' galleries.

A data set's classes are well separated, but deployed classes often are not. Descriptors are therefore also blended:
all with one common class, which makes a gallery fine-grained, and unknown queries with an enrolled class, which makes
them hard negatives.
"""

import itertools
import random
from collections.abc import Iterator

import numpy as np

from calib.prior import EMPTY_TARGET, UNKNOWN_TARGET, UNRELATED_TARGET, Episode, EpisodePool, sample_episode
from training.named_models.bank import DescriptorBank
from training.named_models.scenarios import BIASED_BACKGROUNDS, CATEGORIES, CLUTTER, COLORS, FIXED_CAMERA, INSTANCES

_KIND_PROBABILITIES = {
    CATEGORIES: 0.3,
    INSTANCES: 0.2,
    CLUTTER: 0.1,
    FIXED_CAMERA: 0.2,
    BIASED_BACKGROUNDS: 0.1,
    COLORS: 0.1,
}
_BLENDED_KINDS = {CATEGORIES, INSTANCES, CLUTTER}
_HARD_NEGATIVE_PROBABILITY = 0.5
_FINE_GRAINED_PROBABILITY = 0.6
_CONSTANT_COMMON_PROBABILITY = 0.5
_ENROLLED_BACKGROUND_PROBABILITY = 0.5
_UNRELATED_QUERY_COUNT = 16
_FIXED_CAMERA_EMPTY_COUNT = 8
_DEFAULT_EMPTY_COUNT = 2
# The weight of the added descriptor in each type of blend.
_UNKNOWN_BLEND_RANGE = (0.3, 1)
_KNOWN_BLEND_RANGE = (0, 0.5)
_COMMON_BLEND_RANGE = (0, 1.5)


def sample_bank_episodes(bank: DescriptorBank, region_count: int, episode_count: int) -> Iterator[Episode]:
    """Yield `episode_count` reproducible episodes from `bank`. An image's first `region_count` rows are regions."""
    rng = random.Random(0)
    scenarios = sorted({key.rpartition(".")[0] for key in bank})
    queries = {name: list(itertools.chain(*bank[f"{name}.queries"])) for name in scenarios}
    category_scenario = next(name for name in scenarios if name.startswith(CATEGORIES))
    for kind in rng.choices(list(_KIND_PROBABILITIES), list(_KIND_PROBABILITIES.values()), k=episode_count):
        scenario = rng.choice([name for name in scenarios if name.startswith(kind)])
        # Two scenarios of blended kinds may contain the same class, so they are not unrelated.
        unrelated_scenarios = [
            name for name in scenarios if name != scenario and not {kind, name.split(".")[0]} <= _BLENDED_KINDS
        ]
        unrelated = [rng.choice(queries[rng.choice(unrelated_scenarios)]) for _ in range(_UNRELATED_QUERY_COUNT)]
        if kind == INSTANCES:
            unrelated += rng.sample(queries[category_scenario], _UNRELATED_QUERY_COUNT)
        pool = EpisodePool([*bank[f"{scenario}.support"]], [*bank[f"{scenario}.queries"]], np.stack(unrelated))
        episode = _convert_to_float32(sample_episode(pool, rng))
        if kind in _BLENDED_KINDS and rng.random() < _HARD_NEGATIVE_PROBABILITY:
            episode = _add_hard_negatives(episode, region_count, rng)
        if kind in _BLENDED_KINDS and rng.random() < _FINE_GRAINED_PROBABILITY:
            episode = _make_fine_grained(episode, rng.choice(pool.support).astype(np.float32), region_count, rng)
        if kind == FIXED_CAMERA:
            if rng.random() < _ENROLLED_BACKGROUND_PROBABILITY:
                background = bank[f"{scenario}.background"].astype(np.float32)
                episode = episode._replace(support=[*episode.support, background], background_count=1)
            empty_queries = rng.choices(bank[f"{scenario}.empty"], k=_FIXED_CAMERA_EMPTY_COUNT)
        else:
            empty_queries = rng.choices(bank[f"{category_scenario}.empty"], k=_DEFAULT_EMPTY_COUNT)
        yield episode._replace(
            queries=np.concatenate([episode.queries, empty_queries]),
            targets=np.r_[episode.targets, [EMPTY_TARGET] * len(empty_queries)],
        )


def _convert_to_float32(episode: Episode) -> Episode:
    support = [descriptors.astype(np.float32) for descriptors in episode.support]
    return episode._replace(support=support, queries=episode.queries.astype(np.float32))


def _blend_descriptors(
    descriptors: np.ndarray, others: np.ndarray, patch_rows: slice, weight: float, rng: random.Random
) -> np.ndarray:
    """Add a random image of `others`, times `weight`, to each image of `descriptors` (P, r, d).

    `patch_rows` become a weighted mean, and the other rows are normalized to unit length.
    """
    indices = rng.choices(range(len(others)), k=len(descriptors))
    blended = descriptors + weight * others[indices, : descriptors.shape[1]]
    norms = np.linalg.norm(blended, axis=-1, keepdims=True)
    norms[:, patch_rows] = 1 + weight
    return blended / norms


def _add_hard_negatives(episode: Episode, region_count: int, rng: random.Random) -> Episode:
    """Return `episode` with its unknown queries blended with known ones, and the known ones with each other."""
    queries = episode.queries.copy()
    is_known = episode.targets >= 0
    is_unknown = episode.targets == UNKNOWN_TARGET
    patch_rows = slice(region_count, queries.shape[1])
    for mask, weight_range in ((is_unknown, _UNKNOWN_BLEND_RANGE), (is_known, _KNOWN_BLEND_RANGE)):
        weight = rng.uniform(*weight_range)
        queries[mask] = _blend_descriptors(queries[mask], episode.queries[is_known], patch_rows, weight, rng)
    return episode._replace(queries=queries)


def _make_fine_grained(episode: Episode, common: np.ndarray, region_count: int, rng: random.Random) -> Episode:
    """Return `episode` with the descriptors `common` (P, r, d) blended into all images but the unrelated queries."""
    weight = rng.uniform(*_COMMON_BLEND_RANGE)
    queries = episode.queries.copy()
    is_related = episode.targets != UNRELATED_TARGET
    patch_rows = slice(region_count, queries.shape[1])
    if rng.random() < _CONSTANT_COMMON_PROBABILITY:  # Otherwise the shared appearance varies between images.
        common = common.mean(0, keepdims=True)
    queries[is_related] = _blend_descriptors(queries[is_related], common, patch_rows, weight, rng)
    support = [_blend_descriptors(descriptors, common, patch_rows, weight, rng) for descriptors in episode.support]
    return Episode(support, queries, episode.targets)
