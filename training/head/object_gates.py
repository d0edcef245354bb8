"""The pretrained models' gates, which weight a query's regions and patches by fixed rules."""

import torch
from torch import Tensor, nn

from training.head.operations import SoftThreshold

OBJECT_MARGIN = 0.1  # A patch must match an object better than any known context by this cosine.

_TOP_REGION_COUNT = 4
_FULL_FRAME_WEIGHT = 2  # Relative to one top region.
_OBJECT_PATCH = SoftThreshold(OBJECT_MARGIN, 0.05)
_PATCH_WEIGHT_SHARPNESS = 7  # The inverse temperature of the softmax over the patches that pass.


class BestRegionsGate(nn.Module):
    """Passes each class's top regions, and gives additional weight to the full frame, which is region 0."""

    def __init__(self, width: int) -> None:
        super().__init__()

    def forward(self, similarity: Tensor, queries: Tensor, selected_mean: Tensor) -> Tensor:
        threshold = similarity.topk(_TOP_REGION_COUNT, dim=-2).values[..., -1:, :]
        is_top_region = (similarity >= threshold).to(similarity.dtype)
        is_full_frame = (torch.arange(similarity.shape[-2], device=similarity.device) == 0)[:, None]
        return (is_top_region + _FULL_FRAME_WEIGHT * is_full_frame) / _FULL_FRAME_WEIGHT


def compute_patch_weights(object_similarity: Tensor, context_similarity: Tensor) -> Tensor:
    """Return weights (B, n) that sum to 1, on patches with high `object_similarity` and low `context_similarity`."""
    is_object = _OBJECT_PATCH(object_similarity - context_similarity)
    weights = is_object * (_PATCH_WEIGHT_SHARPNESS * object_similarity).exp() + 1e-6
    return weights / weights.sum(-1, keepdim=True)
