"""The recipe variants that `training.ablate` compares."""

from collections.abc import Callable
from typing import NamedTuple

from torch import Tensor

from training.head.gates import ThresholdGate
from training.head.selection import Selection, compute_contrast
from training.model import TCDSNet

TOP_K_RATIOS = (0.01, 0.02, 0.05, 0.1, 0.3, 0.6, 0.75, 1.0)

_MIN_SIMILARITY = 1e-2  # Keeps the divisor of a ratio positive.


class Variant(NamedTuple):
    overrides: tuple[str, ...] = ()
    """Changes to the recipe, as for `Recipe.with_overrides`."""
    modify_model: Callable[[TCDSNet], None] | None = None
    """A function that replaces a part of the model."""


def _compute_similarities(pool: Tensor, negative_mean: Tensor) -> tuple[Tensor, Tensor]:
    """Return SIM_intra and SIM_inter (..., N) of `pool` (..., N, d), given `negative_mean` (..., d)."""
    inter_class = (pool @ negative_mean.unsqueeze(-1)).squeeze(-1)
    return compute_contrast(pool, negative_mean) + inter_class, inter_class


class _SoftmaxDifferenceSelection(Selection):
    def score_descriptors(self, pool: Tensor, negative_mean: Tensor) -> Tensor:
        intra_class, inter_class = _compute_similarities(pool, negative_mean)
        return intra_class.softmax(-1) - inter_class.softmax(-1)


class _RatioSelection(Selection):
    def score_descriptors(self, pool: Tensor, negative_mean: Tensor) -> Tensor:
        intra_class, inter_class = _compute_similarities(pool, negative_mean)
        return intra_class / inter_class.clamp(min=_MIN_SIMILARITY)


class _SumNormalizedGate(ThresholdGate):
    def compute_discrimination(self, similarity: Tensor) -> Tensor:
        clamped = similarity.clamp(min=_MIN_SIMILARITY)
        return clamped.amax(-1, keepdim=True) / clamped.sum(-1, keepdim=True)


class _SharpGate(ThresholdGate):
    SHARPNESS = 50.0


class _SoftGate(ThresholdGate):
    SHARPNESS = 5.0


class _QueryOnlyGate(ThresholdGate):
    def forward(self, similarity: Tensor, queries: Tensor, selected_mean: Tensor) -> Tensor:
        return super().forward(similarity, queries, 0 * selected_mean)


def _create_gate_variant(gate_type: type[ThresholdGate]) -> Variant:
    return Variant(modify_model=lambda model: model.head.add_module("gate", gate_type(model.backbone.width)))


def _create_selection_variant(selection_type: type[Selection]) -> Variant:
    return Variant(modify_model=lambda model: model.head.add_module("selection", selection_type(model.config)))


STUDIES: dict[str, dict[str, Variant]] = {
    "k": {f"k-{100 * ratio:g}": Variant((f"model.keep={ratio}",)) for ratio in TOP_K_RATIOS},
    "heads": {
        "tcds": Variant(),
        "no-selection": Variant(("model.keep=1",)),
        "no-gate": Variant(("model.gate=none",)),
        "neither": Variant(("model.keep=1", "model.gate=none")),
        "protonet": Variant(("episodes.head=protonet",)),
        "dn4": Variant(("episodes.head=dn4",)),
    },
    "choices": {
        "tcds": Variant(),
        "cds-softmax-difference": _create_selection_variant(_SoftmaxDifferenceSelection),
        "cds-plain-ratio": _create_selection_variant(_RatioSelection),
        "d-share-of-sum": _create_gate_variant(_SumNormalizedGate),
        "v-query-only": _create_gate_variant(_QueryOnlyGate),
        "lambda-5": _create_gate_variant(_SoftGate),
        "lambda-50": _create_gate_variant(_SharpGate),
    },
}
"""The variants of each study, keyed by the name of their run directory."""
