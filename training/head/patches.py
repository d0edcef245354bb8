"""Unpacks a frame's patches into descriptors that combine backbone features with a color histogram."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn

from tclds_rt.bundle.manifest import PatchLayout
from tclds_rt.images.views import View
from training.backbones.base import RGB_CHANNEL_COUNT, Box
from training.head.operations import normalize_rows

_CELL_SIZE = 2  # In patches.
_COLOR_WEIGHT = 0.18  # The fraction of the similarity between two patches that color determines.
_COLOR_BIN_SIGMA = 0.1  # The width of the soft assignment to the palette.
_LIGHTNESS_WEIGHT = 0.12  # Relative to hue and saturation, which illumination changes less.
_BRIGHTNESS_OFFSET = 0.2  # Desaturates dark patches, whose hue is mostly noise.
_MAX_BRIGHTNESS = RGB_CHANNEL_COUNT + _BRIGHTNESS_OFFSET
_RGB_TO_OPPONENT = ((1.2, 0.7), (-1.2, 0.7), (0, -1.4))  # The columns are red-green and yellow-blue.

# The palette. Darkness is -log(brightness / _MAX_BRIGHTNESS).
_HUE_COUNT = 8
_SATURATIONS = (0.15, 0.38)
_HUE_DARKNESS = 0.7
_GRAY_DARKNESSES = (0.15, 0.8, 1.5)


class Patches(NamedTuple):
    descriptors: Tensor
    """(..., n, k), of unit length. The last `bins` columns encode color."""
    colors: Tensor
    """(..., n, bins): each patch's soft assignment to the palette."""


class PatchGrid(nn.Module):
    """The geometry of a frame's n patches, and of its cells of 2 x 2 patches."""

    centres: Tensor
    """(n, 2): each patch's normalized x and y."""
    pooling: Tensor
    """(cells, n): 1 where a cell contains a patch."""
    opponents: Tensor
    """(3, 2): the projection from RGB to opponent colors."""
    palette: Tensor
    """(bins, 3): each color bin's opponent coordinates and weighted lightness."""

    def __init__(self, layout: PatchLayout) -> None:
        super().__init__()
        self.layout = layout
        self.patch_count = layout.grid**2
        positions = torch.cartesian_prod(*[torch.arange(layout.grid)] * 2).flip(-1)
        _, cell_indices = (positions // _CELL_SIZE).flip(-1).unique(dim=0, return_inverse=True)
        for name, value in {
            "centres": (positions + 0.5) / layout.grid,
            "pooling": nn.functional.one_hot(cell_indices).T.float().contiguous(),
            "opponents": torch.tensor(_RGB_TO_OPPONENT),
            "palette": _create_palette(),
        }.items():
            self.register_buffer(name, value, persistent=False)

    def unpack_patches(self, rows: Tensor) -> Patches:
        """Return the patches that a backbone packed into `rows` (B, r, d)."""
        width = self.layout.width
        patches = rows.flatten(1)[:, : self.patch_count * width].reshape(-1, self.patch_count, width)
        colors = self._assign_color_bins(patches[..., -RGB_CHANNEL_COUNT:])
        features = normalize_rows(patches[..., :-RGB_CHANNEL_COUNT]) * (1 - _COLOR_WEIGHT) ** 0.5
        return Patches(torch.cat([features, (_COLOR_WEIGHT * colors).sqrt()], -1), colors)

    def pool_descriptors(self, descriptors: Tensor) -> Tensor:
        """Return each cell's normalized mean (..., cells, k) of patch `descriptors` (..., n, k)."""
        return normalize_rows(self.pooling @ descriptors)

    def pool_values(self, values: Tensor) -> Tensor:
        """Return each cell's mean (..., cells) of per-patch `values` (..., n)."""
        return values @ (self.pooling / self.pooling.sum(-1, keepdim=True)).T

    def compute_region_coverage(self, regions: Sequence[Box], view: View, quarter_turns: int = 0) -> Tensor:
        """Return (m, n): each full-frame patch's weight in each of the `regions` of a `view` with `quarter_turns`."""
        top_left = (torch.tensor([view.center_x, view.center_y]) - view.scale / 2).clamp(0, 1 - view.scale)
        starts, stops = (top_left + view.scale * torch.tensor(regions).view(-1, 1, 2, 2)).unbind(2)
        mask = ((starts <= self.centres) & (self.centres < stops)).all(-1).float()
        mask = mask.unflatten(1, (self.layout.grid, -1)).rot90(-quarter_turns, (1, 2)).flatten(1)
        return mask / mask.sum(-1, keepdim=True).clamp(min=1)

    def _assign_color_bins(self, rgb: Tensor) -> Tensor:
        brightness = rgb.sum(-1, keepdim=True).clamp(min=0) + _BRIGHTNESS_OFFSET
        chroma = rgb @ self.opponents / brightness
        color = torch.cat([chroma, _LIGHTNESS_WEIGHT * (brightness / _MAX_BRIGHTNESS).log()], -1)
        return ((color @ self.palette.T - self.palette.square().sum(-1) / 2) / _COLOR_BIN_SIGMA**2).softmax(-1)


def _create_palette() -> Tensor:
    hues = torch.arange(_HUE_COUNT) * math.pi / (_HUE_COUNT / 2)
    colors = [
        (saturation * hue.cos(), saturation * hue.sin(), -_HUE_DARKNESS * _LIGHTNESS_WEIGHT)
        for saturation in _SATURATIONS
        for hue in hues
    ]
    grays = [(0, 0, -darkness * _LIGHTNESS_WEIGHT) for darkness in _GRAY_DARKNESSES]
    return torch.tensor([*colors, *grays])
