"""Backbones, which map normalized images (B, 3, size, size) to local features (B, m, d).

Parameter and buffer names, including those of non-persistent buffers, are hashed into a bundle's fingerprint.
"""

from training.backbones.base import Backbone
from training.backbones.convolutional import Conv4, ResNet12
from training.backbones.dinov2 import DinoPatches, DinoRegions
from training.config import ModelConfig


def create_backbone(config: ModelConfig) -> Backbone:
    """Return the backbone that `config` describes."""
    if config.pretrained:
        return (DinoPatches if config.patches else DinoRegions)(config.pretrained, config.image_size)
    return {"conv4": Conv4, "resnet12": ResNet12}[config.backbone](config.image_size)
