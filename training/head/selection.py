"""Contrastive selection of a class's support descriptors, in O(N d)."""

import torch
from torch import Tensor, nn
from torch.nn.functional import normalize

from training.config import ModelConfig

_RATIO_DENOMINATOR = 10_000


def compute_contrast(pool: Tensor, negative_mean: Tensor) -> Tensor:
    """Return SIM_intra - SIM_inter (..., N) for the unit descriptors in `pool` (..., N, d).

    `negative_mean` (..., d) is the mean of the other classes. CDS = sigmoid(softmax(SIM_intra) / softmax(SIM_inter)) is
    monotonic in this difference, so both give the same ranking.
    """
    peer_count = (torch.ones_like(pool[..., :1]).sum(-2) - 1).clamp(min=1)
    return (pool @ (pool.sum(-2) / peer_count - negative_mean).unsqueeze(-1)).squeeze(-1) - 1 / peer_count


class Selection(nn.Module):
    """Selects the fraction K of a class's descriptors with the highest CDS."""

    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        self.top_k_ratio = config.keep
        self.pool_mode = config.pool

    def pool_descriptors(self, support: Tensor) -> Tensor:
        """Return the candidate descriptors (..., N, d) of a class's `support` (..., P, m, d)."""
        return normalize(support.mean(-3), dim=-1) if self.pool_mode == "shot_mean" else support.flatten(-3, -2)

    def score_descriptors(self, pool: Tensor, negative_mean: Tensor) -> Tensor:
        """Return scores (..., N) that rank `pool` (..., N, d) as CDS does, given `negative_mean` (..., d)."""
        return compute_contrast(pool, negative_mean)

    def forward(self, support: Tensor, negative_mean: Tensor) -> Tensor:
        """Return the top K descriptors (..., k, d) of `support` (..., P, m, d), contrasted with `negative_mean`."""
        pool = self.pool_descriptors(support)
        if self.top_k_ratio == 1:
            return pool
        scores = self.score_descriptors(pool.detach(), negative_mean.detach())
        if self.pool_mode == "each_photo":
            return self.select_top_k(support, scores.unflatten(-1, support.shape[-3:-1])).flatten(-3, -2)
        return self.select_top_k(pool, scores)

    def select_top_k(self, descriptors: Tensor, scores: Tensor) -> Tensor:
        """Return the fraction K of `descriptors` (..., N, d) with the highest `scores` (..., N), and at least one."""
        # Integer arithmetic makes an exported graph round exactly as Python does.
        count = torch.sym_max(1, scores.shape[-1] * round(self.top_k_ratio * _RATIO_DENOMINATOR) // _RATIO_DENOMINATOR)
        indices = scores.topk(count).indices
        return descriptors.gather(-2, indices.unsqueeze(-1).expand(*indices.shape, descriptors.shape[-1]))
