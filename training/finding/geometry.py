"""Means over intervals of a grid, as matrices, so that every box costs one product."""

import torch
from torch import Tensor
from torch.nn import functional


def coverage(start: Tensor, stop: Tensor, cells: int) -> Tensor:
    """(..., cells): the share of each cell that lies in each interval (...), which is given in cells."""
    edges = torch.arange(cells, dtype=start.dtype, device=start.device)
    return (stop[..., None] - edges).clamp(0.0, 1.0) - (start[..., None] - edges).clamp(0.0, 1.0)


def upsampling(cells: int, factor: int) -> Tensor:
    """(factor * cells, cells): bicubic."""
    return functional.interpolate(torch.eye(cells)[None, None], (factor * cells, cells), mode="bicubic")[0, 0]
