"""Fits the head's gallery-independent state: the background descriptor and the calibration coefficients (`prior`)."""

import random
from collections.abc import Iterable, Iterator

import numpy as np
import torch
from torch import Tensor

from calib.prior import Episode, EpisodePool, fit_coefficients, sample_episode, transfer_coefficients
from tclds_rt.backends.base import Scores
from tclds_rt.recognition.confidence import create_default_calibration
from training.head import Head
from training.head.evidence import score_episode
from training.model import TCDSNet

_EPISODE_COUNT = 150
_EMPTY_FRAME_COUNT = 48
_DEFAULT_REGULARIZATION = 1e-3
_PRETRAINED_PSEUDO_COUNT = 10  # A pretrained model's regularization is this number over the number of images.

# Synthetic empty frames, in pixel values.
_BRIGHTNESS_RANGE = (-30, 270)  # Wider than 0..255, so that some frames saturate.
_TINT_STD = 20
_GRADIENT_STD = 20
_NOISE_STDS = (0, 3, 20, 80)


@torch.no_grad()
def fit_prior(model: TCDSNet, descriptors: Tensor, labels: Tensor) -> None:
    """Fit the background and the calibration of `model` in place, to held-out `descriptors` (N, m, d) and `labels`."""
    if model.config.pretrained:
        # Its background and calibration come from far more varied images than one domain's validation classes, so the
        # first is kept and the second is strongly regularized.
        episodes = _sample_episodes(descriptors, labels, unrelated=None)
        fit_confidence(model.head, episodes, regularization=_PRETRAINED_PSEUDO_COUNT / len(descriptors))
    else:
        model.head.background.copy_(descriptors.mean((0, 1)))
        fit_confidence(model.head, _sample_episodes(descriptors, labels, _embed_empty_frames(model)))


def has_fitted_prior(model: TCDSNet) -> bool:
    """Return whether every calibration regression of `model` differs from its default."""
    return all(row not in create_default_calibration(model.config.patches) for row in model.head.prior.tolist())


@torch.no_grad()
def transfer_confidence(source_head: Head, model: TCDSNet, descriptors: Tensor, labels: Tensor) -> None:
    """Fit the logit scale and the calibration of `model`, so that its confidence on `descriptors` is `source_head`'s.

    `labels` only groups `descriptors` into episodes. Fitting to them would lose what `source_head` has learned from
    unknown samples and hard negatives, which one domain does not contain.
    """
    head = model.head
    empty_frames = _embed_empty_frames(model)

    def sample_tensor_episodes() -> Iterator[tuple[list[Tensor], Tensor]]:
        episodes = _sample_episodes(descriptors, labels, empty_frames)
        return (convert_to_tensors(episode.support, episode.queries) for episode in episodes)

    def compute_logit_std(head: Head) -> Tensor:
        variances = [head(*episode).logits.var(-1, correction=0).mean() for episode in sample_tensor_episodes()]
        return torch.stack(variances).mean().sqrt() + 1e-6

    def compute_features(head: Head) -> np.ndarray:
        return torch.cat([score_episode(head, *episode).features for episode in sample_tensor_episodes()]).numpy()

    head.log_scale.add_((compute_logit_std(source_head) / compute_logit_std(head)).log())
    source_coefficients = source_head.prior.numpy()
    coefficients = transfer_coefficients(source_coefficients, compute_features(source_head), compute_features(head))
    head.prior.copy_(torch.tensor(coefficients))


@torch.no_grad()
def fit_confidence(head: Head, episodes: Iterable[Episode], regularization: float = _DEFAULT_REGULARIZATION) -> None:
    """Fit the calibration of `head` to `episodes` in place. `regularization` penalizes changes to its coefficients."""

    def compute_scores(episode: Episode) -> Scores:
        outputs = score_episode(head, *convert_to_tensors(episode.support, episode.queries), episode.background_count)
        return Scores(*(tensor.numpy() for tensor in outputs.to_tuple()))

    head.prior.copy_(torch.tensor(fit_coefficients(episodes, compute_scores, head.prior.numpy(), regularization)))


def convert_to_tensors(support: list[np.ndarray], queries: np.ndarray) -> tuple[list[Tensor], Tensor]:
    """Return tensors that share memory with `support` and `queries`."""
    return list(map(torch.from_numpy, support)), torch.from_numpy(queries)


def generate_empty_frames(image_size: int, count: int) -> np.ndarray:
    """Return floats (count, image_size, image_size, 3) in 0..255: walls, darkness and noise, which data sets lack."""
    rng = np.random.default_rng(0)
    color = rng.uniform(*_BRIGHTNESS_RANGE, (count, 1, 1, 1)) + rng.normal(0, _TINT_STD, (count, 1, 1, 3))
    gradient = rng.normal(0, _GRADIENT_STD, (count, 1, 1, 1)) * np.linspace(-1, 1, image_size)[:, None, None]
    noise = rng.choice(_NOISE_STDS, (count, 1, 1, 1)) * rng.normal(size=(count, image_size, image_size, 3))
    return (color + gradient + noise).clip(0, 255)


def _sample_episodes(descriptors: Tensor, labels: Tensor, unrelated: np.ndarray | None) -> Iterator[Episode]:
    """Return the same episodes on every call. Half of each class's `descriptors` are support, and half are queries."""
    classes = [descriptors[labels == label].numpy() for label in labels.unique()]
    support = [rows[: len(rows) // 2] for rows in classes]
    queries = [rows[len(rows) // 2 :] for rows in classes]
    pool = EpisodePool(support, queries, unrelated)
    rng = random.Random(0)
    return (sample_episode(pool, rng) for _ in range(_EPISODE_COUNT))


def _embed_empty_frames(model: TCDSNet) -> np.ndarray:
    return model.eval()(torch.from_numpy(generate_empty_frames(model.config.image_size, _EMPTY_FRAME_COUNT))).numpy()
