"""The pretrained models' head, in which patches locate the object's regions and separate the top classes."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from tclds_rt.images.views import FULL_VIEW, PATCH_MODEL_VIEWS
from tclds_rt.recognition.confidence import create_default_calibration
from tclds_rt.tasks.classification.head import MAX_BACKGROUND_IMAGES, MAX_PATCH_IMAGES
from training.backbones.base import Backbone
from training.config import ModelConfig
from training.head.foreground import (
    Appearance,
    compute_appearance,
    compute_centrality,
    estimate_fixed_scene,
    estimate_foreground,
)
from training.head.head import GatedLogits, Head, RegionPrototypes
from training.head.operations import count_elements, normalize_rows
from training.head.patches import PatchGrid

_SHORTLIST_SIZE = 6  # The number of classes whose patches a frame is matched with.
_NEAREST_BACKGROUND_COUNT = 2  # The number of background images whose cells a frame is matched with.
_BACKGROUND_CENTRALITY_PENALTY = 2  # Large enough that a background image has no foreground.
_FOREGROUND_BONUS = 3  # For a region on the object in a fixed scene, in standard deviations of the contrast.
_OWN_IMAGE_DISCOUNT = 0.7  # The fraction of an image's own mean that its intra-class similarity excludes.
_CONTEXT_WEIGHT_EXPONENT = 4  # Concentrates the scene's descriptor on regions without any foreground.
_ROTATED_MEAN_WEIGHT = 0.15  # The weight of the rotated views in a class's mean.
_ROTATION_SCATTER_WEIGHT = 0.3  # The weight of the rotation offset in a class's scatter.
_MASKED_SCORE_PENALTY = 1e4
_PADDING_SCORE = -1e9


class ClassSelection(NamedTuple):
    """The result of selection for one class. The field names are ONNX output names."""

    means: Tensor
    """(1, d): the mean selected descriptor."""
    moment: Tensor
    """(d, d): the second moment of the selected descriptors, plus the directions for whitening to suppress."""
    selection: Tensor
    """(S, n): each patch's foreground probability, in the S sampled images."""
    one_place: Tensor
    """(1,): the probability that all of the class's images show the same scene."""
    exemplars: Tensor
    """This field and those below are as in `PatchPrototypes`, with C = 1."""
    surroundings: Tensor
    profile: Tensor
    hidden: Tensor


class PatchPrototypes(NamedTuple):
    """Everything that patch matching needs from a support set. The field names are ONNX input names."""

    exemplars: Tensor
    """(C, EXEMPLAR_COUNT, k) in FP16: `Appearance.exemplars`."""
    surroundings: Tensor
    """(C, cells, k) in FP16: `Appearance.context`."""
    profile: Tensor
    """(C, bins + 2): `Appearance.profile`."""
    hidden: Tensor
    """(C,): 1 for a background image, and 0 for a class."""


