"""Augmentations that simulate deployment from a data set's images: viewpoints, clutter, backgrounds and cameras.

The ranges of the random parameters are stated where they are sampled. The shipped calibration coefficients depend on
the order of the draws from `rng`.
"""

import random
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw, ImageEnhance, ImageFilter

from tclds_rt.images.reading import load_image

IMAGE_SIZE = 336
_SPRITE_SIZE = 168
_OBJECT_SCALE_RANGE = (0.35, 0.7)  # An object's size as a fraction of IMAGE_SIZE.


def simulate_viewpoint(image: Image.Image, rng: random.Random) -> Image.Image:
    """Return a randomly rotated and skewed crop of `image`, with color jitter."""
    half_size = rng.uniform(0.24, 0.42)
    angle = np.radians(rng.uniform(-30, 30))
    rotation = np.array([[np.cos(angle), np.sin(angle)], [-np.sin(angle), np.cos(angle)]])
    corners = np.array([(-1, -1), (-1, 1), (1, 1), (1, -1)]) * half_size @ rotation
    corners += [rng.uniform(half_size, 1 - half_size), rng.uniform(half_size, 1 - half_size)]
    corners += [[rng.gauss(0, 0.05), rng.gauss(0, 0.05)] for _ in corners]
    quad = (corners.clip(0, 1) * image.size).flatten().tolist()
    view = image.transform((IMAGE_SIZE, IMAGE_SIZE), Image.Transform.QUAD, quad, Image.Resampling.BICUBIC)
    return _jitter_colors(view, rng, strength=0.3)


def paste_on_background(image: Image.Image, background: Image.Image, rng: random.Random) -> Image.Image:
    """Return a copy of `background` that contains `image` at a random scale and position."""
    scene = background.copy()
    size = round(IMAGE_SIZE * rng.uniform(*_OBJECT_SCALE_RANGE))
    scene.paste(image.resize((size, size)), (rng.randint(0, IMAGE_SIZE - size), rng.randint(0, IMAGE_SIZE - size)))
    return scene


def degrade_image(image: Image.Image, rng: random.Random) -> Image.Image:
    """Return `image` with the blur, color cast and noise of a low-quality camera."""
    jittered = _jitter_colors(image.resize((IMAGE_SIZE, IMAGE_SIZE)), rng, strength=0.5)
    blurred = jittered.filter(ImageFilter.GaussianBlur(rng.uniform(0, 3)))
    noise = _sample_noise(rng, max_std=14)
    channel_gains = [rng.uniform(0.8, 1.2) for _ in range(3)]
    return _convert_to_image(np.asarray(blurred) * channel_gains + noise)


def create_sprite(path: Path, rng: random.Random) -> Image.Image:
    """Return a synthetic RGBA object: the image at `path`, masked by a random polygon."""
    angles = np.linspace(0, 2 * np.pi, rng.randint(5, 12), endpoint=False)
    radii = np.array([rng.uniform(0.3, 0.5) for _ in angles])
    vertices = _SPRITE_SIZE * (0.5 + radii * [np.cos(angles), np.sin(angles)])
    mask = Image.new("L", (_SPRITE_SIZE, _SPRITE_SIZE))
    ImageDraw.Draw(mask).polygon(vertices.T.ravel().tolist(), fill=255)
    sprite = Image.fromarray(load_image(path, _SPRITE_SIZE))
    sprite.putalpha(mask.filter(ImageFilter.GaussianBlur(1)))
    return sprite


def render_sprite(
    sprite: Image.Image, size: float, rng: random.Random, jitter_strength: float = 0.4, texture_fraction: float = 0.55
) -> Image.Image:
    """Return `sprite` about `size` pixels wide, randomly rotated and stretched, with color jitter of `jitter_strength`.

    The texture is a random crop of `texture_fraction` of its width, which simulates another side of the object.
    """
    x, y = (rng.uniform(0, 1 - texture_fraction) * _SPRITE_SIZE for _ in range(2))
    crop_size = texture_fraction * _SPRITE_SIZE
    texture = sprite.convert("RGB").resize(sprite.size, Image.Resampling.BICUBIC, (x, y, x + crop_size, y + crop_size))
    texture = _jitter_colors(texture, rng, jitter_strength)
    texture.putalpha(sprite.getchannel("A"))
    view = texture.rotate(rng.gauss(0, 25), Image.Resampling.BICUBIC, expand=True)
    view = view.crop(view.getchannel("A").getbbox())
    stretch = rng.uniform(0.8, 1.25)
    return view.resize((round(size * stretch), round(size / stretch)), Image.Resampling.LANCZOS)


