"""Separates a class's object from its context, and summarizes each with a fixed number of patches."""

from typing import NamedTuple

import torch
from torch import Tensor

from training.head.operations import SoftThreshold, count_elements, normalize_rows
from training.head.patches import Patches, PatchGrid

EXEMPLAR_COUNT = 96

# The columns of `Appearance.profile`.
COLOR_HISTOGRAM_COLUMNS = slice(None, -2)  # The object's mean color histogram.
COLOR_CONSISTENCY_COLUMN = -2  # The mean agreement between the histograms of two support images.
MEAN_COVERAGE_COLUMN = -1  # The mean `compute_coverage` of a support image.

_CENTER_PRIOR_SIGMA = 0.2  # As a fraction of the frame size.
_BACKGROUND_MATCH = SoftThreshold(0.75, 0.05)  # On a patch's best cosine to a background image.
_BACKGROUND_SUPPRESSION = 0.9  # The fraction of its centrality that a matching patch loses.
_PROPAGATION_TEMPERATURE = 0.1
_PROPAGATION_STEPS = 2
_PATCHES_PER_PEAK = 20  # Centrality is scaled so that one patch in this many is at least 1.
_FOREGROUND = SoftThreshold(0.6, 0.1)  # On centrality.
_FIXED_SCENE = SoftThreshold(0.8, 0.03)  # On the mean cosine between the contexts of different images.
_SELF_MATCH_PENALTY = 2  # The whole range of a cosine, so that an image never matches itself.
_CONTEXT_VISIBLE = SoftThreshold(0.1, 0.1)  # On a cell's highest context weight in any image.
_PRIOR_COLOR_CONSISTENCY = 0.8
_EXEMPLAR_WEIGHT_EXPONENT = 4
_KMEANS_SHARPNESS = 50  # The inverse temperature of the soft assignment.
_GOLDEN_RATIO_FRACTION = 0.618034


class Appearance(NamedTuple):
    """The patch summary of one class, or of several classes with leading axes."""

    exemplars: Tensor
    """(EXEMPLAR_COUNT, k): typical patches of the object. The norm is below 1 for a patch that may be context."""
    context: Tensor
    """(cells, k): each cell's descriptor when the object does not cover it. Zero where it always does."""
    profile: Tensor
    """(bins + 2,): the color and coverage statistics, in the columns that this module names."""


def compute_centrality(grid: PatchGrid, patches: Tensor, background_cells: Tensor) -> Tensor:
    """Return (P, n), up to about 1: how central the patches are that resemble each of `patches` (P, n, k).

    Users center the object that they enroll. A texture looks the same at the border as in the center, so all of it is
    central. Patches that match any of `background_cells` (N, k) are down-weighted.
    """
    weights = 1 - _BACKGROUND_SUPPRESSION * _BACKGROUND_MATCH((patches @ background_cells.T).amax(-1))
    affinity = (patches @ grid.pool_descriptors(patches).flatten(0, 1).T / _PROPAGATION_TEMPERATURE).softmax(-1)
    centrality = weights * (-(grid.centres - 0.5).square().sum(-1) / (2 * _CENTER_PRIOR_SIGMA**2)).exp()
    for _ in range(_PROPAGATION_STEPS):
        centrality = weights * (affinity @ grid.pool_values(centrality).reshape(-1, 1)).squeeze(-1)
    return centrality / centrality.topk(1 + grid.patch_count // _PATCHES_PER_PEAK).values[:, -1:]


def estimate_foreground(centrality: Tensor) -> Tensor:
    """Return each patch's probability of belonging to the object, from its `centrality`."""
    return _FOREGROUND(centrality)


def estimate_fixed_scene(grid: PatchGrid, patches: Tensor, foreground: Tensor) -> Tensor:
    """Return the probability that all of a class's images show the same scene, which is 0 for a single image.

    The scene is the part of `patches` (P, n, k) that lies outside `foreground` (P, n).
    """
    cells = grid.pool_descriptors(patches)
    context_weights = grid.pool_values(1 - foreground).square()
    image_numbers = torch.ones_like(foreground[:, :1]).cumsum(0)
    similarity = (cells.unsqueeze(1) @ cells.mT.unsqueeze(0)).amax(-1)  # (P, P, cells)
    best_in_other_images = (similarity - _SELF_MATCH_PENALTY * (image_numbers == image_numbers.T).unsqueeze(-1)).amax(1)
    return _FIXED_SCENE((context_weights * best_in_other_images).sum() / (context_weights.sum() + 1))


def compute_appearance(grid: PatchGrid, patches: Patches, centrality: Tensor) -> Appearance:
    """Return the `Appearance` of one class, from the `patches` of its P images and their `centrality` (P, n)."""
    descriptors = patches.descriptors
    foreground = estimate_foreground(centrality)
    object_weights = foreground * centrality.clamp(min=0, max=1)
    exemplars = _select_exemplars(
        descriptors.flatten(0, 1), object_weights.flatten() ** _EXEMPLAR_WEIGHT_EXPONENT, foreground.flatten()
    )

    context_weights = grid.pool_values(1 - foreground).square().unsqueeze(-1)
    context = normalize_rows((context_weights * grid.pool_descriptors(descriptors)).sum(0))
    context = context * _CONTEXT_VISIBLE(context_weights.amax(0))

    histograms = ((object_weights + 1e-6).unsqueeze(1) @ patches.colors).squeeze(1)
    histograms = histograms / histograms.sum(-1, keepdim=True)
    image_count = count_elements(histograms[:, 0])
    # The mean Bhattacharyya coefficient over ordered pairs. One prior pair makes it defined for a single image.
    agreement_sum = histograms.sqrt().sum(0).square().sum() - image_count + 2 * _PRIOR_COLOR_CONSISTENCY
    color_consistency = agreement_sum / (image_count * image_count - image_count + 2)
    mean_coverage = compute_coverage(descriptors @ exemplars.T, exemplars).mean()
    profile = torch.cat([histograms.mean(0), torch.stack([color_consistency, mean_coverage])])
    return Appearance(exemplars, context, profile)


def compute_coverage(similarity: Tensor, exemplars: Tensor) -> Tensor:
    """Return the visible fraction of an object, from a frame's `similarity` (..., n, exemplars) to its `exemplars`."""
    return similarity.amax(-2).sum(-1) / (exemplars.square().sum(-1).sqrt().sum(-1) + 1e-3)


def _select_exemplars(patches: Tensor, weights: Tensor, foreground: Tensor) -> Tensor:
    """Sample `patches` (N, k) by `weights` (N,), refine them with one k-means step, and scale them by `foreground`.

    This is Efraimidis-Spirakis sampling, with the golden ratio's low-discrepancy sequence in place of random numbers.
    """
    sequence = torch.ones_like(weights).cumsum(0) * _GOLDEN_RATIO_FRACTION
    sampling_keys = (sequence - sequence.floor() + 1e-4).clamp(max=0.9999).log() / (weights + 1e-6)
    seed_indices = sampling_keys.topk(EXEMPLAR_COUNT).indices
    assignments = (_KMEANS_SHARPNESS * patches @ patches[seed_indices].T).softmax(-1) * (weights + 1e-4).unsqueeze(-1)
    return normalize_rows(assignments.T @ patches) * (2 * foreground[seed_indices]).clamp(max=1).unsqueeze(-1)
