"""Frozen DINOv2 with region descriptors: copies of the CLS token that each attend to one window of the frame."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from tclds_rt.bundle.catalogue import PretrainedModel
from tclds_rt.bundle.manifest import PatchLayout
from tclds_rt.bundle.weights import fetch_weights
from tclds_rt.images.views import PATCH_MODEL_QUARTER_TURNS
from training.backbones.base import RGB_CHANNEL_COUNT, Backbone

PATCH_BLOCKS = (3, 6, 9, 11)  # The early blocks still encode color, orientation and printed detail.

_PATCH_DESCRIPTOR_WIDTH = 96
_WINDOWS_PER_AXIS = {12 / 16: 2, 8 / 16: 3, 5 / 16: 4}  # By window size, as a fraction of the frame size.
_FIRST_REGION_BLOCK = 10  # The CLS token is copied for each window before this block.
_MASKED_ATTENTION_BIAS = -1e4  # Finite in FP16.
_QUERY, _KEY, _VALUE = range(3)  # The order of the projections in a fused qkv layer.


class _ResidualLinear(nn.Module):
    """A transformation layer that starts as the identity, so that the model works without training."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.zeros(width, width))
        self.bias = nn.Parameter(torch.zeros(width))

    def forward(self, features: Tensor) -> Tensor:
        return features + functional.linear(features, self.weight, self.bias)


def load_frozen_vit(model: PretrainedModel, **timm_options: Any) -> Any:
    """Return timm's vision transformer for `model`, built with `timm_options`, with frozen published weights."""
    import timm  # The import takes seconds, and the convolutional backbones do not need it.

    name = model.repository.removeprefix("timm/")
    overlay = {"file": str(fetch_weights(model))}
    vit = timm.create_model(name, pretrained=True, pretrained_cfg_overlay=overlay, **timm_options)
    return vit.requires_grad_(False)


class DinoRegions(Backbone):
    """A backbone whose first descriptor is the standard CLS embedding, followed by one descriptor per window."""

    forked: Tensor
    """The token indices that append one copy of the CLS token per window."""
    outputs: Tensor
    """The token indices of the CLS token and its copies."""
    attention_bias: Tensor
    """The additive mask that restricts each copy to itself and its window."""

    def __init__(self, model: PretrainedModel, image_size: int) -> None:
        super().__init__(image_size)
        self.width = model.width
        self.patch_size = model.patch_size
        self.mean = model.mean
        self.std = model.std
        self.pretrained = load_frozen_vit(model, img_size=image_size)
        self.transform = _ResidualLinear(self.width)
        self.grid_size = grid_size = image_size // model.patch_size

        windows = _generate_windows(grid_size)
        self.regions = [(0, 0, 1, 1)]
        for left, top, right, bottom in windows:
            self.regions.append((left / grid_size, top / grid_size, right / grid_size, bottom / grid_size))
        patch_indices = torch.arange(grid_size * grid_size)
        x = patch_indices % grid_size
        y = patch_indices // grid_size
        token_count = 1 + len(patch_indices)
        can_attend = torch.eye(token_count + len(windows), dtype=torch.bool)
        can_attend[:token_count, :token_count] = True
        can_attend[token_count:, 1:token_count] = torch.stack(
            [(left <= x) & (x < right) & (top <= y) & (y < bottom) for left, top, right, bottom in windows]
        )
        for name, value in {
            "forked": torch.tensor([*range(token_count), *[0] * len(windows)]),
            "outputs": torch.tensor([0, *range(token_count, len(can_attend))]),
            "attention_bias": torch.zeros(can_attend.shape).masked_fill(~can_attend, _MASKED_ATTENTION_BIAS),
        }.items():
            self.register_buffer(name, value, persistent=False)

    def extract_features(self, images: Tensor) -> Tensor:
        regions, _ = self.run_transformer(self.patchify_images(images))
        return regions

    def patchify_images(self, images: Tensor) -> Tensor:
        """Return the pixels (B, patches, patch_size, patch_size * 3) of each patch of `images` (B, 3, size, size)."""
        grid_size = self.grid_size
        patch_size = self.patch_size
        row_width = patch_size * RGB_CHANNEL_COUNT
        patches = images.permute(0, 2, 3, 1).reshape(-1, grid_size, patch_size, grid_size, row_width).transpose(2, 3)
        return patches.reshape(-1, grid_size * grid_size, patch_size, row_width)

    def run_transformer(self, patches: Tensor) -> tuple[Tensor, list[Tensor]]:
        """Return the region features (B, m, d) of `patches`, and the normalized input of each block's attention."""
        tokens = self._embed_patches(patches)
        attention_inputs = []
        *blocks, last_block = self.pretrained.blocks
        for index, block in enumerate(blocks):
            if index == _FIRST_REGION_BLOCK:
                tokens = tokens.index_select(1, self.forked)
            attention_inputs.append(block.norm1(tokens))
            bias = self.attention_bias if index >= _FIRST_REGION_BLOCK else None
            tokens = run_block(block, tokens, bias, normalized_tokens=attention_inputs[-1])
        attention_inputs.append(last_block.norm1(tokens))
        bias = self.attention_bias.index_select(0, self.outputs)
        tokens = run_block(last_block, tokens, bias, self.outputs, attention_inputs[-1])
        return self.pretrained.norm(tokens), attention_inputs

    def _embed_patches(self, patches: Tensor) -> Tensor:
        """Embed `patches` with a matrix product, which every back end runs faster than a strided convolution."""
        vit = self.pretrained
        weight = vit.patch_embed.proj.weight.permute(0, 2, 3, 1).flatten(1)
        tokens = functional.linear(patches.flatten(2), weight)
        positions = torch.cat(
            [vit.pos_embed[:, :1] + vit.cls_token, vit.pos_embed[:, 1:] + vit.patch_embed.proj.bias], 1
        )
        return functional.pad(tokens, (0, 0, 1, 0)) + positions


