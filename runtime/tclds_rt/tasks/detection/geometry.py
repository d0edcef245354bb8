"""Arrays of boxes (..., 4): left, top, right and bottom."""

import numpy as np

_TOP_LEFT_TWICE, _BOTTOM_RIGHT_TWICE = np.array([0, 1, 0, 1]), np.array([2, 3, 2, 3])  # Quicker than `np.tile`.


def shift_edges(boxes: np.ndarray, by: np.ndarray | list[float]) -> np.ndarray:
    """Each edge, by a share of its box's width or height."""
    return boxes + _get_sizes(boxes) * by


def expand_boxes(boxes: np.ndarray, margin: float) -> np.ndarray:
    return shift_edges(boxes, [-margin, -margin, margin, margin])


def normalize_boxes(regions: np.ndarray, boxes: np.ndarray) -> np.ndarray:
    return (boxes - regions[..., _TOP_LEFT_TWICE]) / _get_sizes(regions)


def denormalize_boxes(regions: np.ndarray, boxes: np.ndarray) -> np.ndarray:
    """The inverse of `in_terms_of`."""
    return regions[..., _TOP_LEFT_TWICE] + boxes * _get_sizes(regions)


def mirror_boxes(boxes: np.ndarray) -> np.ndarray:
    return boxes[..., [2, 1, 0, 3]] * [-1, 1, -1, 1] + [1, 0, 1, 0]


def compute_patch_coverage(box: np.ndarray, columns: int, rows: int) -> np.ndarray:
    """(rows * columns,): the share of each patch that lies in a box, which is given in shares."""
    across, down = (
        (box[axis + 2] * count - np.arange(count)).clip(0, 1) - (box[axis] * count - np.arange(count)).clip(0, 1)
        for axis, count in enumerate((columns, rows))
    )
    return np.outer(down, across).ravel()


def compute_iou(boxes: np.ndarray, other_boxes: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """What they share, over their union and over the smaller one."""
    left, top, right, bottom = (boxes[..., edge] for edge in range(4))
    other_left, other_top, other_right, other_bottom = (other_boxes[..., edge] for edge in range(4))
    shared = np.maximum(np.minimum(right, other_right) - np.maximum(left, other_left), 0)
    shared = shared * np.maximum(np.minimum(bottom, other_bottom) - np.maximum(top, other_top), 0)
    own = (right - left) * (bottom - top) + 1e-12
    other = (other_right - other_left) * (other_bottom - other_top) + 1e-12
    return shared / (own + other - shared), shared / np.minimum(own, other)


def apply_nms(boxes: np.ndarray, scores: np.ndarray, max_iou: float, max_containment: float = 1) -> list[int]:
    """The boxes, best first, that no better one overlaps, holds or lies in."""
    overlap, inside = compute_iou(boxes[:, None], boxes)
    clashes = (overlap > max_iou) | (inside > max_containment)
    kept: list[int] = []
    is_suppressed = np.zeros(len(boxes), bool)
    for index in np.argsort(-scores, kind="stable").tolist():
        if not is_suppressed[index]:
            kept.append(index)
            is_suppressed |= clashes[index]
    return kept


def _get_sizes(boxes: np.ndarray) -> np.ndarray:
    """Return the width, height, width and height of each of `boxes`."""
    return boxes[..., _BOTTOM_RIGHT_TWICE] - boxes[..., _TOP_LEFT_TWICE]
