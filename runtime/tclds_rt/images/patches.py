"""Packs a scene, or crops of it, into the patch sequence that the detector's backbone takes."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from tclds_rt.images.crops import Crops, Preprocessor
from tclds_rt.images.frames import Frame, Pixels, Size, resize

SCENE_PATCH_COUNT = 1279  # With the CLS token, 1,280 tokens.
MAX_GRID_SIZE = 64  # Patches along either dimension of a scene.
CROP_GRID_SIZE = 8  # Patches along each dimension of a crop.
CROP_BATCH_SIZE = 8
MIN_SCENE_SIZE = 720  # A scene is not halved on loading if its shorter dimension would fall below this many pixels.
_POSITION_BYTES = 4


class Packer(NamedTuple):
    """Encodes each patch as its RGB bytes and four position bytes.

    The position is the column and row of a cell in the backbone's position embedding, then the x and y offsets within
    that cell. This object's `repr` is part of `PatchPreprocessor`'s, so renaming a field invalidates cached engines.
    """

    patch: int
    """The width and height of a patch, in pixels."""
    position_grid: int
    """The number of cells along each dimension of the position embedding."""

    @property
    def patch_bytes(self) -> int:
        return 3 * self.patch**2 + _POSITION_BYTES

    @property
    def crop_size(self) -> Size:
        return CROP_GRID_SIZE * self.patch, CROP_GRID_SIZE * self.patch

    def pack_scene(self, rgb: Pixels) -> tuple[np.ndarray, tuple[int, int]]:
        """Return `rgb` resized and packed as (1, SCENE_PATCH_COUNT, patch_bytes), and its grid's columns and rows."""
        columns, rows = choose_scene_grid(*rgb.shape[:2])
        return self.pack_aligned_scene(resize(rgb, columns * self.patch, rows * self.patch)), (columns, rows)

    def pack_aligned_scene(self, rgb: Pixels) -> np.ndarray:
        """Return (1, SCENE_PATCH_COUNT, patch_bytes) from `rgb`, whose dimensions are multiples of the patch size."""
        return self.pack_windows([rgb], 1, SCENE_PATCH_COUNT)

    def pack_crops(self, crops: Sequence[Pixels]) -> np.ndarray:
        """Return (CROP_BATCH_SIZE, patches, patch_bytes) from at most that many RGB `crops` of `crop_size`."""
        return self.pack_windows(crops, CROP_BATCH_SIZE, CROP_GRID_SIZE**2)

    def cut(self, rgb: Pixels, region: np.ndarray) -> Pixels:
        """Return the normalized `region` (4,) of `rgb`, resized to `crop_size`, with the border replicated outside."""
        full_frame = Crops.from_frame(Frame(rgb, "rgb"), self.crop_size)
        return full_frame.select_regions(region[None], self.crop_size).resize_on_host()[0]

    def pack_windows(self, windows: Sequence[Pixels], window_count: int, patch_count: int) -> np.ndarray:
        """Return (window_count, patch_count, patch_bytes) from RGB `windows`, repeating patches to fill that shape."""
        packed = np.stack(list(map(self._pack_window, windows)))
        return np.resize(packed, (window_count, patch_count, self.patch_bytes))

    def _pack_window(self, rgb: Pixels) -> np.ndarray:
        rows = rgb.shape[0] // self.patch
        columns = rgb.shape[1] // self.patch
        patches = rgb.reshape(rows, self.patch, columns, -1).swapaxes(1, 2).reshape(rows * columns, -1)
        return np.hstack([patches, _encode_positions(columns, rows, self.position_grid)])


@dataclass(frozen=True, kw_only=True)
class PatchPreprocessor(Preprocessor):
    """Builds the input of the detector's backbone: `crop_count` windows of `patch_count` patches."""

    packer: Packer
    patch_count: int

    def crop_frame(self, frame: Frame) -> Crops:
        if self.patch_count == SCENE_PATCH_COUNT:
            columns, rows = choose_scene_grid(*frame.pixels.shape[:2])
        else:
            columns = rows = CROP_GRID_SIZE
        return Crops.from_frame(frame, (columns * self.packer.patch, rows * self.packer.patch))

    def pack_crops(self, crops: Sequence[Pixels]) -> Pixels:
        return self.packer.pack_windows(crops, self.crop_count, self.patch_count)

    def build_patch_table(self, size: Size) -> np.ndarray:
        """Return (patch_count, 5), with which a GPU packs a crop of `size` as `pack_crops` does.

        Each row is a patch's index in a square of `side` pixels with the crop at its top left, then its position bytes.
        """
        columns, rows = (length // self.packer.patch for length in size)
        indices = np.add.outer(np.arange(rows) * (self.side // self.packer.patch), np.arange(columns)).ravel()
        table = np.column_stack([indices, _encode_positions(columns, rows, self.packer.position_grid)])
        return np.resize(table, (self.patch_count, table.shape[1]))


def choose_scene_grid(height: int, width: int) -> tuple[int, int]:
    """Return the columns and rows of patches that preserve the aspect ratio of a `width` x `height` scene."""
    min_rows = SCENE_PATCH_COUNT // MAX_GRID_SIZE
    rows = min(max(round((SCENE_PATCH_COUNT * height / width) ** 0.5), min_rows), MAX_GRID_SIZE)
    return min(SCENE_PATCH_COUNT // rows, MAX_GRID_SIZE), rows


@functools.lru_cache(16)
def _encode_positions(columns: int, rows: int, grid_size: int) -> np.ndarray:
    """Return the position bytes (rows * columns, 4) for a position embedding of `grid_size` x `grid_size` cells."""
    centers = np.stack(np.meshgrid((np.arange(columns) + 0.5) / columns, (np.arange(rows) + 0.5) / rows), -1)
    max_coordinate = grid_size - 1.001  # Just before the last cell, so that interpolation always has a next cell.
    cells, offsets = np.divmod((centers.reshape(-1, 2) * grid_size - 0.5).clip(0, max_coordinate), 1)
    return np.hstack([cells, np.rint(255 * offsets)]).astype(np.uint8)
