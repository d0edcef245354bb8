"""Stores the images of many classes in one tensor, so that each is decoded and embedded only once."""

import hashlib
import os
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import DataLoader

from tclds_rt.errors import TcldsError
from tclds_rt.images.reading import load_image
from tclds_rt.terminal import track_progress
from training.data.layouts import PathsByClass

_DECODE_CHUNK_SIZE = 250
_MAX_SERIAL_IMAGE_COUNT = 4000  # Up to this count, starting worker processes costs more time than it saves.
_MAX_WORKER_COUNT = 16
_MAX_LISTED_ERROR_COUNT = 5
_GPU_BATCH_SIZE = 500
_CPU_BATCH_SIZE = 16


@dataclass(frozen=True)
class LabeledSamples:
    """One item per image, sorted by class."""

    items: Tensor
    """(N, ...): pixels, features or descriptors."""
    class_sizes: Tensor
    """(C,): the number of items in each class."""

    @property
    def labels(self) -> Tensor:
        """(N,): each item's class index."""
        return torch.repeat_interleave(self.class_sizes)

    def gather_items(self, indices: Tensor) -> Tensor:
        """Return the items (*indices.shape, ...) at `indices`, on the device of `indices`."""
        items = self.items.index_select(0, indices.flatten().to(self.items.device))
        return items.unflatten(0, indices.shape).to(indices.device)

    def to(self, device: torch.device) -> "LabeledSamples":
        """Return these samples on `device`. Items that are too large for it are stored on the host."""
        storage_device = _select_storage_device(self.items.nbytes, device)
        return LabeledSamples(self.items.to(storage_device), self.class_sizes.to(device))

    def split_classes(self, class_counts: list[int]) -> list["LabeledSamples"]:
        """Return consecutive groups of classes, with `class_counts[i]` classes in group i."""
        size_groups = self.class_sizes.split(class_counts)
        item_groups = self.items.split([int(sizes.sum()) for sizes in size_groups])
        return list(map(LabeledSamples, item_groups, size_groups))

    def limit_per_class(self, limit: int) -> "LabeledSamples":
        """Return at most `limit` evenly spaced items of each class."""
        rows_by_class = torch.arange(len(self.items)).split(self.class_sizes.tolist())
        selected_rows = torch.cat([rows[_sample_even_indices(len(rows), limit)] for rows in rows_by_class])
        return LabeledSamples(self.items[selected_rows], self.class_sizes.clamp(max=limit))

    @torch.no_grad()
    def compute_embeddings(
        self, embed: Callable[[Tensor], Tensor], device: torch.device, description: str = ""
    ) -> "LabeledSamples":
        """Return the result of `embed` on `device` for each item, in FP16. A `description` shows a progress bar."""
        batch_size = _GPU_BATCH_SIZE if device.type == "cuda" else _CPU_BATCH_SIZE
        first_embedding = embed(self.items[:1].to(device))
        byte_count = torch.float16.itemsize * first_embedding.numel() * len(self.items)
        storage_device = _select_storage_device(byte_count, device)
        items = torch.empty(len(self.items), *first_embedding.shape[1:], dtype=torch.float16, device=storage_device)
        items[:1] = first_embedding
        starts = range(1, len(items), batch_size)
        for start in track_progress(starts, description) if description else starts:
            items[start : start + batch_size] = embed(self.items[start : start + batch_size].to(device))
        return replace(self, items=items)

    def compute_digest(self) -> str:
        """Return a hash that changes when any item or its class changes."""
        digest = hashlib.sha256(self.class_sizes.cpu().numpy().data)
        digest.update(self.items.cpu().numpy().data)
        return digest.hexdigest()[:16]


def limit_images_per_class(classes: PathsByClass, limit: int | None) -> PathsByClass:
    """Return at most `limit` evenly spaced paths for each of `classes`, or all of them if `limit` is None."""
    return {
        name: [paths[index] for index in _sample_even_indices(len(paths), limit or len(paths))]
        for name, paths in classes.items()
    }


def check_class_sizes(classes: PathsByClass, shot: int) -> None:
    """Raise `TcldsError` unless each of `classes` has `shot` support images and at least one query."""
    errors = [f"{name!r} has {len(paths)}" for name, paths in classes.items() if len(paths) <= shot]
    if errors:
        raise TcldsError(
            f"{shot}-shot episodes require at least {shot + 1} images of each class, but {_format_errors(errors)}: "
            "add images, remove the class, or use fewer shots"
        )


def decode_images(classes: PathsByClass, image_size: int) -> LabeledSamples:
    """Return the pixels (N, image_size, image_size, 3) of `classes`. One error reports all unreadable files."""
    paths = [path for class_paths in classes.values() for path in class_paths]
    worker_count = min(_MAX_WORKER_COUNT, os.cpu_count() or 1) if len(paths) > _MAX_SERIAL_IMAGE_COUNT else 0
    starts = range(0, len(paths), _DECODE_CHUNK_SIZE)
    chunks = [(paths[start : start + _DECODE_CHUNK_SIZE], image_size) for start in starts]
    loader: DataLoader = DataLoader(chunks, batch_size=None, collate_fn=_decode_chunk, num_workers=worker_count)  # type: ignore[arg-type]
    pixels = torch.empty(len(paths), image_size, image_size, 3, dtype=torch.uint8)
    errors: list[str] = []
    for index, (chunk_pixels, chunk_errors) in enumerate(track_progress(loader, "Reading images", len(chunks))):
        pixels[starts[index] : starts[index] + _DECODE_CHUNK_SIZE] = torch.from_numpy(chunk_pixels)
        errors += chunk_errors
    if errors:
        raise TcldsError(f"repair or remove the unreadable images: {_format_errors(errors)}")
    return LabeledSamples(pixels, torch.tensor(list(map(len, classes.values())), dtype=torch.long))


def _sample_even_indices(count: int, limit: int) -> list[int]:
    return torch.linspace(0, count - 1, min(count, limit)).round().long().tolist()


def _select_storage_device(byte_count: int, device: torch.device) -> torch.device:
    """Return `device`, or the CPU if `byte_count` exceeds half of the GPU's free memory."""
    if device.type != "cuda":
        return device
    free_bytes, _ = torch.cuda.mem_get_info(device)
    return torch.device("cpu") if byte_count > free_bytes / 2 else device


def _decode_chunk(chunk: tuple[list[Path], int]) -> tuple[np.ndarray, list[str]]:
    paths, image_size = chunk
    pixels = np.zeros((len(paths), image_size, image_size, 3), np.uint8)
    errors = []
    for index, path in enumerate(paths):
        try:
            pixels[index] = load_image(path, image_size)
        except TcldsError as error:
            errors.append(str(error))
    return pixels, errors


def _format_errors(errors: list[str]) -> str:
    omitted_count = len(errors) - _MAX_LISTED_ERROR_COUNT
    return "; ".join(errors[:_MAX_LISTED_ERROR_COUNT]) + (f"; and {omitted_count} more" if omitted_count > 0 else "")
