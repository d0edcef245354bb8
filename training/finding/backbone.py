"""Patch descriptors from a frozen vision transformer, for windows of any shape."""

import torch
from torch import Tensor, nn
from torch.nn import functional

from tclds_rt.bundle.catalogue import PretrainedModel
from training.backbones.dinov2 import load_frozen_vit, run_block

FEATURE_DEPTH_COUNT = 4  # A descriptor concatenates a patch's tokens after each quarter of the blocks.

# A packed patch ends with its position: a cell of the position embedding, and an offset within it in 0..255.
_POSITION_BYTE_COUNT = 4
_CELL_COLUMNS = slice(None, 2)
_X_OFFSET_COLUMN = slice(2, 3)
_Y_OFFSET_COLUMN = slice(3, None)


class PatchBackbone(nn.Module):
    """A backbone whose input includes each patch's position, so one static graph preserves any aspect ratio."""

    pixel_mean: Tensor
    pixel_scale: Tensor

    def __init__(self, model: PretrainedModel) -> None:
        super().__init__()
        self.pretrained = load_frozen_vit(model)
        self.width = FEATURE_DEPTH_COUNT * model.width
        self.position_grid = self.pretrained.patch_embed.grid_size[0]
        mean, std = (255 * torch.tensor(values * model.patch_size**2) for values in (model.mean, model.std))
        self.register_buffer("pixel_mean", mean, persistent=False)
        self.register_buffer("pixel_scale", 1 / std, persistent=False)

    def forward(self, pixels: Tensor) -> Tensor:
        """Return unit descriptors (1, windows, N, d) for `pixels` (1, windows, N, bytes).

        `tclds_rt.images.patches` packs `pixels`.
        """
        vit = self.pretrained
        packed = pixels.float().squeeze(0)
        weight = vit.patch_embed.proj.weight.permute(0, 2, 3, 1).flatten(1)
        cls_token = vit.pos_embed[:, :1] + vit.cls_token
        tokens = functional.linear((packed[..., :-_POSITION_BYTE_COUNT] - self.pixel_mean) * self.pixel_scale, weight)
        positions = packed[..., -_POSITION_BYTE_COUNT:]
        # `cls_token` is subtracted here, because it is added to every token after padding.
        position_table = vit.pos_embed[0, 1:] + vit.patch_embed.proj.bias - cls_token[0]
        tokens = tokens + self._interpolate_positions(positions, position_table)
        tokens = functional.pad(tokens, (0, 0, 1, 0)) + cls_token
        tokens_by_depth = []
        for depth, block in enumerate(vit.blocks, 1):
            tokens = run_block(block, tokens, attention_bias=None)
            if depth % (len(vit.blocks) // FEATURE_DEPTH_COUNT) == 0:
                tokens_by_depth.append(tokens[:, 1:])
        features = vit.norm(torch.stack(tokens_by_depth, -2))
        return (features / (features.norm(dim=-1, keepdim=True) * FEATURE_DEPTH_COUNT**0.5)).flatten(-2).unsqueeze(0)

    def _interpolate_positions(self, positions: Tensor, table: Tensor) -> Tensor:
        """Return the bilinear interpolation (..., d) of the embedding `table` at packed `positions` (..., 4)."""
        cell = positions[..., _CELL_COLUMNS].long()  # Integers, because FP16 would round the indices.
        x_offset = positions[..., _X_OFFSET_COLUMN] / 255
        y_offset = positions[..., _Y_OFFSET_COLUMN] / 255
        top_left_index = cell[..., 1] * self.position_grid + cell[..., 0]

        def interpolate_row(left_index: Tensor) -> Tensor:
            left = functional.embedding(left_index, table)
            return left + (functional.embedding(left_index + 1, table) - left) * x_offset

        top = interpolate_row(top_left_index)
        return top + (interpolate_row(top_left_index + self.position_grid) - top) * y_offset
