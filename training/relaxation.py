"""Relaxes descriptor selection during training. In evaluation mode it is the plain top K, so it can be exported."""

import torch
from torch import Tensor

from training.config import ModelConfig
from training.head.selection import Selection
from training.recipe import EpisodicConfig


class RelaxedSelection(Selection):
    """Selection with the annealed K and the soft threshold that `EpisodicConfig` configures."""

    def __init__(self, config: ModelConfig, phase: EpisodicConfig) -> None:
        super().__init__(config)
        self._final_ratio = config.keep
        self._annealing_fraction = phase.annealing
        self._softness = phase.softness
        self.progress = 0.0
        """The completed fraction of the phase."""

    def forward(self, support: Tensor, negative_mean: Tensor) -> Tensor:
        """Select from `support`. Soft selection returns the whole pool, weighted so its mean is the selected mean."""
        exponent = 1.0
        if self.training and self._annealing_fraction:
            exponent = min(1, self.progress / self._annealing_fraction)
        self.top_k_ratio = self._final_ratio**exponent
        if not (self.training and self._softness) or self.top_k_ratio == 1:
            return super().forward(support, negative_mean)
        pool = self.pool_descriptors(support)
        scores = self.score_descriptors(pool, negative_mean)  # Not detached, so that selection trains the backbone.
        selected_count = min(max(1, int(self.top_k_ratio * scores.shape[-1])), scores.shape[-1] - 1)
        threshold = scores.detach().topk(selected_count + 1).values[..., -2:].mean(-1, keepdim=True)
        width = self._softness * (1 - self.progress) * scores.detach().std(-1, keepdim=True) + 1e-8
        weights = torch.sigmoid((scores - threshold) / width)
        return pool * (weights / weights.mean(-1, keepdim=True)).unsqueeze(-1)
