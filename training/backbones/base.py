"""The interface that every backbone implements."""

from typing import TypeAlias

from torch import Tensor, nn

from tclds_rt.bundle.manifest import PatchLayout

RGB_CHANNEL_COUNT = 3

Box: TypeAlias = tuple[float, float, float, float]
"""Left, top, right and bottom, in normalized coordinates."""


class Backbone(nn.Module):
    """A feature extractor followed by the paper's transformation layer."""

    width: int
    """d: the width of a descriptor."""
    regions: list[Box]
    """The part of the frame that each of the m descriptors describes."""
    patches: PatchLayout | None = None
    """The layout of the patch descriptors that follow the m regions in further rows. They are not transformed."""
    transform: nn.Module
    """The transformation layer, which maps each feature separately."""
    # The normalization of RGB in 0..1. It is ImageNet's, unless a subclass was trained with another.
    mean = (0.485, 0.456, 0.406)
    std = (0.229, 0.224, 0.225)

    def __init__(self, image_size: int) -> None:
        super().__init__()

    def extract_features(self, images: Tensor) -> Tensor:
        """Return the features (B, m, d) of normalized `images` (B, 3, size, size), before `transform`."""
        raise NotImplementedError

    def forward(self, images: Tensor) -> Tensor:
        return self.transform(self.extract_features(images))
