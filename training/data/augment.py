"""Augments a batch on its device, with independent random parameters for each image."""

import torch
from torch import Tensor
from torch.nn import functional

_MAX_SHIFT = 0.1  # As a fraction of the image size, as are the crop sizes.
_MIN_CROP_SIZE = 0.6
_MAX_CROP_SIZE = 1.15
_COLOR_JITTER = 0.4
_UNSCALED_PROBABILITY = 0.5  # Resampling blurs and test images are sharp, so some images only shift by whole pixels.
_FLIP_PROBABILITY = 0.5
_SAMPLE_COUNTS = (1, 2, 2, 1, 3)  # Random numbers per image: whether to scale, crop size, shift, flip, color.


def augment_images(pixels: Tensor, generator: torch.Generator) -> Tensor:
    """Return `pixels` (B, size, size, 3) in 0..255 as floats, with random shift, zoom, flip and color jitter.

    All random numbers come from `generator`.
    """
    image_count, size = pixels.shape[:2]
    samples = torch.rand(image_count, sum(_SAMPLE_COUNTS), generator=generator, device=pixels.device)
    scale_sample, crop_samples, shift_samples, flip_sample, color_samples = samples.split(list(_SAMPLE_COUNTS), 1)

    random_crop_size = _MIN_CROP_SIZE + crop_samples * (_MAX_CROP_SIZE - _MIN_CROP_SIZE)
    crop_size = torch.where(scale_sample < _UNSCALED_PROBABILITY, 1, random_crop_size)
    shift = ((shift_samples - 0.5) * size * (2 * _MAX_SHIFT + (1 - crop_size).clamp(min=0))).round() * 2 / size
    pixel_centers = torch.linspace(1 / size - 1, 1 - 1 / size, size, device=pixels.device)
    x = pixel_centers * crop_size[:, :1] * torch.where(flip_sample < _FLIP_PROBABILITY, -1, 1) + shift[:, :1]
    y = pixel_centers * crop_size[:, 1:] + shift[:, 1:]
    grid = torch.stack(torch.broadcast_tensors(x[:, None, :], y[:, :, None]), -1)
    images = functional.grid_sample(
        pixels.permute(0, 3, 1, 2).float(), grid, mode="bilinear", padding_mode="reflection", align_corners=False
    )

    brightness, contrast, saturation = (1 + _COLOR_JITTER * (2 * color_samples[..., None, None, None] - 1)).unbind(1)
    gray = images.mean(1, keepdim=True)
    images = gray.mean((2, 3), keepdim=True).lerp(gray.lerp(images, saturation), contrast) * brightness
    return images.clamp(0, 255).permute(0, 2, 3, 1).contiguous()