class DinoPatches(DinoRegions):
    """Adds a descriptor per patch: a projection of its tokens in `PATCH_BLOCKS`, followed by its mean RGB in 0..1."""

    projection: Tensor
    """(blocks, features, d): fitted by `training.named_models`, as is `offset`."""
    offset: Tensor
    patch_tokens: Tensor
    """The token indices of the patches."""

    def __init__(self, model: PretrainedModel, image_size: int) -> None:
        super().__init__(model, image_size)
        self.patches = PatchLayout(
            grid=self.grid_size, width=_PATCH_DESCRIPTOR_WIDTH, turns=list(PATCH_MODEL_QUARTER_TURNS)
        )
        feature_count = _PATCH_DESCRIPTOR_WIDTH - RGB_CHANNEL_COUNT
        generator = torch.Generator().manual_seed(0)
        projection = torch.randn((len(PATCH_BLOCKS), feature_count, self.width), generator=generator) / self.width
        self.register_buffer("projection", projection)
        self.register_buffer("offset", torch.zeros(feature_count))
        self.register_buffer("patch_tokens", 1 + torch.arange(self.grid_size**2), persistent=False)

    def extract_features(self, images: Tensor) -> Tensor:
        """Return rows (B, r, d) for `images`: the m regions, and then the patches, packed into rows of that width."""
        pixels = self.patchify_images(images)
        regions, attention_inputs = self.run_transformer(pixels)
        features = self.offset
        for block_index, weight in zip(PATCH_BLOCKS, self.projection, strict=True):
            projected = functional.linear(attention_inputs[block_index], weight)
            features = projected.index_select(1, self.patch_tokens) + features
        color_offsets = pixels.mean(2).unflatten(-1, (-1, RGB_CHANNEL_COUNT)).mean(2) * images.new_tensor(self.std)
        patches = torch.cat([features, color_offsets + images.new_tensor(self.mean)], -1).flatten(1)
        if padding := -patches.shape[1] % self.width:
            patches = functional.pad(patches, (0, padding))
        return torch.cat([regions, patches.unflatten(1, (-1, self.width))], 1)


def _generate_windows(grid_size: int) -> list[tuple[int, int, int, int]]:
    """Return each window's left, top, right and bottom, in patches, for a grid of `grid_size` patches per axis."""
    windows = []
    for size_fraction, count in _WINDOWS_PER_AXIS.items():
        size = round(size_fraction * grid_size)
        starts = [round(step * (grid_size - size) / (count - 1)) for step in range(count)]
        windows += [(left, top, left + size, top + size) for top in starts for left in starts]
    return windows


def run_block(
    block: Any,
    tokens: Tensor,
    attention_bias: Tensor | None,
    output_indices: Tensor | None = None,
    normalized_tokens: Tensor | None = None,
) -> Tensor:
    """Run a timm transformer `block` on `tokens` (B, N, d), adding `attention_bias` to the attention logits.

    With `output_indices`, compute only those tokens. Pass `block.norm1(tokens)` as `normalized_tokens` to reuse it.
    Constant factors multiply weights instead of activations, so that export folds them away.
    """
    attention = block.attn
    key_tokens = block.norm1(tokens) if normalized_tokens is None else normalized_tokens
    query_tokens = key_tokens
    if output_indices is not None:
        tokens = tokens.index_select(1, output_indices)
        query_tokens = key_tokens.index_select(1, output_indices)
    width = tokens.shape[2]

    def project_heads(inputs: Tensor, projection_index: int, scale: float = 1) -> Tensor:
        rows = slice(projection_index * width, (projection_index + 1) * width)
        projected = functional.linear(inputs, attention.qkv.weight[rows] * scale, attention.qkv.bias[rows] * scale)
        return projected.reshape(-1, inputs.shape[1], attention.num_heads, attention.head_dim)

    queries = project_heads(query_tokens, _QUERY, attention.scale).transpose(1, 2)
    logits = queries @ project_heads(key_tokens, _KEY).permute(0, 2, 3, 1)
    weights = (logits if attention_bias is None else logits + attention_bias).softmax(-1)
    attended = weights @ project_heads(key_tokens, _VALUE).transpose(1, 2)
    attended = attended.transpose(1, 2).reshape(-1, *tokens.shape[1:])
    tokens = tokens + _apply_scaled_linear(attention.proj, block.ls1.gamma, attended)
    hidden = functional.gelu(block.mlp.fc1(block.norm2(tokens)))
    return tokens + _apply_scaled_linear(block.mlp.fc2, block.ls2.gamma, hidden)


def _apply_scaled_linear(layer: nn.Linear, layer_scale: Tensor, inputs: Tensor) -> Tensor:
    return functional.linear(inputs, layer.weight * layer_scale[:, None], layer.bias * layer_scale)
