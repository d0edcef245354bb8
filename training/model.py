"""TCDSNet: a backbone that extracts descriptors, and a head that compares them."""

import torch
from torch import Tensor, nn

from training.backbones import create_backbone
from training.backbones.base import RGB_CHANNEL_COUNT
from training.config import ModelConfig
from training.head import Head
from training.head.object_head import ObjectHead
from training.seen_classes import SeenClasses


class TCDSNet(nn.Module):
    """The few-shot classifier. Calling it returns descriptors, which `head` scores."""

    pixel_mean: Tensor
    pixel_scale: Tensor

    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        self.config = config
        self.seen_classes = SeenClasses()
        self.backbone = create_backbone(config)
        self.head = ObjectHead(config, self.backbone) if config.patches else Head(config, self.backbone.width)
        # Repeated for a whole row of pixels, because ONNX Runtime broadcasts over three channels ten times more slowly.
        mean = 255 * torch.tensor(self.backbone.mean * config.image_size)
        std = 255 * torch.tensor(self.backbone.std * config.image_size)
        self.register_buffer("pixel_mean", mean, persistent=False)
        self.register_buffer("pixel_scale", 1 / std, persistent=False)

    def set_region_weight(self, weight: float) -> None:
        """Set `region_weight` to `weight`, in the configuration of both the model and its head."""
        self.config = self.head.config = self.config.model_copy(update={"region_weight": weight})

    def extract_features(self, pixels: Tensor) -> Tensor:
        """Return the features (B, m, d) of RGB `pixels` (B, size, size, 3), before the transformation layer."""
        return self.backbone.extract_features(self.normalize_pixels(pixels))

    def normalize_pixels(self, pixels: Tensor) -> Tensor:
        """Return the backbone's input (B, 3, size, size) for RGB `pixels` (B, size, size, 3) in 0..255."""
        rows = (pixels.float().flatten(2) - self.pixel_mean) * self.pixel_scale
        return rows.unflatten(2, (-1, RGB_CHANNEL_COUNT)).permute(0, 3, 1, 2)

    def compute_descriptors(self, features: Tensor) -> Tensor:
        """Return unit descriptors (B, m, d) in FP32 for `features`. Any rows of packed patches follow, unchanged."""
        if not self.config.patches:
            return self._transform_and_normalize(features)
        region_count = len(self.backbone.regions)
        regions = self._transform_and_normalize(features[:, :region_count])
        return torch.cat([regions, features[:, region_count:].float()], 1)

    def forward(self, pixels: Tensor) -> Tensor:
        return self.compute_descriptors(self.extract_features(pixels))

    def _transform_and_normalize(self, features: Tensor) -> Tensor:
        transformed = self.backbone.transform(features).float()
        return transformed / transformed.norm(dim=-1, keepdim=True).clamp(min=1e-12)
