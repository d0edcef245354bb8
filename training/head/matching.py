"""Matches a frame's patches with those of its shortlisted classes."""

from typing import NamedTuple

import torch
from torch import Tensor

from training.head.foreground import (
    COLOR_CONSISTENCY_COLUMN,
    COLOR_HISTOGRAM_COLUMNS,
    MEAN_COVERAGE_COLUMN,
    Appearance,
    compute_coverage,
)
from training.head.object_gates import OBJECT_MARGIN, compute_patch_weights
from training.head.operations import SoftThreshold, normalize_rows
from training.head.patches import Patches, PatchGrid

COSINE_CEILING = 1.03  # Above 1, so that log(COSINE_CEILING - cosine) is finite.

# The terms of a class's similarity bonus.
_VOTE_SHARPNESS = 20  # The inverse temperature of a patch's softmax over classes.
_VOTE_SCALE = 100  # The vote term is log(1 + _VOTE_SCALE * votes).
_VOTE_WEIGHT = 0.07
_COVERAGE_WEIGHT = 0.85
_COLOR_WEIGHT = 0.15
_MAX_COLOR_DISTANCE = 5
_COLOR_CONSISTENCY_CEILING = 1.05  # Above 1, so that the color distance has a positive divisor.

# The vote and coverage terms gain weight if the top two classes are similar and the frame matches them closely.
_SIMILAR_CLASSES = SoftThreshold(0.83, 0.05)  # On the cosine between their mean exemplars.
_CLOSE_MATCH = SoftThreshold(0.69, 0.04)  # On the weighted mean of the patches' best cosines.
_CLOSE_MATCH_GAIN = 3
_NEAR_EXACT_MATCH = SoftThreshold(0.89, 0.02)
_NEAR_EXACT_MATCH_GAIN = 7

_MIN_OBJECT_PATCH_COUNT = 12
_BACKGROUND_SOFTNESS = 0.03  # The width of the sigmoid on the object's margin over the background images.

# The confidence features and the object map.
_MAX_MARGIN_FEATURE = 0.25  # A larger margin only measures how unusual the context is.
_NOVEL_CELL_COUNT = 3  # The number of cells, least similar to any known context, that are averaged.
_MIN_CONTEXT_SIMILARITY = 0.5
_MAP_MARGIN_SOFTNESS = 0.05
_MAP_PEAK_FRACTION = 0.75  # A patch of the object reaches this fraction of the best patch's similarity.
_MAP_PEAK_SOFTNESS = 0.04


class PatchMatches(NamedTuple):
    """The matches of B frames with R shortlisted classes each."""

    bonus: Tensor
    """(B, R): the term to add to each class's region similarity."""
    object_similarity: Tensor
    """(B, R, n): each patch's best cosine to the class's exemplars."""
    coverage: Tensor
    """(B, R): the visible fraction of each class's object."""
    context_similarity: Tensor
    """(B, cells): each cell's best cosine to any shortlisted class's context, or to a background image."""
    background_probability: Tensor
    """(B, 1): the probability that a background image explains the frame as well as any class."""


def match_patches(
    grid: PatchGrid, patches: Patches, appearances: Appearance, shortlist_mask: Tensor, background_cells: Tensor
) -> PatchMatches:
    """Match the `patches` of B frames with `appearances` (B, R, ...) and with `background_cells` (B, N, k).

    `appearances` is sorted by descending region score. `shortlist_mask` (B, R) is 1 for a class and 0 for padding.
    """
    profile = appearances.profile
    exemplars = appearances.exemplars * shortlist_mask[..., None, None]
    similarity = (exemplars.flatten(1, 2) @ patches.descriptors.mT).unflatten(1, exemplars.shape[1:3])
    object_similarity = similarity.amax(2)
    coverage = compute_coverage(similarity.mT, exemplars)

    cells = grid.pool_descriptors(patches.descriptors).mT
    context = (appearances.context * shortlist_mask[..., None, None]).flatten(1, 2)
    background_similarity = (background_cells @ cells).amax(1)
    context_similarity = torch.maximum((context @ cells).amax(1), background_similarity)

    best_similarity = object_similarity.amax(1)
    # A patch that two classes match shows the object. One that a single class matches may be that class's clutter.
    weights = compute_patch_weights(object_similarity.mT.topk(2).values.mean(-1), context_similarity @ grid.pooling)
    # A patch that all classes match splits its vote, so only discriminative patches affect the ranking.
    votes = ((_VOTE_SHARPNESS * object_similarity).softmax(1) * weights.unsqueeze(1)).sum(-1)
    # Patches are noisier than regions for classes with high variance, so they mainly separate similar classes.
    color_bin_count = patches.colors.shape[-1]
    first_class, second_class = normalize_rows(exemplars[:, :2, :, :-color_bin_count].mean(2)).unbind(1)
    are_similar = _SIMILAR_CLASSES((first_class * second_class).sum(-1, keepdim=True))
    match_quality = (weights * best_similarity).sum(-1, keepdim=True)
    gain = _CLOSE_MATCH_GAIN * _CLOSE_MATCH(match_quality) + _NEAR_EXACT_MATCH_GAIN * _NEAR_EXACT_MATCH(match_quality)
    bonus_weight = 1 + are_similar * gain
    # Coverage is relative to the class's mean, because an untextured object matches any frame well.
    relative_coverage = 1 + coverage - profile[..., MEAN_COVERAGE_COLUMN]
    bonus = bonus_weight * (_VOTE_WEIGHT * (1 + _VOTE_SCALE * votes).log() + _COVERAGE_WEIGHT * relative_coverage)

    consistency_sum = (profile[..., COLOR_CONSISTENCY_COLUMN] * shortlist_mask).sum(-1, keepdim=True)
    color_consistency = consistency_sum / shortlist_mask.sum(-1, keepdim=True)
    color_distance = _compute_color_distance(
        weights.unsqueeze(1) @ patches.colors, profile[..., COLOR_HISTOGRAM_COLUMNS], color_consistency
    )
    bonus = bonus + _COLOR_WEIGHT * are_similar * (_MAX_COLOR_DISTANCE - color_distance)

    margin = _compute_object_margin(best_similarity, background_similarity @ grid.pooling)
    background_probability = ((OBJECT_MARGIN - margin) / _BACKGROUND_SOFTNESS).sigmoid()
    return PatchMatches(bonus * shortlist_mask, object_similarity, coverage, context_similarity, background_probability)


