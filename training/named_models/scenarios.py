"""Generates support and query images that resemble users' galleries, from a data set's images."""

import random
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import NamedTuple, TypeAlias

from PIL import Image

from tclds_rt.images.reading import load_downscaled_image
from training.named_models import augmentation
from training.named_models.augmentation import IMAGE_SIZE

Images: TypeAlias = list[Image.Image]
_ImageSampler: TypeAlias = Callable[[], Image.Image]

# The kinds of scenario. The values are stored in the keys of cached descriptor banks.
CATEGORIES = "kinds"
INSTANCES = "instances"
CLUTTER = "clutter"
FIXED_CAMERA = "station"
BIASED_BACKGROUNDS = "homes"
COLORS = "colours"

CLEAN_QUERY_COUNT = 4
"""In a CATEGORIES or INSTANCES scenario, the number of leading queries per class that are not corrupted."""


class Scenario(NamedTuple):
    """Images of related classes. An episode enrolls some of the classes, and uses the others as unknown objects."""

    kind: str
    support: list[Images]
    """One list per class, as in `queries`."""
    queries: list[Images]
    empty_frames: Images
    """Frames without an object. An episode may enroll the first as a background image."""


class ScenarioGenerator:
    """Reserves a quarter of `classes` for backgrounds, so that a background never shows a foreground class."""

    def __init__(self, classes: Sequence[Sequence[Path]]) -> None:
        background_class_count = len(classes) // 4
        self._background_classes = classes[:background_class_count]
        self._object_classes = classes[background_class_count:]
        self._rng = random.Random(0)

    def generate_scenarios(self) -> Iterator[Scenario]:
        scenario_counts = {
            self._build_categories: 1,
            self._build_clutter: 1,
            self._build_instances: 4,
            self._build_fixed_camera: 16,
            self._build_biased_backgrounds: 3,
            self._build_colors: 6,
        }
        for build_scenario, count in scenario_counts.items():
            yield from (build_scenario() for _ in range(count))

    def _build_categories(self) -> Scenario:
        """Return a scenario whose classes are those of the data set."""
        samplers = [self._create_sampler(paths) for paths in self._sample_classes(count=36)]
        empty_frames = [augmentation.create_plain_background(self._rng) for _ in range(16)]
        return self._build_from_samplers(CATEGORIES, samplers, shot_count=5, empty_frames=empty_frames)

    def _build_instances(self) -> Scenario:
        """Return a scenario whose classes are views of single images, all from one class of the data set."""
        sample_image = self._create_sampler(*self._sample_classes(count=1))
        samplers = [partial(augmentation.simulate_viewpoint, sample_image(), self._rng) for _ in range(10)]
        return self._build_from_samplers(INSTANCES, samplers, shot_count=4, empty_frames=[])

    def _build_clutter(self) -> Scenario:
        samplers = [self._create_sampler(paths) for paths in self._sample_classes(count=20)]
        support, queries = (
            [[self._add_clutter(sample_image()) for _ in range(4)] for sample_image in samplers] for _ in range(2)
        )
        return Scenario(CLUTTER, support, queries, [])

    def _build_fixed_camera(self) -> Scenario:
        """Return a scenario with one background, and a camera that is fixed or almost fixed."""
        background = self._sample_background()
        max_shift = self._rng.choice([0, 0, 0.01, 0.1])
        sprites = self._sample_sprites(count=3)
        support, queries = (
            [self._render_frames([background] * 3, sprite, max_shift) for sprite in sprites] for _ in range(2)
        )
        return Scenario(FIXED_CAMERA, support, queries, self._render_frames([background] * 4, None, max_shift))

    def _build_biased_backgrounds(self) -> Scenario:
        """Return a scenario in which each object is enrolled on a background of its own.

        Its queries show it on that background, on new ones, and on those of other objects.
        """
        max_shift = 0.2
        sprites = self._sample_sprites(count=6)
        backgrounds = [self._sample_background() for _ in sprites]
        pairs = list(zip(backgrounds, sprites, strict=True))
        support = [self._render_frames([background] * 3, sprite, max_shift) for background, sprite in pairs]
        queries = []
        for background, sprite in pairs:
            query_backgrounds = [background, self._sample_background(), self._sample_background(), *backgrounds[:2]]
            queries.append(self._render_frames(query_backgrounds, sprite, max_shift))
        return Scenario(BIASED_BACKGROUNDS, support, queries, [])

    def _build_colors(self) -> Scenario:
        """Return a scenario whose classes are one object in four hues."""
        (original,) = self._sample_sprites(count=1)
        first_hue = self._rng.randrange(256)
        hues = [(first_hue + self._rng.randint(0, 20) + offset) % 256 for offset in range(0, 256, 64)]
        sprites = [augmentation.recolor_sprite(original, hue) for hue in hues]

        def render_class(sprite: Image.Image) -> Images:
            return self._render_frames([self._sample_background() for _ in range(3)], sprite, max_shift=0)

        return Scenario(COLORS, list(map(render_class, sprites)), list(map(render_class, sprites)), [])

    def _build_from_samplers(
        self, kind: str, samplers: Sequence[_ImageSampler], shot_count: int, empty_frames: Images
    ) -> Scenario:
        support = [[sample_image() for _ in range(shot_count)] for sample_image in samplers]
        return Scenario(kind, support, list(map(self._sample_queries, samplers)), empty_frames)

    def _sample_queries(self, sample_image: _ImageSampler) -> Images:
        rotated = sample_image().rotate(90 * self._rng.randint(1, 3))
        cluttered = [self._add_clutter(sample_image()) for _ in range(2)]
        degraded = augmentation.degrade_image(sample_image(), self._rng)
        return [*(sample_image() for _ in range(CLEAN_QUERY_COUNT)), *cluttered, degraded, rotated]

    def _sample_classes(self, count: int) -> list[Sequence[Path]]:
        return self._rng.sample(self._object_classes, min(count, len(self._object_classes)))

    def _create_sampler(self, paths: Sequence[Path]) -> _ImageSampler:
        """Return a function that loads a random image of `paths`, without replacement."""
        unused_paths = self._rng.sample(paths, len(paths))
        return lambda: Image.fromarray(load_downscaled_image(unused_paths.pop(), IMAGE_SIZE))

    def _sample_sprites(self, count: int) -> Images:
        return [augmentation.create_sprite(self._rng.choice(paths), self._rng) for paths in self._sample_classes(count)]

    def _sample_background(self) -> Image.Image:
        grid_size = self._rng.choice([0, 1, 1, 2])
        return self._create_mosaic(grid_size) if grid_size else augmentation.create_plain_background(self._rng)

    def _create_mosaic(self, grid_size: int) -> Image.Image:
        return augmentation.create_mosaic(self._background_classes, grid_size, (IMAGE_SIZE, IMAGE_SIZE), self._rng)

    def _add_clutter(self, image: Image.Image) -> Image.Image:
        return augmentation.paste_on_background(image, self._create_mosaic(grid_size=1), self._rng)

    def _render_frames(self, backgrounds: Images, sprite: Image.Image | None, max_shift: float) -> Images:
        return [augmentation.render_frame(background, sprite, max_shift, self._rng) for background in backgrounds]
