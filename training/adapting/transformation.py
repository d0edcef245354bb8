"""Trains the transformation layer, the only part of a pretrained backbone that adaptation changes."""

import copy
import random
import time
from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor

from calib.prior import Episode, EpisodePool, sample_episode
from tclds_rt.terminal import track_progress
from training.data.samples import LabeledSamples
from training.loop import DivergedError
from training.model import TCDSNet
from training.objectives import EpisodicObjective
from training.prediction_loss import compute_prediction_loss
from training.prior import convert_to_tensors
from training.recipe import PhaseConfig, Recipe
from training.run_directory import MetricsRow

_WEIGHT_NAME = "backbone.transform.weight"
_OPEN_SET_INTERVAL = 4  # Steps between open-set losses, each of which costs as much as ten ordinary steps.
_MAX_OPEN_SET_CLASSES = 10
_MAX_BACKGROUND_SAMPLES = 256  # Images from which each step estimates the background descriptor's scale.
_SGD_MOMENTUM = 0.9


def copy_model(model: TCDSNet) -> TCDSNet:
    """Return a deep copy of `model` that shares its frozen pretrained weights."""
    frozen_module = model.backbone.pretrained
    return copy.deepcopy(model, {id(frozen_module): frozen_module})


def train_transformation(
    initial_model: TCDSNet, recipe: Recipe, features: LabeledSamples, empty_features: Tensor, phase_name: str
) -> tuple[TCDSNet, list[MetricsRow]]:
    """Return a copy of `initial_model` trained on `features` (N, r, d) by `recipe`, and rows of its training loss.

    `empty_features` are those of frames without an object. `phase_name` labels the progress bar and the rows.
    """
    model = copy_model(initial_model)
    weight = model.get_parameter(_WEIGHT_NAME)
    regions = LabeledSamples(features.items[:, : len(model.backbone.regions)].clone(), features.class_sizes)
    full_frames = regions.items[:, 0].float()
    sampled_frames = full_frames[:: 1 + len(full_frames) // _MAX_BACKGROUND_SAMPLES]
    objective = EpisodicObjective(model, recipe, regions)
    phase = objective.phase
    optimizer = _create_optimizer(weight, phase)
    generator = torch.Generator().manual_seed(recipe.seed)
    open_set_episodes = _generate_open_set_episodes(features, empty_features, random.Random(recipe.seed))
    rows: list[MetricsRow] = []
    losses = []
    start_time = time.perf_counter()
    for step in track_progress(range(phase.steps), f"Training: {phase_name}"):
        optimizer.param_groups[0]["lr"] = phase.compute_learning_rate(step)
        model.head.background = _transform_background(initial_model, model, sampled_frames)
        total_loss = loss = objective(generator)
        if step % _OPEN_SET_INTERVAL == 0:
            total_loss = loss + _OPEN_SET_INTERVAL * _compute_open_set_loss(model, next(open_set_episodes))
        total_loss.backward(inputs=[weight])
        if not total_loss.isfinite():
            raise DivergedError(f"the loss diverged before step {step + 1}: lower episodes.rate")
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
        if len(losses) == recipe.validate_every or step + 1 == phase.steps:
            seconds = round(time.perf_counter() - start_time, 2)
            rows.append({"phase": phase_name, "step": step + 1, "seconds": seconds, "loss": float(np.mean(losses))})
            losses.clear()
            start_time = time.perf_counter()
    model.head.background = _transform_background(initial_model, model, full_frames).detach()
    return model, rows


def _create_optimizer(weight: Tensor, phase: PhaseConfig) -> torch.optim.Optimizer:
    if phase.optimiser == "sgd":
        return torch.optim.SGD([weight], momentum=_SGD_MOMENTUM, weight_decay=phase.weight_decay)
    return torch.optim.AdamW([weight], weight_decay=phase.weight_decay)


def _generate_open_set_episodes(
    features: LabeledSamples, empty_features: Tensor, rng: random.Random
) -> Iterator[Episode]:
    """Yield small galleries from `features`, with queries of their classes, of other classes and of empty frames."""
    classes = [images.numpy() for images in features.items.split(features.class_sizes.tolist())]
    while True:
        support = []
        queries = []
        for images in rng.sample(classes, min(len(classes), _MAX_OPEN_SET_CLASSES)):
            shuffled = images[rng.sample(range(len(images)), len(images))]
            support_count = 2 * len(images) // 3
            support.append(shuffled[:support_count])
            queries.append(shuffled[support_count:])
        yield sample_episode(EpisodePool(support, queries, empty_features.numpy()), rng)


def _compute_open_set_loss(model: TCDSNet, episode: Episode) -> Tensor:
    """Return the loss of the runtime's predictions on `episode`.

    The closed-set loss alone would let unknown objects move closer to the classes.
    """
    support, queries = convert_to_tensors(episode.support, episode.queries)
    # One call for all images, because each call's gradient is a full d x d matrix.
    descriptors = model.compute_descriptors(torch.cat([*support, queries]).float())
    *support, queries = descriptors.split([*map(len, support), len(queries)])
    return compute_prediction_loss(model.head, support, queries, torch.from_numpy(episode.targets))


def _transform_background(initial_model: TCDSNet, model: TCDSNet, features: Tensor) -> Tensor:
    """Return the background descriptor of `initial_model`, mapped to the descriptor space of `model`.

    It is a mean of unit descriptors, so it is divided by the mean change in the norm of `features` (N, d).
    """
    identity = torch.eye(model.backbone.width)
    old_matrix = identity + initial_model.get_parameter(_WEIGHT_NAME)
    new_matrix = identity + model.get_parameter(_WEIGHT_NAME)
    norm_ratio = ((features @ new_matrix.T).norm(dim=-1) / (features @ old_matrix.T).norm(dim=-1)).mean()
    return new_matrix @ torch.linalg.solve(old_matrix.detach(), initial_model.head.background) / norm_ratio
