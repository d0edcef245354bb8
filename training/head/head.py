"""The head's steps, each of which is exported as a graph, and their composition in PyTorch."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn

from tclds_rt.recognition.confidence import create_default_calibration
from training.config import ModelConfig
from training.head.gates import ABSENT, OpenGate, ThresholdGate
from training.head.object_gates import BestRegionsGate
from training.head.selection import Selection

_GATES = {"none": OpenGate, "threshold": ThresholdGate, "best_regions": BestRegionsGate}
_INITIAL_COSINE_LOG_SCALE = 3.0
_INITIAL_WHITENED_LOG_SCALE = 1.0


class RegionPrototypes(NamedTuple):
    """Everything that region scoring needs from a support set. The field names are ONNX input names."""

    vectors: Tensor
    """(..., C, d): the prototypes, by which a query's descriptors are multiplied."""
    means: Tensor
    """(..., C, d): the mean of each class's selected descriptors."""
    centre: Tensor
    """(..., d): the whitening center."""
    inverse: Tensor
    """(..., d, d): the inverse of the scatter matrix."""


class GatedLogits(NamedTuple):
    logits: Tensor
    """(..., B, C)."""
    gate: Tensor
    """The gate weights M (..., B, m, C), or (..., B, m, 1) if they are the same for every class."""