class ObjectHead(Head):
    """A head for backbones with patches.

    An image is r rows of width d: the full view's regions, its packed patches, and then the regions of any other views.
    """

    covered: Tensor
    """(views, m, n): the weight of each patch of the full view in each region of each view."""

    def __init__(self, config: ModelConfig, backbone: Backbone) -> None:
        super().__init__(config, backbone.width)
        assert backbone.patches
        self.grid = PatchGrid(backbone.patches)
        self.region_count = len(backbone.regions)
        self.upright_region_count = len(PATCH_MODEL_VIEWS) * self.region_count
        self.row_count = self.region_count + backbone.patches.count_rows(backbone.width)  # Of the full view.
        coverage = [self.grid.compute_region_coverage(backbone.regions, view) for view in PATCH_MODEL_VIEWS]
        for quarter_turns in backbone.patches.turns:
            coverage.append(self.grid.compute_region_coverage(backbone.regions, FULL_VIEW, quarter_turns))
        self.register_buffer("covered", torch.stack(coverage), persistent=False)
        self.prior = torch.tensor(create_default_calibration(has_patches=True))

    def forward(self, support: Tensor | Sequence[Tensor], queries: Tensor) -> GatedLogits:
        """Score `queries` against `support` by the full view's regions only, as episodic training requires."""
        count = self.region_count
        regions = support[..., :count, :] if isinstance(support, Tensor) else [rows[:, :count] for rows in support]
        return super().forward(regions, queries[..., :count, :])

    def score_regions(
        self, queries: Tensor, prototypes: RegionPrototypes, class_mask: Tensor | None = None
    ) -> GatedLogits:
        """Score `queries` as `Head.score_regions` does, and scale the logits by `config.region_weight`."""
        scores = super().score_regions(queries, prototypes, class_mask)
        weight = self.config.region_weight
        return scores if weight == 1 else scores._replace(logits=weight * scores.logits)

    def get_upright_regions(self, support: Tensor) -> Tensor:
        """Return the regions (..., P, views * m, d) of the unrotated views in `support` (..., P, r, d)."""
        regions, _ = self._gather_view_regions(support)
        return regions[..., : self.upright_region_count, :]

    def select_class(
        self,
        support: Tensor,
        sampled_support: Tensor,
        background_images: Tensor,
        is_background: Tensor,
        pool_mean_sum: Tensor,
        class_count: Tensor,
    ) -> ClassSelection:
        """Select the regions and patches of one class.

        Args:
            support: (1, P, r, d): the class's images.
            sampled_support: (S, r, d): the first S of them, whose patches are used.
            background_images: (N, row_count, d): the full views of background images.
            is_background: (1,): 1 if the class is itself a background image.
            pool_mean_sum: (d,): the sum of `compute_pool_means` over all classes.
            class_count: The number of classes, including background images.
        """
        grid = self.grid
        patches = grid.unpack_patches(sampled_support[:, self.region_count : self.row_count])
        background_patches = grid.unpack_patches(background_images[:, self.region_count :])
        background_cells = grid.pool_descriptors(background_patches.descriptors).flatten(0, 1)
        centrality = compute_centrality(grid, patches.descriptors, background_cells)
        centrality = centrality - _BACKGROUND_CENTRALITY_PENALTY * is_background
        foreground = estimate_foreground(centrality)
        fixed_scene = estimate_fixed_scene(grid, patches.descriptors, foreground) * (1 - is_background)

        mean, within_class = self._select_regions(support, foreground, fixed_scene, pool_mean_sum, class_count)
        appearance = compute_appearance(grid, patches, centrality)
        return ClassSelection(
            # These two take most of a gallery's memory, so they are stored in FP16.
            exemplars=appearance.exemplars[None].half(),
            surroundings=appearance.context[None].half(),
            profile=appearance.profile[None],
            means=mean,
            moment=within_class + mean.T @ mean,
            selection=foreground,
            one_place=fixed_scene,
            hidden=is_background.clone(),
        )

    def fit_with_patches(
        self, support: Sequence[Tensor], background_count: int = 0
    ) -> tuple[RegionPrototypes, PatchPrototypes]:
        """Fit prototypes to `support`, one (P, r, d) per class. The last `background_count` are background images."""
        object_class_count = len(support) - background_count
        class_count = support[0].new_tensor(len(support))
        pool_means = [self.compute_pool_means(self.get_upright_regions(rows[None])) for rows in support]
        pool_mean_sum = torch.cat(pool_means).sum(0)
        full_views = [rows[0, : self.row_count] for rows in support[object_class_count:][:MAX_BACKGROUND_IMAGES]]
        background_images = torch.stack(full_views or [torch.zeros_like(support[0][0, : self.row_count])])
        selections = []
        for index, rows in enumerate(support):
            is_background = class_count.new_tensor([index >= object_class_count])
            selections.append(
                self.select_class(
                    rows[None], rows[:MAX_PATCH_IMAGES], background_images, is_background, pool_mean_sum, class_count
                )
            )
        means = torch.cat([selection.means for selection in selections])
        moment = torch.stack([selection.moment for selection in selections]).sum(0)
        patch_prototypes = PatchPrototypes._make(
            torch.cat([getattr(selection, field) for selection in selections]) for field in PatchPrototypes._fields
        )
        return self.build_prototypes(means, moment, class_count), patch_prototypes

    def shortlist_classes(
        self, logits: Tensor, class_mask: Tensor, prototypes: PatchPrototypes
    ) -> tuple[Tensor, Appearance]:
        """Return the R classes in `class_mask` (C,) with the top `logits` (B, C).

        The result is their one-hot encoding (B, R, C), and their appearances (B, R, ...) from `prototypes`.
        """
        indices, one_hot = _select_masked_top_k(logits, class_mask, _SHORTLIST_SIZE)
        return one_hot, Appearance(
            exemplars=prototypes.exemplars[indices].float(),
            context=prototypes.surroundings[indices].float(),
            profile=prototypes.profile[indices].float(),
        )

    def find_nearest_backgrounds(self, similarity: Tensor, prototypes: PatchPrototypes) -> tuple[Tensor, Tensor]:
        """Return the background image with the top `similarity`, one-hot (B, C), and the top few's cells (B, N, k).

        Both are 0 if `prototypes` has no background image.
        """
        indices, one_hot = _select_masked_top_k(similarity, prototypes.hidden, _NEAREST_BACKGROUND_COUNT)
        nearest = one_hot[:, 0]
        cells = prototypes.surroundings[indices].float() * one_hot.sum(-1)[..., None, None]
        return nearest, cells.flatten(1, 2)

    def _select_regions(
        self, support: Tensor, foreground: Tensor, fixed_scene: Tensor, pool_mean_sum: Tensor, class_count: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Return the mean (1, d) and the scatter (d, d) of the selected regions of one class's `support`."""
        upright = slice(None, self.upright_region_count)
        rotated = slice(self.upright_region_count, None)
        regions, coverage = self._gather_view_regions(support[0])
        # Images beyond the sampled ones use the mean foreground, which is appended as the last row.
        sample_count = count_elements(foreground[:, 0])
        foreground_rows = torch.minimum(torch.ones_like(regions[:, 0, 0]).cumsum(0) - 1, sample_count).long()
        region_foreground = torch.cat([foreground, foreground.mean(0, keepdim=True)])[foreground_rows] @ coverage.T
        negative_mean = self.compute_negative_means(regions[None, :, upright], pool_mean_sum, class_count)[0]
        # Only a fixed scene needs the bonus. Contrast already rejects a scene that varies, and context is useful.
        upright_selected, rotated_selected = (
            self._select_top_regions(
                regions[:, views], negative_mean, _FOREGROUND_BONUS * fixed_scene * region_foreground[:, views]
            )
            for views in (upright, rotated)
        )

        context_weights = (1 - region_foreground[:, upright]).reshape(1, -1) ** _CONTEXT_WEIGHT_EXPONENT
        scene = context_weights @ (regions[:, upright].flatten(0, 1) - self.background) / (context_weights.sum() + 1)
        rotation_offset = rotated_selected.mean(0, keepdim=True) - upright_selected.mean(0, keepdim=True)
        mean = upright_selected.mean(0, keepdim=True) + _ROTATED_MEAN_WEIGHT * rotation_offset
        # Whitening suppresses the directions that are added here: the effect of rotation, and the fixed scene.
        scatter = (
            _compute_covariance(upright_selected)
            + _compute_covariance(rotated_selected)
            + _ROTATION_SCATTER_WEIGHT * rotation_offset.T @ rotation_offset
            + fixed_scene * scene.T @ scene
        )
        return mean, scatter

    def _gather_view_regions(self, support: Tensor) -> tuple[Tensor, Tensor]:
        """Return all views' regions (..., P, views * m, d) in `support`, and their patch coverage (views * m, n).

        The full view replaces each view that `support` lacks.
        """
        region_indices = torch.arange(self.covered.shape[0] * self.region_count, device=support.device)
        row_indices = torch.where(
            region_indices < self.region_count, region_indices, region_indices + self.row_count - self.region_count
        )
        is_present = row_indices < count_elements(support[..., :1, :, 0])
        full_view_indices = region_indices % self.region_count
        regions = support.index_select(-2, torch.where(is_present, row_indices, full_view_indices))
        return regions, self.covered.flatten(0, 1)[torch.where(is_present, region_indices, full_view_indices)]

    def _select_top_regions(self, regions: Tensor, negative_mean: Tensor, bonus: Tensor) -> Tensor:
        """Return each image's top K `regions` (P, m, d), concatenated, by standardized contrast plus `bonus` (P, m)."""
        image_means = regions.mean(1)
        # Down-weight each image's own mean, so that its background does not inflate intra-class similarity.
        positive_sums = image_means.sum(0) - _OWN_IMAGE_DISCOUNT * image_means
        positive_means = positive_sums / (count_elements(image_means[:, 0]) - _OWN_IMAGE_DISCOUNT)
        contrast = (regions * (positive_means - negative_mean).unsqueeze(1)).sum(-1).flatten()
        z_scores = normalize_rows(contrast - contrast.mean()) * count_elements(contrast).sqrt()
        scores = z_scores.reshape(-1, regions.shape[1]).detach() + bonus
        return self.selection.select_top_k(regions, scores).flatten(0, 1)


def _compute_covariance(descriptors: Tensor) -> Tensor:
    offsets = descriptors - descriptors.mean(0)
    return offsets.T @ offsets / count_elements(offsets[:, 0])


def _select_masked_top_k(scores: Tensor, mask: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """Return the indices (B, count) of the top `scores` (B, C) where `mask` (C,) is 1, and their one-hot (B, count, C).

    If `mask` has fewer than `count` classes, the remaining entries of both are 0.
    """
    indices = pad(scores + _MASKED_SCORE_PENALTY * (mask - 1), (0, count), value=_PADDING_SCORE).topk(count).indices
    class_indices = torch.ones_like(mask).cumsum(0) - 1
    one_hot = (indices.unsqueeze(-1).to(class_indices.dtype) == class_indices) * mask
    return (one_hot * class_indices).sum(-1).long(), one_hot
