"""Tensor operations that the head shares, written so that they survive ONNX export."""

from typing import NamedTuple

import torch
from torch import Tensor


class SoftThreshold(NamedTuple):
    """A sigmoid step that is 0.5 at `center`. A smaller `width` makes it sharper."""

    center: float
    width: float

    def __call__(self, values: Tensor) -> Tensor:
        return ((values - self.center) / self.width).sigmoid()


def normalize_rows(rows: Tensor) -> Tensor:
    """Return `rows` (..., d) scaled to unit length. A zero row stays zero."""
    # Clamp instead of adding an epsilon, because the exporter removes so small an addend.
    return rows * rows.square().sum(-1, keepdim=True).clamp(min=1e-12).rsqrt()


def count_elements(tensor: Tensor) -> Tensor:
    """Return `tensor.numel()` as a scalar tensor, which stays dynamic in an exported graph."""
    return torch.ones_like(tensor).sum()
