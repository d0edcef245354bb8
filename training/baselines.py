"""The baseline heads that TCDS is compared with. They train and score like `Head`, but cannot be exported."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn

from training.head.head import GatedLogits, Head

_INITIAL_LOG_SCALE = 3.0


class BaselineScores(NamedTuple):
    logits: Tensor
    gate: None = None


class BaselineHead(nn.Module):
    """A head whose logits are a fixed similarity times a learned scale."""

    def __init__(self) -> None:
        super().__init__()
        self.log_scale = nn.Parameter(torch.tensor(_INITIAL_LOG_SCALE))

    def compute_similarity(self, support: Tensor, queries: Tensor) -> Tensor:
        """Return the similarity (E, B, C) between unit `queries` (E, B, m, d) and `support` (E, C, P, m, d)."""
        raise NotImplementedError

    def forward(self, support: Tensor, queries: Tensor) -> BaselineScores:
        with torch.autocast(queries.device.type, enabled=False):
            return BaselineScores(self.log_scale.exp() * self.compute_similarity(support, queries))


class ProtoNetHead(BaselineHead):
    """Scores by the negative squared distance between a query's mean descriptor and a class's."""

    def compute_similarity(self, support: Tensor, queries: Tensor) -> Tensor:
        return -(queries.mean(2).unsqueeze(2) - support.mean((2, 3)).unsqueeze(1)).square().sum(-1)


class DN4Head(BaselineHead):
    """Scores by the mean cosine of each query descriptor to its nearest neighbor in a class."""

    def compute_similarity(self, support: Tensor, queries: Tensor) -> Tensor:
        return compute_nearest_cosines(support.flatten(2, 3), queries).mean(2)


class BestMatchHead(Head):
    """TCDS with a query descriptor's maximum cosine to the selected descriptors, instead of its mean cosine.

    It has the same weights as `Head`, so it can replace a model's head. With K = 100% and no gate, it is DN4.
    """

    def forward(self, support: Tensor | Sequence[Tensor], queries: Tensor) -> GatedLogits:
        assert isinstance(support, Tensor), "support must be one tensor, with the same shot count for every class"
        with torch.autocast(queries.device.type, enabled=False):
            means = self.compute_pool_means(support)
            negative_means = (means.sum(1, keepdim=True) - means) / (means.shape[1] - 1)
            selected = self.selection(support, negative_means)
            similarity = compute_nearest_cosines(selected, queries)
            gate = self.gate(similarity, queries, selected.mean((1, 2)))
            return GatedLogits(self.log_scale.exp() * (gate * similarity).sum(2) / gate.sum(2).clamp(min=1e-12), gate)


def compute_nearest_cosines(pools: Tensor, queries: Tensor) -> Tensor:
    """Return (E, B, m, C): the top cosine of each of `queries` (E, B, m, d) in each of `pools` (E, C, N, d)."""
    episodes = zip(pools, queries.flatten(1, 2), strict=True)
    cosines = torch.stack([_compute_episode_cosines(*episode) for episode in episodes])
    return cosines.mT.unflatten(1, queries.shape[1:3])


def _compute_episode_cosines(pools: Tensor, queries: Tensor) -> Tensor:
    """Return the top cosines (C, Q) of `queries` (Q, d) in `pools` (C, N, d)."""
    # The search needs no gradient, so autograd does not store its Q x N matrices.
    with torch.no_grad(), torch.autocast("cuda", torch.float16, enabled=queries.is_cuda):
        nearest_indices = torch.stack([(queries @ pool.T).argmax(-1) for pool in pools])
    return (pools.gather(1, nearest_indices.unsqueeze(-1).expand(-1, -1, pools.shape[-1])) * queries).sum(-1)


BASELINE_HEADS: dict[str, type[BaselineHead]] = {"protonet": ProtoNetHead, "dn4": DN4Head}
