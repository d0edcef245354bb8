"""Generates detection scenes with ground-truth boxes, by pasting cut-outs of a data set's images onto other images."""

import random
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
from PIL import Image

from tclds_rt.images.boxes import Box
from tclds_rt.images.frames import Pixels
from training.named_models.augmentation import create_mosaic, create_sprite, render_sprite

_SCENE_SIZE = (640, 480)
_UNKNOWN_OBJECT_COUNT = 4
_OBJECTS_PER_SCENE_RANGE = (2, 7)
_MIN_OBJECT_SIZE = 30  # Pixels.
_OBJECT_SIZE_RATIO = 5  # Maximum size over minimum size. Sizes are log-uniform.
_NEW_BACKGROUND_PROBABILITY = 0.5
_CLOSE_UP_PROBABILITY = 0.3
_CLOSE_UP_SIZE = 256
_CLOSE_UP_OBJECT_SIZE_RANGE = (140, 200)
_CLOSE_UP_BACKGROUND_RANGE = (150, 230)  # Of each RGB channel.


class Scene(NamedTuple):
    image: Pixels
    object_indices: np.ndarray
    """(N,), in drawing order: a later object may occlude an earlier one."""
    boxes: np.ndarray
    """(N, 4): left, top, right and bottom, in normalized coordinates."""


class SceneGenerator:
    """Renders one set of objects cut from `classes`. The first `enrolled_count` are enrolled, and the rest unknown."""

    def __init__(self, classes: Sequence[Sequence[Path]], enrolled_count: int, rng: random.Random) -> None:
        self._classes = classes
        self._rng = rng
        object_count = enrolled_count + _UNKNOWN_OBJECT_COUNT
        source_classes = rng.sample(classes, rng.choice([2, object_count]))  # Two classes give similar objects.
        self._sprites = [create_sprite(rng.choice(rng.choice(source_classes)), rng) for _ in range(object_count)]
        self._default_background = self.render_background()
        self._uses_close_ups = rng.random() < _CLOSE_UP_PROBABILITY

    def render_background(self) -> Pixels:
        """Return a new mosaic of 1 x 1 to 4 x 4 images, without any of the objects."""
        return np.asarray(create_mosaic(self._classes, self._rng.randint(1, 4), _SCENE_SIZE, self._rng))

    def render_example(self, object_index: int) -> tuple[Pixels, Box | None]:
        """Return an image to enroll for `object_index`, and the object's box, which is None for a close-up."""
        rng = self._rng
        if self._uses_close_ups:
            view = render_sprite(self._sprites[object_index], rng.uniform(*_CLOSE_UP_OBJECT_SIZE_RANGE), rng)
            color = tuple(rng.randint(*_CLOSE_UP_BACKGROUND_RANGE) for _ in range(3))
            image = Image.new("RGB", (_CLOSE_UP_SIZE, _CLOSE_UP_SIZE), color)
            image.paste(view, ((_CLOSE_UP_SIZE - view.width) // 2, (_CLOSE_UP_SIZE - view.height) // 2), view)
            return np.asarray(image), None
        scene = self.render_scene(top_object_index=object_index)
        return scene.image, Box(*scene.boxes[-1])

    def render_scene(self, top_object_index: int | None = None) -> Scene:
        """Return a scene of random objects. `top_object_index` adds one that is drawn last, and so is not occluded."""
        rng = self._rng
        has_new_background = rng.random() >= 1 - _NEW_BACKGROUND_PROBABILITY
        image = Image.fromarray(self.render_background() if has_new_background else self._default_background)
        object_indices = rng.choices(range(len(self._sprites)), k=rng.randint(*_OBJECTS_PER_SCENE_RANGE))
        if top_object_index is not None:
            object_indices.append(top_object_index)
        boxes = []
        for index in object_indices:
            view = render_sprite(self._sprites[index], _MIN_OBJECT_SIZE * _OBJECT_SIZE_RATIO ** rng.random(), rng)
            left = rng.randint(0, image.width - view.width)
            top = rng.randint(0, image.height - view.height)
            image.paste(view, (left, top), view)
            boxes.append(np.divide((left, top, left + view.width, top + view.height), _SCENE_SIZE * 2))
        return Scene(np.asarray(image), np.array(object_indices), np.array(boxes))
