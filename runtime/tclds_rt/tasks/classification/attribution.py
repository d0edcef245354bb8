"""Locates the part of a frame that decided a classification."""

import math
from typing import NamedTuple

import numpy as np

from tclds_rt.images.boxes import FULL_FRAME_BOX, Box
from tclds_rt.images.frames import cv2, resize
from tclds_rt.images.views import View

HEAT_MAP_GRID_SIZE = 32
_SOFTMAX_SCALE = 2.0  # Per standard deviation of the regions' similarities.
_FOREGROUND_FRACTION = 0.3  # Of the highest patch weight.


class Attribution(NamedTuple):
    """Weights each region by its similarity to the top class. Coordinates are normalized."""

    region_similarities: np.ndarray
    """(m,): each region's cosine to the top class."""
    regions: np.ndarray
    """(m, 4): the regions' boxes within `view`."""
    view: View
    roi: Box = FULL_FRAME_BOX
    """The part of the frame that `view` refers to."""
    object_map: np.ndarray = np.empty(0)
    """For `PatchAttribution`: the probability that each patch of `view` shows the object, in row-major order."""

    def compute_center(self) -> np.ndarray:
        """Return the weighted mean (x, y) of the regions' centers, within `roi`."""
        boxes = self._to_roi_coordinates(self.regions)
        return self._compute_region_weights() @ (boxes[:, :2] + boxes[:, 2:]) / 2

    def compute_box(self) -> Box:
        """Return the box, in the full frame, that has the mean and variance of the weighted boxes."""
        boxes, weights = self._compute_weighted_boxes()
        sizes = boxes[:, 2:] - boxes[:, :2]
        centers = (boxes[:, :2] + boxes[:, 2:]) / 2
        center = weights @ centers
        half_size = np.sqrt(weights @ (sizes**2 / 4 + 3 * (centers - center) ** 2))
        corners = np.clip([center - half_size, center + half_size], 0, 1)
        return Box(*corners.ravel().tolist()).to_frame_coordinates(self.roi)

    def render_heat_map(self, width: int, height: int) -> np.ndarray:
        """Return the summed weights over the full frame as an array (`height`, `width`) from 0 to 1."""
        cell_centers = (np.arange(HEAT_MAP_GRID_SIZE)[:, None] + 0.5) / HEAT_MAP_GRID_SIZE
        boxes, weights = self._compute_weighted_boxes()
        left, top, right, bottom = boxes.T
        row_masks = (top <= cell_centers) & (cell_centers < bottom)
        column_masks = (left <= cell_centers) & (cell_centers < right)
        grid = ((row_masks * weights) @ column_masks.T).astype(np.float32)
        heat_map = np.zeros((height, width), np.float32)
        roi_pixels = heat_map[self.roi.to_slices(height, width)]
        roi_pixels[:] = resize(grid, *roi_pixels.shape[::-1]).clip(min=0)
        return heat_map / max(heat_map.max(), np.float32(1e-9))

    def _compute_weighted_boxes(self) -> tuple[np.ndarray, np.ndarray]:
        """Return boxes (n, 4) within `roi`, and their weights (n,), which sum to 1."""
        return self._to_roi_coordinates(self.regions), self._compute_region_weights()

    def _compute_region_weights(self) -> np.ndarray:
        similarities = self.region_similarities
        weights = np.exp(_SOFTMAX_SCALE * (similarities - similarities.max()) / (similarities.std() + 1e-6))
        return weights / weights.sum()

    def _to_roi_coordinates(self, boxes: np.ndarray) -> np.ndarray:
        scale = self.view.scale
        offset = np.clip(np.array([self.view.center_x, self.view.center_y] * 2) - scale / 2, 0, 1 - scale)
        return offset + scale * boxes


class PatchAttribution(Attribution):
    """Weights the patches of the heaviest connected component of `object_map`."""

    __slots__ = ()

    def _compute_weighted_boxes(self) -> tuple[np.ndarray, np.ndarray]:
        grid_size = math.isqrt(len(self.object_map))
        weights = self.object_map.reshape(grid_size, grid_size) + 1e-9
        _, components = cv2.connectedComponents((weights >= _FOREGROUND_FRACTION * weights.max()).astype(np.uint8))
        heaviest = 1 + np.bincount(components.ravel(), weights.ravel())[1:].argmax()
        rows, columns = np.nonzero(components == heaviest)
        boxes = np.column_stack([columns, rows, columns + 1, rows + 1]) / grid_size
        return self._to_roi_coordinates(boxes), weights[rows, columns] / weights[rows, columns].sum()
