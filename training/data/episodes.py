"""Samples batches of episodes with tensor operations, so that a GPU needs no data from the host."""

import torch
from pydantic import BaseModel, ConfigDict, Field
from torch import Tensor

DEFAULT_WAY = 5


class EpisodeShape(BaseModel):
    """The size of a few-shot episode."""

    model_config = ConfigDict(frozen=True, extra="forbid")

    way: int = Field(default=DEFAULT_WAY, ge=2)
    """The number of classes."""
    shot: int = Field(default=5, ge=1)
    """The number of support images per class."""
    queries: int = Field(default=15, ge=1)
    """The number of query images per class."""

    def split_support_and_queries(self, episodes: Tensor) -> tuple[Tensor, Tensor]:
        """Return the support (E, way, shot, ...) and the queries (E, way * queries, ...) of `episodes`.

        `episodes` is (E, way, shot + queries, ...).
        """
        return episodes[:, :, : self.shot], episodes[:, :, self.shot :].flatten(1, 2)

    def create_targets(self, device: torch.device) -> Tensor:
        """Return each query's class index (way * queries,) within its episode, on `device`."""
        return torch.arange(self.way * self.queries, device=device) // self.queries


class EpisodeSampler:
    """Samples episodes of a given `shape` from images that are sorted into classes of `class_sizes` (C,)."""

    def __init__(self, class_sizes: Tensor, shape: EpisodeShape) -> None:
        self._class_sizes = class_sizes
        self._shape = shape
        self._class_offsets = class_sizes.cumsum(0) - class_sizes
        sample_count = shape.shot + shape.queries
        self._sample_positions = torch.arange(sample_count, device=class_sizes.device)
        self._image_indices = torch.arange(max(int(class_sizes.max()), sample_count), device=class_sizes.device)

    def sample_episodes(self, episode_count: int, generator: torch.Generator) -> Tensor:
        """Return image indices (episode_count, way, shot + queries), drawn with `generator`.

        A small class repeats its queries, but a support image is never a query.
        """
        device = self._class_sizes.device
        way = self._shape.way
        shot = self._shape.shot
        positions = self._sample_positions
        class_keys = torch.rand(episode_count, len(self._class_sizes), generator=generator, device=device)
        class_indices = class_keys.topk(way).indices
        sizes = self._class_sizes[class_indices].unsqueeze(-1)
        image_keys = torch.rand(episode_count, way, len(self._image_indices), generator=generator, device=device)
        shuffled_indices = image_keys.masked_fill(self._image_indices >= sizes, -1).topk(len(positions)).indices
        wrapped_positions = torch.where(positions < shot, positions, shot + (positions - shot) % (sizes - shot))
        return self._class_offsets[class_indices].unsqueeze(-1) + shuffled_indices.gather(-1, wrapped_positions)
