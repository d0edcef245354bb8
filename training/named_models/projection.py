"""Fits the linear projection from a patch's transformer tokens to its descriptor."""

import random
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch

from tclds_rt.terminal import track_progress
from training.backbones.dinov2 import PATCH_BLOCKS, DinoPatches
from training.model import TCDSNet
from training.named_models.augmentation import create_mosaic

_IMAGE_COUNT = 160
_MAX_MOSAIC_GRID_SIZE = 3
_BLOCK_WEIGHTS = (0.5, 1, 1, 1)  # One for each of PATCH_BLOCKS.
_WHITENING_EXPONENT = -0.25  # Of each component's variance. Full whitening would be -0.5.


@torch.no_grad()
def fit_projection(model: TCDSNet, classes: Sequence[Sequence[Path]]) -> None:
    """Set the projection of `model` to a partially whitened PCA of the blocks' tokens, on mosaics of `classes`."""
    backbone = model.backbone
    assert isinstance(backbone, DinoPatches)
    rng = random.Random(0)
    size = (model.config.image_size, model.config.image_size)
    image_tokens = []
    for index in track_progress(range(_IMAGE_COUNT), "Fitting projection"):
        pixels = torch.from_numpy(np.array(create_mosaic(classes, 1 + index % _MAX_MOSAIC_GRID_SIZE, size, rng)))
        _, block_outputs = backbone.run_transformer(backbone.patchify_images(model.normalize_pixels(pixels[None])))
        image_tokens.append(torch.stack([block_outputs[block][0, backbone.patch_tokens] for block in PATCH_BLOCKS], 1))
    tokens = torch.cat(image_tokens)
    mean = tokens.mean(0)
    block_scales = (torch.tensor(_BLOCK_WEIGHTS) / tokens.var(0).sum(-1).sqrt())[:, None]
    variances, components = torch.linalg.eigh(((tokens - mean) * block_scales).flatten(1).T.cov())
    top_indices = torch.arange(-1, -len(backbone.offset) - 1, -1)  # `eigh` sorts in ascending order.
    whitened_components = components[:, top_indices] * variances[top_indices] ** _WHITENING_EXPONENT
    weights = whitened_components.unflatten(0, mean.shape) * block_scales[..., None]
    weights /= variances[top_indices].sqrt().sum().sqrt()  # Gives descriptors a norm of about 1.
    backbone.projection.copy_(weights.mT)
    backbone.offset.copy_(-mean.flatten() @ weights.flatten(0, 1))