class Head(nn.Module):
    """Selects support descriptors, fits one prototype per class, and scores queries by gated similarity.

    `class_count` is a scalar tensor throughout, so that it is an input of the exported graphs.
    """

    background: Tensor
    """(d,): the mean descriptor of generic images."""
    prior: Tensor
    """(regressions, features + 1): the calibration coefficients."""

    def __init__(self, config: ModelConfig, width: int) -> None:
        super().__init__()
        self.config = config
        self.selection = Selection(config)
        self.gate = _GATES[config.gate](width)
        log_scale = _INITIAL_COSINE_LOG_SCALE if config.ridge is None else _INITIAL_WHITENED_LOG_SCALE
        self.log_scale = nn.Parameter(torch.tensor(log_scale))
        self.register_buffer("background", torch.zeros(width))
        self.register_buffer("prior", torch.tensor(create_default_calibration()))

    def compute_pool_means(self, support: Tensor) -> Tensor:
        """Return the mean (..., C, d) of each class's descriptor pool, from `support` (..., C, P, m, d)."""
        return self.selection.pool_descriptors(support).mean(-2)

    def select_descriptors(self, support: Tensor, pool_mean_sum: Tensor, class_count: Tensor) -> tuple[Tensor, Tensor]:
        """Select the top K descriptors of each class in `support` (..., C, P, m, d), which may be a subset of classes.

        `pool_mean_sum` (..., d) is the sum of `compute_pool_means` over all `class_count` classes. Return each class's
        mean selected descriptor (..., C, d), and the sum (..., d, d) of the classes' second moments.
        """
        selected = self.selection(support, self.compute_negative_means(support, pool_mean_sum, class_count))
        rows = selected.flatten(-3, -2)
        return selected.mean(-2), rows.mT @ rows / torch.ones_like(selected[..., :1, :, :1]).sum(-2)

    def compute_negative_means(self, support: Tensor, pool_mean_sum: Tensor, class_count: Tensor) -> Tensor:
        """Return, for each class in `support`, the mean (..., C, d) of all other classes and the background."""
        background_weight = self._compute_background_weight(class_count)
        other_class_sum = pool_mean_sum.unsqueeze(-2) - self.compute_pool_means(support)
        return (other_class_sum + background_weight * self.background) / (class_count - 1 + background_weight)

    def compute_scatter(self, means: Tensor, moment: Tensor, class_count: Tensor) -> Tensor:
        """Return the regularized scatter matrix (..., d, d), from the `means` and `moment` of `select_descriptors`."""
        identity = torch.eye(means.shape[-1], device=means.device, dtype=means.dtype)
        if self.config.ridge is None:
            return identity + 0 * moment  # An exported graph's output must depend on an input.
        offsets = means - self._compute_center(means, class_count).unsqueeze(-2)
        within_class = moment - means.mT @ means
        between_class = offsets.mT @ offsets
        scatter = (within_class + self.config.between_classes * between_class) / class_count
        return scatter + self.config.ridge / means.shape[-1] * identity

    def compute_prototypes(self, means: Tensor, inverse_scatter: Tensor, class_count: Tensor) -> tuple[Tensor, Tensor]:
        """Return the prototypes (..., C, d) and their center (..., d), by whitening `means` with `inverse_scatter`."""
        center = self._compute_center(means, class_count)
        if self.config.ridge is None:
            return means, center
        offsets = means - center.unsqueeze(-2)
        vectors = offsets @ inverse_scatter
        return vectors * (vectors * offsets).sum(-1, keepdim=True).clamp(min=1e-8).rsqrt(), center

    def score_regions(
        self, queries: Tensor, prototypes: RegionPrototypes, class_mask: Tensor | None = None
    ) -> GatedLogits:
        """Score `queries` (..., B, m, d) against `prototypes`. `class_mask` (C,) is 1 for a class and 0 for padding."""
        descriptors = queries.flatten(-3, -2)
        if self.config.ridge is not None:
            descriptors = descriptors - prototypes.centre.unsqueeze(-2)
        if self.config.query_scaling:
            squared_norm = (descriptors @ prototypes.inverse * descriptors).sum(-1, keepdim=True).clamp(min=1e-8)
            descriptors = descriptors * squared_norm ** (-self.config.query_scaling / 2)
        similarity = (descriptors @ prototypes.vectors.mT).unflatten(-2, queries.shape[-3:-1])
        if class_mask is not None:
            similarity = similarity + (1 - class_mask) * ABSENT
        gate = self.gate(similarity, queries, prototypes.centre)
        # Without the division, a closed gate would lower the initial loss and never open.
        mean_similarity = (gate * similarity).sum(-2) / gate.sum(-2).clamp(min=1e-12)
        return GatedLogits(self.log_scale.exp() * mean_similarity, gate)

    def fit_prototypes(self, support: Tensor | Sequence[Tensor]) -> RegionPrototypes:
        """Fit prototypes to `support`: a tensor (..., C, P, m, d), or one (P, m, d) per class if shot counts differ."""
        groups = group_support(support)
        pool_means = torch.cat([self.compute_pool_means(group) for group in groups], -2)
        class_count = pool_means.new_full((), pool_means.shape[-2])
        selections = [self.select_descriptors(group, pool_means.sum(-2), class_count) for group in groups]
        means, moments = zip(*selections, strict=True)
        return self.build_prototypes(torch.cat(means, -2), torch.stack(moments).sum(0), class_count)

    def build_prototypes(self, means: Tensor, moment: Tensor, class_count: Tensor) -> RegionPrototypes:
        """Return the prototypes for the `means` and `moment` that `select_descriptors` gives for all classes."""
        scatter = self.compute_scatter(means, moment, class_count)
        inverse_scatter = scatter if self.config.ridge is None else torch.linalg.inv_ex(scatter).inverse
        vectors, center = self.compute_prototypes(means, inverse_scatter, class_count)
        return RegionPrototypes(vectors, means, center, inverse_scatter)

    def forward(self, support: Tensor | Sequence[Tensor], queries: Tensor) -> GatedLogits:
        """Fit prototypes to `support` and score `queries` against them, without autocast."""
        with torch.autocast(queries.device.type, enabled=False):
            return self.score_regions(queries, self.fit_prototypes(support))

    def _compute_background_weight(self, class_count: Tensor) -> Tensor:
        """Return the number of classes that the background counts as: at least 1 if `class_count` is 1."""
        return (2 - class_count).clamp(min=self.config.prior_classes)

    def _compute_center(self, means: Tensor, class_count: Tensor) -> Tensor:
        background_weight = 0 if self.config.ridge is None else self._compute_background_weight(class_count)
        return (means.sum(-2) + background_weight * self.background) / (class_count + background_weight)


def group_support(support: Tensor | Sequence[Tensor]) -> list[Tensor]:
    """Return the classes of `support`, in order, as tensors (..., C, P, m, d) with equal shot counts within each."""
    return [support] if isinstance(support, Tensor) else [class_support.unsqueeze(0) for class_support in support]
