"""The detector's head, as steps that are each exported as a graph.

A class has one prototype for scene patches, one that separates it from its context in a crop, and one for each part.
"""

import torch
from torch import Tensor, nn

from training.config import ModelConfig
from training.finding.crops import PARTS, Outline, pool_parts, rim
from training.finding.proposals import Proposals
from training.head.gates import ABSENT
from training.head.selection import Selection

BACKGROUND_PATCH_COUNT = 256

_GENERIC_BACKGROUND_WEIGHT = 0.1  # The weight of generic scenes among a class's negatives.
_SCENE_RIDGE = 0.6
_PART_RIDGE = 1.5
_CROP_CONTEXT_SCATTER_WEIGHT = 0.2  # Relative to the scatter of the parts.
_CROP_CONTEXT_CLASS_COUNT = 2  # The number of classes that the context counts as, in the center of the parts.


class DetectorHead(nn.Module):
    """Fits class prototypes, proposes boxes in a scene, and refines and classifies each box in a crop."""

    background: Tensor
    """(BACKGROUND_PATCH_COUNT, d): patches of generic scenes."""
    rim: Tensor
    """(N,): 1 for the patches on a crop's border."""

    def __init__(self, config: ModelConfig, width: int) -> None:
        super().__init__()
        self.selection = Selection(config)
        self.proposals = Proposals()
        self.in_crop = Outline(level=0.58, centring=0.5)
        self.in_close_up = Outline(level=0.35, centring=0)
        self.register_buffer("background", torch.zeros(BACKGROUND_PATCH_COUNT, width, dtype=torch.float16))
        self.register_buffer("rim", rim(), persistent=False)

    def locate_object(self, descriptors: Tensor) -> Tensor:
        """Return the box (4,) around the part of a close-up's `descriptors` (N, d) that differs from its border."""
        saliency = (1 - (descriptors @ descriptors.T * self.rim).amax(-1)).square() * (1 - self.rim) + 1e-9
        border_mean = self.rim @ descriptors / self.rim.sum()
        direction = saliency @ descriptors / saliency.sum() - border_mean
        object_map = (descriptors - border_mean) @ direction / (direction.square().sum() + 1e-9)
        return self.in_close_up(object_map[None])[0]

    def select_descriptors(
        self, box_patches: Tensor, scene_context: Tensor, parts: Tensor, crop_context: Tensor
    ) -> tuple[Tensor, ...]:
        """Select one class's `box_patches` that are most similar to each other and least similar to `scene_context`.

        Each argument is (P, n, d) for the class's P examples. Return the mean (d,) of the selected patches, the means
        (PARTS ** 2, d) of `parts`, the mean (d,) of `crop_context`, and the residuals (n, d) of the first two.
        """
        selected = self.selection(box_patches[None], scene_context.mean((0, 1))[None])[0]
        parts = parts.unflatten(1, (-1, PARTS**2)).flatten(0, 1)
        mean = selected.mean(0)
        template = parts.mean(0)
        return mean, template, crop_context.mean((0, 1)), selected - mean, (parts - template).flatten(0, 1)

    def compute_scatter(
        self, patch_residuals: Tensor, part_residuals: Tensor, scene_patches: Tensor, crop_context: Tensor
    ) -> tuple[Tensor, ...]:
        """Return the center (d,) and the regularized scatter matrix (d, d) for scenes, and then those for crops.

        Scenes use `patch_residuals` and `scene_patches`; crops use `part_residuals` and `crop_context`. Each is (n, d).
        """
        width = patch_residuals.shape[-1]
        identity = _create_identity(patch_residuals)
        scene_center, scene_covariance = self._compute_context_statistics(scene_patches)
        context_center, context_covariance = self._compute_context_statistics(crop_context)
        scene_scatter = (_compute_moment(patch_residuals) + scene_covariance) / 2 + _SCENE_RIDGE / width * identity
        part_scatter = _compute_moment(part_residuals) + _CROP_CONTEXT_SCATTER_WEIGHT * context_covariance
        mean_variance = (part_scatter * identity).sum() / width + 1e-7
        return scene_center, scene_scatter, context_center, part_scatter + _PART_RIDGE * mean_variance * identity

    def compute_prototypes(
        self,
        means: Tensor,
        templates: Tensor,
        context_means: Tensor,
        scene_center: Tensor,
        inverse_scene_scatter: Tensor,
        context_center: Tensor,
        inverse_crop_scatter: Tensor,
    ) -> tuple[Tensor, ...]:
        """Return the scene prototypes and offsets, the crop prototypes and offsets, and the parts and their center.

        `means`, `templates` and `context_means` stack each class's result of `select_descriptors`. The other arguments
        are the results of `compute_scatter`, with the matrices inverted.
        """
        object_means = templates.mean(1)
        class_count = torch.ones_like(object_means[:, :1]).sum(0)
        center_sum = object_means.sum(0) + _CROP_CONTEXT_CLASS_COUNT * context_center
        part_center = center_sum / (class_count + _CROP_CONTEXT_CLASS_COUNT)
        parts = (templates - part_center) @ inverse_crop_scatter
        parts = parts * ((parts * (templates - part_center)).sum(-1, keepdim=True) + 1e-9).rsqrt()
        scene_discriminant = _fit_discriminant(means, scene_center, inverse_scene_scatter)
        crop_discriminant = _fit_discriminant(object_means, context_means, inverse_crop_scatter)
        return *scene_discriminant, *crop_discriminant, parts, part_center

    def propose_boxes(
        self,
        descriptors: Tensor,
        prototypes: Tensor,
        offsets: Tensor,
        aspect_statistics: Tensor,
        class_mask: Tensor,
        grid_shape: Tensor,
    ) -> Tensor:
        """Return proposals (1, SEEDS, 5), each a contrast and a box, for a scene's `descriptors` (1, 1, N, d).

        `prototypes` (C, d) and `offsets` (C,) are those for scenes. `class_mask` (C,) is 0 for padding. `Proposals`
        describes `aspect_statistics` and `grid_shape`.
        """
        patch_scores = descriptors[0, 0] @ prototypes.T + ((1 - class_mask) * ABSENT - offsets)
        return self.proposals(patch_scores, aspect_statistics, grid_shape)[None]

    def classify_crops(
        self,
        descriptors: Tensor,
        prototypes: Tensor,
        offsets: Tensor,
        part_prototypes: Tensor,
        class_mask: Tensor,
        part_center: Tensor,
        inverse_scatter: Tensor,
    ) -> Tensor:
        """Return (1, B, 6), a similarity, a class index and a normalized box, for crop `descriptors` (1, B, N, d).

        `class_mask` (C,) is 0 for padding. The other arguments are those for crops in `compute_prototypes`.
        """
        patches = descriptors[0]
        padding_penalty = (1 - class_mask) * ABSENT
        # The mask is a row matrix, because TensorRT cannot multiply a vector by a batch of matrices.
        interior_mean = ((1 - self.rim)[None] @ patches)[:, 0] / (1 - self.rim).sum()
        initial_class = (interior_mean @ prototypes.T - offsets + padding_penalty).argmax(-1)
        object_maps = (patches @ prototypes[initial_class][..., None])[..., 0] - offsets[initial_class][:, None]
        boxes = self.in_crop(object_maps)

        parts = (pool_parts(patches, boxes) - part_center).flatten(0, 1)
        parts = parts * ((parts @ inverse_scatter * parts).sum(-1, keepdim=True) + 1e-9).rsqrt()
        # In this operand order, because a large gallery's transposed parts would not fit in a Jetson's workspace.
        cosines = part_prototypes.flatten(0, 1) @ parts.T
        cosines = cosines.reshape(-1, PARTS**2, len(patches), PARTS**2).permute(2, 0, 3, 1)
        aligned_similarity = (cosines * torch.eye(PARTS**2, device=cosines.device)).sum(-1).mean(-1)
        # Each part's best match in both directions, which tolerates rotation.
        chamfer_similarity = (cosines.amax(-1).mean(-1) + cosines.amax(-2).mean(-1)) / 2
        class_similarity = (aligned_similarity + chamfer_similarity) / 2 + padding_penalty
        similarity, class_index = class_similarity.max(-1, keepdim=True)
        return torch.cat([similarity, class_index.float(), boxes], -1)[None]

    def _compute_context_statistics(self, patches: Tensor) -> tuple[Tensor, Tensor]:
        """Return the mean (d,) and covariance (d, d) of `patches` (n, d), mixed with the generic background."""
        weight = _GENERIC_BACKGROUND_WEIGHT
        background = self.background.float()
        center = (1 - weight) * patches.mean(0) + weight * background.mean(0)
        return center, (1 - weight) * _compute_moment(patches - center) + weight * _compute_moment(background - center)


def _create_identity(rows: Tensor) -> Tensor:
    """Return the identity (d, d), computed from `rows` (n, d) so that the exporter does not store it as a constant."""
    indices = torch.arange(rows.shape[-1], device=rows.device) + 0 * rows[0]
    return (indices[:, None] == indices).to(rows.dtype)


def _compute_moment(rows: Tensor) -> Tensor:
    return rows.T @ rows / torch.ones_like(rows[:, :1]).sum(0)


def _fit_discriminant(positive_means: Tensor, negative_means: Tensor, inverse_scatter: Tensor) -> tuple[Tensor, Tensor]:
    """Return the weights (C, d) and offsets (C,) that score `positive_means` as 1 and `negative_means` as 0."""
    weights = (positive_means - negative_means) @ inverse_scatter
    weights = weights / ((weights * (positive_means - negative_means)).sum(-1, keepdim=True) + 1e-9)
    return weights, (weights * negative_means).sum(-1)
