"""The paper's two backbones: Conv-4 and ResNet-12."""

from itertools import pairwise

from torch import Tensor, nn

from training.backbones.base import RGB_CHANNEL_COUNT, Backbone

_CONV4_CHANNELS = (RGB_CHANNEL_COUNT, 64, 64, 64, 64)
_CONV4_POOLED_BLOCK_COUNT = 2
_CONV4_PADDED_BLOCK_COUNT = 3
_RESNET12_CHANNELS = (RGB_CHANNEL_COUNT, 64, 160, 320, 640)


def _create_conv_norm(in_channels: int, out_channels: int, kernel_size: int, padding: int) -> nn.Sequential:
    convolution = nn.Conv2d(in_channels, out_channels, kernel_size, padding=padding, bias=False)
    return nn.Sequential(convolution, nn.BatchNorm2d(out_channels))


class _TransformationLayer(nn.Module):
    """A 1 x 1 convolution, batch norm and LeakyReLU over features (B, m, d)."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.layers = nn.Sequential(_create_conv_norm(width, width, kernel_size=1, padding=0), nn.LeakyReLU(0.2))

    def forward(self, features: Tensor) -> Tensor:
        return self.layers(features.mT.unsqueeze(-1)).squeeze(-1).mT


class _GridBackbone(Backbone):
    """A convolutional network with one descriptor for each cell of its last feature map."""

    def __init__(self, image_size: int, layers: list[nn.Module], width: int, grid_size: int) -> None:
        super().__init__(image_size)
        self.layers = nn.Sequential(*layers)
        self.transform = _TransformationLayer(width)
        self.width = width
        self.regions = [
            (x / grid_size, y / grid_size, (x + 1) / grid_size, (y + 1) / grid_size)
            for y in range(grid_size)
            for x in range(grid_size)
        ]

    def extract_features(self, images: Tensor) -> Tensor:
        return self.layers(images).flatten(2).mT


class Conv4(_GridBackbone):
    """Conv-4, whose feature map is 19 x 19 x 64 at 84 pixels."""

    def __init__(self, image_size: int) -> None:
        layers: list[nn.Module] = []
        for block_index, (in_channels, out_channels) in enumerate(pairwise(_CONV4_CHANNELS)):
            padding = int(block_index < _CONV4_PADDED_BLOCK_COUNT)
            layers.append(_create_conv_norm(in_channels, out_channels, kernel_size=3, padding=padding))
            if block_index < _CONV4_POOLED_BLOCK_COUNT:
                layers.append(nn.MaxPool2d(2))  # Commutes with LeakyReLU, which then has a quarter of the input.
            layers.append(nn.LeakyReLU(0.2))
        super().__init__(image_size, layers, width=_CONV4_CHANNELS[-1], grid_size=image_size // 4 - 2)


class _ResidualBlock(nn.Module):
    def __init__(self, in_channels: int, out_channels: int) -> None:
        super().__init__()
        self.path = nn.Sequential(
            _create_conv_norm(in_channels, out_channels, kernel_size=3, padding=1),
            nn.LeakyReLU(0.1),
            _create_conv_norm(out_channels, out_channels, kernel_size=3, padding=1),
            nn.LeakyReLU(0.1),
            _create_conv_norm(out_channels, out_channels, kernel_size=3, padding=1),
        )
        self.shortcut = _create_conv_norm(in_channels, out_channels, kernel_size=1, padding=0)
        self.finish = nn.Sequential(nn.MaxPool2d(2), nn.LeakyReLU(0.1))

    def forward(self, x: Tensor) -> Tensor:
        return self.finish(self.path(x) + self.shortcut(x))


class ResNet12(_GridBackbone):
    """ResNet-12, whose feature map is 5 x 5 x 640 at 84 pixels."""

    def __init__(self, image_size: int) -> None:
        blocks: list[nn.Module] = [_ResidualBlock(*channels) for channels in pairwise(_RESNET12_CHANNELS)]
        super().__init__(image_size, blocks, width=_RESNET12_CHANNELS[-1], grid_size=image_size // 16)