def recolor_sprite(sprite: Image.Image, hue: int) -> Image.Image:
    """Return `sprite` in one `hue` (0..255), saturated enough for that hue to be visible."""
    _, saturation, value = sprite.convert("RGB").convert("HSV").split()
    bands = (Image.new("L", sprite.size, hue), saturation.point(lambda level: 110 + level // 2), value)
    return Image.merge("RGBA", (*Image.merge("HSV", bands).convert("RGB").split(), sprite.getchannel("A")))


def create_mosaic(
    classes: Sequence[Sequence[Path]], grid_size: int, size: tuple[int, int], rng: random.Random
) -> Image.Image:
    """Return `grid_size` x `grid_size` random images of `classes`, resized to `size` (width, height)."""
    rows = [
        np.hstack([load_image(rng.choice(rng.choice(classes)), _SPRITE_SIZE) for _ in range(grid_size)])
        for _ in range(grid_size)
    ]
    return Image.fromarray(np.vstack(rows)).resize(size, Image.Resampling.BICUBIC)


def create_plain_background(rng: random.Random) -> Image.Image:
    """Return one random color with a noise texture, like a conveyor belt, a table or a wall."""
    numpy_rng = np.random.default_rng(rng.getrandbits(32))
    noise_shape = [rng.choice([2, 12, 60, IMAGE_SIZE]) for _ in range(2)]
    color = numpy_rng.uniform(10, 235) + numpy_rng.normal(0, 18, 3)
    texture = _convert_to_image(color + numpy_rng.normal(0, rng.uniform(1, 16), (*noise_shape, 1)))
    return texture.resize((IMAGE_SIZE, IMAGE_SIZE), Image.Resampling.BICUBIC)


def render_frame(
    background: Image.Image, sprite: Image.Image | None, max_shift: float, rng: random.Random
) -> Image.Image:
    """Return a camera frame of `background`, with `sprite`, if any, near its center.

    The camera moves by up to `max_shift`, as a fraction of the image size.
    """
    x, y = (rng.uniform(0, max_shift * IMAGE_SIZE) for _ in range(2))
    crop_size = (1 - max_shift) * IMAGE_SIZE
    scene = background.resize((IMAGE_SIZE, IMAGE_SIZE), Image.Resampling.BICUBIC, (x, y, x + crop_size, y + crop_size))
    if sprite:
        size = IMAGE_SIZE * rng.uniform(*_OBJECT_SCALE_RANGE)
        view = render_sprite(sprite, size, rng, jitter_strength=0.15, texture_fraction=rng.uniform(0.7, 0.95))
        left, top = (round((IMAGE_SIZE - length) / 2 + rng.gauss(0, 0.06 * IMAGE_SIZE)) for length in view.size)
        scene.paste(view, (left, top), view)
    noise = _sample_noise(rng, max_std=3)
    exposure = rng.uniform(0.85, 1.15)
    return _convert_to_image(np.asarray(scene) * exposure + noise)


def _jitter_colors(image: Image.Image, rng: random.Random, strength: float) -> Image.Image:
    for enhancer in (ImageEnhance.Brightness, ImageEnhance.Contrast, ImageEnhance.Color):
        image = enhancer(image).enhance(rng.uniform(1 - strength, 1 + strength))
    return image


def _sample_noise(rng: random.Random, max_std: float) -> np.ndarray:
    return np.random.default_rng(rng.getrandbits(32)).normal(0, rng.uniform(0, max_std), (IMAGE_SIZE, IMAGE_SIZE, 3))


def _convert_to_image(pixels: np.ndarray) -> Image.Image:
    return Image.fromarray(pixels.clip(0, 255).astype(np.uint8))
