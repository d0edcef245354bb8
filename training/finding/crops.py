"""The second stage: in a crop around a proposal, the object's outline, and its parts."""

import torch
from torch import Tensor, nn

from tclds_rt.images.patches import CROP_GRID_SIZE
from training.finding.geometry import coverage, upsampling

PARTS = 3  # on each axis of a box
_FINE = 4 * CROP_GRID_SIZE
_CORE = slice(CROP_GRID_SIZE // 4, 3 * CROP_GRID_SIZE // 4)


class Outline(nn.Module):
    """The box that reaches as far as a map does, from its middle outwards. Thin parts count, as in a labelled box."""

    upsampling: Tensor
    window: Tensor
    sums: Tensor

    def __init__(self, level: float, centring: float) -> None:
        """`level` is a share of the map's height. `centring` discounts the crop's edges, where neighbours are."""
        super().__init__()
        self.level = level
        window = 1 - centring * ((torch.arange(_FINE) + 0.5) * 2 / _FINE - 1) ** 2
        for name, value in {
            "upsampling": upsampling(CROP_GRID_SIZE, _FINE // CROP_GRID_SIZE),
            "window": window,
            "sums": torch.ones(_FINE, _FINE + 1).triu(1),
        }.items():
            self.register_buffer(name, value, persistent=False)

    def forward(self, maps: Tensor) -> Tensor:
        """(B, patches) -> (B, 4), in shares of the crop."""
        maps = maps.unflatten(-1, (CROP_GRID_SIZE, CROP_GRID_SIZE))
        height = maps[:, _CORE, _CORE].flatten(1).topk(3).values[:, 2:, None].clamp(min=0.05)
        fine = self.upsampling @ (maps / height) @ self.upsampling.T
        profiles = torch.stack([(fine * self.window[:, None]).amax(1), (fine * self.window).amax(2)], 1)
        gains, inner = (profiles.clamp(0.0, 1.0) - self.level) @ self.sums, _FINE // 2 + 2
        starts, stops = (-gains[..., : _FINE + 1 - inner]).argmax(-1), gains[..., inner:].argmax(-1) + inner
        return torch.cat([starts, stops], -1).float() / _FINE


def pool_parts(descriptors: Tensor, boxes: Tensor, parts: int = PARTS) -> Tensor:
    """The mean (B, parts ** 2, d) of patch descriptors (B, patches, d) in each part of each box (B, 4)."""
    steps = torch.arange(parts + 1, device=boxes.device)[:, None] / parts
    edges = (boxes[:, None, :2] + steps * (boxes[:, None, 2:] - boxes[:, None, :2])).clamp(0.0, 1.0) * CROP_GRID_SIZE
    spans = coverage(edges[:, :-1], edges[:, 1:], CROP_GRID_SIZE) + 1e-6
    across, down = spans.unbind(2)
    weights = (down[:, :, None, :, None] * across[:, None, :, None, :]).flatten(3).flatten(1, 2)
    return weights / weights.sum(-1, keepdim=True) @ descriptors


def rim() -> Tensor:
    """(patches,): 1 along a crop's edges, and 0 within."""
    return torch.nn.functional.pad(torch.zeros(CROP_GRID_SIZE - 2, CROP_GRID_SIZE - 2), (1, 1, 1, 1), value=1).flatten()
