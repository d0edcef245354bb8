"""Scores queries, and computes the confidence features of the best match and of the gallery."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import normalize

from training.head.head import GatedLogits, Head, RegionPrototypes, group_support
from training.head.matching import COSINE_CEILING, compute_object_features, match_patches
from training.head.object_head import ObjectHead, PatchPrototypes
from training.head.operations import normalize_rows

_DUPLICATE_DISTANCE = 0.04  # Images within this cosine distance count partly as duplicates.
_MAX_CALIBRATED_CLASS_COUNT = 64  # Calibration has seen no larger gallery, so larger ones count as this size.
_UNIFORMITY_CEILING = 1.01  # Above 1, to keep the logarithm finite.


class ScoreOutputs(NamedTuple):
    """The runtime's `Scores`, as tensors."""

    probabilities: Tensor
    """(B, C): class probabilities before calibration."""
    features: Tensor
    """(B, features): the confidence features."""
    region_match: Tensor
    """(B, m): each region's cosine to the top class."""
    object_map: Tensor | None = None
    """(B, n): each patch's probability of showing the top class. None for a model without patches."""

    def to_tuple(self) -> tuple[Tensor, ...]:
        """Return the outputs that are not None."""
        return tuple(tensor for tensor in self if tensor is not None)


def compute_class_statistics(support: Tensor, background: Tensor) -> Tensor:
    """Return (C, 2) for `support` (C, P, m, d), centered on the `background` descriptor (d,).

    The columns are the reciprocal of the number of distinct images, and the log of the distance between them. A burst
    of near-identical frames has the statistics of one image, so it does not make the class appear compact.
    """
    embeddings = normalize(support.mean(-2) - background, dim=-1)
    distance = (1 - embeddings @ embeddings.mT).clamp(min=0)
    distinctness = (distance / _DUPLICATE_DISTANCE).square().clamp(max=1)
    redundancy = 1 - distinctness.mean((-2, -1))
    mean_distance = (distinctness * distance).mean((-2, -1)) / (1 - redundancy + 1e-6)
    return torch.stack([redundancy, (1 - redundancy) * (mean_distance + _DUPLICATE_DISTANCE).log()], -1)


def score_queries(
    head: Head, queries: Tensor, prototypes: RegionPrototypes, statistics: Tensor, class_mask: Tensor
) -> ScoreOutputs:
    """Score `queries` (B, m, d) against `prototypes` with a `head` that has no patches.

    `statistics` (C, 2) is from `compute_class_statistics`. `class_mask` (C,) is 1 for a class and 0 for padding.
    """
    region_scores = head.score_regions(queries, prototypes, class_mask)
    probabilities = region_scores.logits.softmax(-1)
    return _compute_region_outputs(head, queries, prototypes, statistics, class_mask, region_scores, probabilities)


def score_queries_with_patches(
    head: ObjectHead,
    queries: Tensor,
    prototypes: RegionPrototypes,
    patch_prototypes: PatchPrototypes,
    statistics: Tensor,
    class_mask: Tensor,
) -> ScoreOutputs:
    """Score `queries` (B, r, d) as `score_queries` does, and refine the result with `patch_prototypes`.

    Background images compete by patches only, because a small object may not fill any region.
    """
    regions = queries[:, : head.region_count]
    patches = head.grid.unpack_patches(queries[:, head.region_count :])
    object_class_mask = class_mask * (1 - patch_prototypes.hidden)
    region_scores = head.score_regions(regions, prototypes, object_class_mask)
    shortlist, appearances = head.shortlist_classes(region_scores.logits, object_class_mask, patch_prototypes)
    nearest_background, background_cells = head.find_nearest_backgrounds(
        regions[:, 0] @ prototypes.means.T, patch_prototypes
    )
    matches = match_patches(head.grid, patches, appearances, shortlist.sum(-1), background_cells)
    bonus = (matches.bonus.unsqueeze(-1) * shortlist).sum(1)
    probabilities = (region_scores.logits + head.log_scale.exp() * bonus).softmax(-1)

    region_outputs = _compute_region_outputs(
        head, regions, prototypes, statistics, object_class_mask, region_scores, probabilities
    )
    shortlist_probabilities = (shortlist * probabilities.unsqueeze(1)).sum(-1)
    patch_features, object_map = compute_object_features(
        head.grid, patches, appearances, matches, shortlist_probabilities
    )
    background_probabilities = matches.background_probability * nearest_background
    return ScoreOutputs(
        probabilities * (1 - background_probabilities.sum(-1, keepdim=True)) + background_probabilities,
        torch.cat([region_outputs.features, patch_features], -1),
        region_outputs.region_match,
        object_map,
    )


def score_episode(
    head: Head, support: Tensor | Sequence[Tensor], queries: Tensor, background_count: int = 0
) -> ScoreOutputs:
    """Fit `head` to `support` and score `queries`, as the runtime does.

    The last `background_count` classes of `support` are background images.
    """
    class_mask = queries.new_ones(len(support))
    if isinstance(head, ObjectHead):
        regions = [head.get_upright_regions(class_support[None]) for class_support in support]
    else:
        regions = group_support(support)
    statistics = torch.cat([compute_class_statistics(group, head.background) for group in regions])
    if isinstance(head, ObjectHead):
        prototypes, patch_prototypes = head.fit_with_patches(list(support), background_count)
        return score_queries_with_patches(head, queries, prototypes, patch_prototypes, statistics, class_mask)
    return score_queries(head, queries, head.fit_prototypes(support), statistics, class_mask)


def _compute_region_outputs(
    head: Head,
    queries: Tensor,
    prototypes: RegionPrototypes,
    statistics: Tensor,
    class_mask: Tensor,
    region_scores: GatedLogits,
    probabilities: Tensor,
) -> ScoreOutputs:
    """Return `probabilities` (B, C) with the regions' confidence features for the top class.

    The top class is a probability-weighted blend of all classes, so the features are continuous at a tie.
    """
    logits, gate = region_scores
    class_count = class_mask.sum(-1, keepdim=True)
    region_weights = (gate * probabilities.unsqueeze(-2)).sum(-1)

    def center_and_normalize(descriptors: Tensor) -> Tensor:
        return normalize_rows(descriptors - head.background)

    top_class = center_and_normalize(probabilities @ prototypes.means)
    regions = center_and_normalize(queries)
    region_match = (regions * top_class.unsqueeze(-2)).sum(-1)
    weighted_match = (region_weights * region_match).sum(-1, keepdim=True)
    cosine = weighted_match / region_weights.sum(-1, keepdim=True).clamp(min=1e-12)
    # The class's similarity to the gallery center distinguishes a fine-grained gallery from a mixed one.
    center_cosine = (top_class * center_and_normalize(prototypes.centre)).sum(-1, keepdim=True)
    inverse_class_count = torch.ones_like(cosine) / class_count
    top_logit = logits.amax(-1, keepdim=True)
    features = [
        cosine,
        (COSINE_CEILING - cosine).log(),
        top_logit,
        top_logit * inverse_class_count,
        probabilities.amax(-1, keepdim=True).log(),
        (1 - inverse_class_count) * (COSINE_CEILING - center_cosine).log(),
        inverse_class_count,
        inverse_class_count.clamp(min=1 / _MAX_CALIBRATED_CLASS_COUNT).log(),
        probabilities @ statistics,
        # The log variance across regions, which is low for a wall or for noise.
        (_UNIFORMITY_CEILING - regions.mean(-2).square().sum(-1, keepdim=True)).log(),
    ]
    return ScoreOutputs(probabilities, torch.cat(features, -1), region_match)
