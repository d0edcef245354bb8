"""The first stage: each class's evidence over a scene, and the box that stands out best around each of its peaks."""

import torch
from torch import Tensor, nn
from torch.nn import functional

from tclds_rt.bundle.detector import SCENE_STAGE
from tclds_rt.images.patches import MAX_GRID_SIZE
from training.finding.geometry import coverage, upsampling
from training.head.gates import ABSENT

SEEDS = SCENE_STAGE.output_shape[0]
_REACH = 32  # patches, on each side of a seed
_LENGTHS = 1.27 ** torch.arange(16)  # of a box's side, in patches
_SHIFTS = torch.tensor([-0.38, -0.19, 0, 0.19, 0.38])  # of its centre from the seed, in lengths
_MEAN_SIDE, _WORST_SIDE = 0.5, 0.35  # evidence just outside counts against a box, and one side's tells a part
_FULL_AREA, _AREA_POWER = 40, 0.2  # a box of few patches stands out by chance more easily
_ASPECT_WEIGHT, _LEAST_ASPECT_VARIANCE = 0.02, 0.1


class Proposals(nn.Module):
    spans: Tensor
    means: Tensor
    area_weights: Tensor
    log_aspects: Tensor

    def __init__(self) -> None:
        super().__init__()
        length, shift = (values.flatten() for values in torch.meshgrid(_LENGTHS, _SHIFTS, indexing="ij"))
        start, stop, strip = 0.5 + (shift - 0.5) * length, 0.5 + (shift + 0.5) * length, (length / 4).clamp(min=1)
        means = [
            coverage(2 * (a + _REACH), 2 * (b + _REACH), 4 * _REACH)
            @ upsampling(2 * _REACH, 2)
            / (2 * (b - a)[:, None])
            for a, b in ((start, stop), (start - strip, start), (stop, stop + strip))
        ]
        for name, value in {
            "spans": torch.stack([start, stop], -1),
            "means": torch.stack(means),
            "area_weights": (length[:, None] * length).clamp(max=_FULL_AREA) ** _AREA_POWER,
            "log_aspects": length.log() - length.log()[:, None],
        }.items():
            self.register_buffer(name, value, persistent=False)

    def forward(self, evidence: Tensor, aspects: Tensor, grid: Tensor) -> Tensor:
        """(SEEDS, 5): a contrast, and a box in shares of the scene.

        `evidence` (N, C) is of patches in rows, of which `grid` (2,) has the columns and rows. `aspects` (C, 2) has the
        mean and variance of the log of each class's width over its height.
        """
        strongest, likeliest = evidence.max(-1)
        places = torch.arange(MAX_GRID_SIZE, device=evidence.device)
        index, is_inside = _patches_at(places, places, grid)
        field = torch.where(is_inside, strongest[index], ABSENT)
        is_peak = field >= functional.max_pool2d(field[None, None], 3, 1, 1)[0, 0]
        heights, seeds = torch.where(is_peak, field, ABSENT).flatten().topk(SEEDS)
        x, y = (axis.flatten()[seeds] for axis in torch.meshgrid(places, places, indexing="xy"))
        classes = likeliest[index.flatten()[seeds]]

        reach = torch.arange(-_REACH, _REACH, device=evidence.device)
        index, is_inside = _patches_at(x[:, None] + reach, y[:, None] + reach, grid)
        around = evidence.T[classes].clamp(0.0, 1.0).gather(1, index.flatten(1)).view_as(index) * is_inside
        contrast, best = self._contrasts(around, aspects[classes]).flatten(1).max(-1)
        rows, columns = (
            axis.flatten()[best] for axis in torch.meshgrid(*[torch.arange(len(self.spans))] * 2, indexing="ij")
        )
        corners = torch.stack([self.spans[columns] + x[:, None], self.spans[rows] + y[:, None]], -1) / grid
        return torch.cat([torch.minimum(contrast, 10 * heights)[:, None], corners.flatten(1).clamp(0.0, 1.0)], -1)

    def _contrasts(self, around: Tensor, aspects: Tensor) -> Tensor:
        """(SEEDS, row spans, column spans)."""
        within, before, after = self.means.unbind()
        rows, columns = within @ around, around @ within.T
        above, below, left, right = before @ columns, after @ columns, rows @ before.T, rows @ after.T
        worst = torch.maximum(torch.maximum(above, below), torch.maximum(left, right))
        contrast = rows @ within.T - _MEAN_SIDE / 4 * (above + below + left + right) - _WORST_SIDE * worst
        mean, variance = aspects[:, :1, None], aspects[:, 1:, None] + _LEAST_ASPECT_VARIANCE
        oddness = self.log_aspects - mean
        return contrast * self.area_weights - oddness * oddness * (_ASPECT_WEIGHT / variance)


def _patches_at(x: Tensor, y: Tensor, grid: Tensor) -> tuple[Tensor, Tensor]:
    """For columns (..., a) and rows (..., b): each patch's index (..., b, a), and whether the scene has one there."""
    columns, rows = grid.long().unbind()
    in_row, in_column = (x >= 0) & (x < columns), (y >= 0) & (y < rows)
    index = (y * in_column * columns)[..., :, None] + (x * in_row)[..., None, :]
    return index, in_column[..., :, None] & in_row[..., None, :]
