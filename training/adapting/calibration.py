"""Fits an adapted head's balance between regions and patches, and its calibration coefficients."""

import math
import random
from collections.abc import Iterable, Iterator

import torch
from torch.nn.functional import one_hot

from calib.prior import Episode, EpisodePool, sample_episode
from tclds_rt.terminal import track_progress
from training.adapting.transformation import copy_model
from training.head.evidence import score_episode
from training.head.object_head import ObjectHead
from training.model import TCDSNet
from training.prior import convert_to_tensors, fit_confidence

_LOG_FACTORS = torch.linspace(-1.5, 1.5, 21)  # The search grid for each part of the logits.
_PRIOR_IMAGE_COUNT = 10  # The regularization toward the initial head weighs as much as this many query images.
_LOG_FACTOR_PENALTY = 0.05  # Relative to the regularization of the calibration coefficients.


@torch.no_grad()
def calibrate_model(model: TCDSNet, pool: EpisodePool, episode_count: int) -> TCDSNet:
    """Return a copy of `model` with its head fitted on `episode_count` episodes from `pool`.

    `model` must not have trained on the classes of `pool`. With fewer than two classes, it is returned as it is.
    """
    if len(pool.support) < 2:
        return model
    model = copy_model(model)
    regularization = _PRIOR_IMAGE_COUNT / sum(map(len, pool.queries))

    def sample_episodes() -> Iterator[Episode]:
        rng = random.Random(0)
        return (sample_episode(pool, rng) for _ in track_progress(range(episode_count), "Calibrating"))

    _fit_logit_scales(model, sample_episodes(), regularization)
    fit_confidence(model.head, sample_episodes(), regularization)
    return model


def _fit_logit_scales(model: TCDSNet, episodes: Iterable[Episode], regularization: float) -> None:
    """Scale the region and patch parts of the logits of `model`, to minimize the Brier score on `episodes`."""
    head = model.head
    assert isinstance(head, ObjectHead)
    region_factors = _LOG_FACTORS.exp()[:, None, None, None]
    patch_factors = _LOG_FACTORS.exp()[:, None, None]
    losses = torch.zeros(len(_LOG_FACTORS), len(_LOG_FACTORS))
    episode_count = 0
    for episode in episodes:
        if len(episode.support) < 2:
            continue
        is_known = episode.targets >= 0
        support, queries = convert_to_tensors(episode.support, episode.queries[is_known])
        region_logits = head.score_regions(queries[:, : head.region_count], head.fit_with_patches(support)[0]).logits
        patch_logits = score_episode(head, support, queries).probabilities.clamp(min=1e-30).log() - region_logits
        probabilities = (region_factors * region_logits + patch_factors * patch_logits).softmax(-1)
        expected = one_hot(torch.from_numpy(episode.targets[is_known]), len(support))
        losses += (probabilities - expected).square().sum(-1).mean(-1)
        episode_count += 1
    penalty = _LOG_FACTOR_PENALTY * regularization * (_LOG_FACTORS[:, None].square() + _LOG_FACTORS.square())
    best_index = int((losses / max(episode_count, 1) + penalty).argmin())
    log_region_factor, log_patch_factor = (
        float(_LOG_FACTORS[index]) for index in divmod(best_index, len(_LOG_FACTORS))
    )
    head.log_scale.add_(log_patch_factor)
    model.set_region_weight(round(model.config.region_weight * math.exp(log_region_factor - log_patch_factor), 3))