def compute_object_features(
    grid: PatchGrid, patches: Patches, appearances: Appearance, matches: PatchMatches, probabilities: Tensor
) -> tuple[Tensor, Tensor]:
    """Return the patches' confidence features (B, 7) and the object map (B, n).

    Both describe the blend of the shortlisted `appearances` and their `matches`, weighted by `probabilities` (B, R).
    """
    class_weights = probabilities.unsqueeze(1)
    object_similarity = (class_weights @ matches.object_similarity)[:, 0]
    profile = (class_weights @ appearances.profile)[:, 0]
    coverage = (probabilities * matches.coverage).sum(-1, keepdim=True)
    class_histogram = profile[:, COLOR_HISTOGRAM_COLUMNS]
    color_consistency = profile[:, COLOR_CONSISTENCY_COLUMN : COLOR_CONSISTENCY_COLUMN + 1]
    mean_coverage = profile[:, MEAN_COVERAGE_COLUMN:]
    context_similarity = matches.context_similarity @ grid.pooling
    weights = compute_patch_weights(object_similarity, context_similarity)
    margin = _compute_object_margin(object_similarity, context_similarity)
    lowest_context_similarity = -(-matches.context_similarity).topk(_NOVEL_CELL_COUNT).values.mean(-1, keepdim=True)
    features = [
        margin.clamp(max=_MAX_MARGIN_FEATURE),
        _compute_color_distance(weights.unsqueeze(1) @ patches.colors, class_histogram.unsqueeze(1), color_consistency),
        _compute_log_distance(coverage),
        _compute_log_distance(mean_coverage),
        _compute_log_distance(color_consistency),
        (matches.context_similarity.mean(-1, keepdim=True) - _MIN_CONTEXT_SIMILARITY).clamp(min=0),
        _compute_log_distance(lowest_context_similarity.clamp(min=_MIN_CONTEXT_SIMILARITY)),
    ]
    peak_similarity = object_similarity.amax(-1, keepdim=True)
    is_above_context = ((object_similarity - context_similarity) / _MAP_MARGIN_SOFTNESS).sigmoid()
    is_near_peak = ((object_similarity - _MAP_PEAK_FRACTION * peak_similarity) / _MAP_PEAK_SOFTNESS).sigmoid()
    object_map = is_above_context * is_near_peak
    return torch.cat(features, -1), object_map


def _compute_color_distance(query_histogram: Tensor, class_histogram: Tensor, color_consistency: Tensor) -> Tensor:
    """Return the squared Hellinger distance between `query_histogram` and `class_histogram`, relative to the class's.

    Color therefore matters only for a class with a high `color_consistency`.
    """
    distance = 1 - (query_histogram * class_histogram).sqrt().sum(-1)
    return (distance / (_COLOR_CONSISTENCY_CEILING - color_consistency)).clamp(max=_MAX_COLOR_DISTANCE)


def _compute_object_margin(object_similarity: Tensor, context_similarity: Tensor) -> Tensor:
    """Return the mean (B, 1) of `object_similarity - context_similarity` (B, n) over the best patches."""
    return (object_similarity - context_similarity).topk(_MIN_OBJECT_PATCH_COUNT).values.mean(-1, keepdim=True)


def _compute_log_distance(cosine: Tensor) -> Tensor:
    return (COSINE_CEILING - cosine.clamp(max=1)).log()
