"""What finding learns from one photo: samples of patch descriptors, in a form that the gallery stores."""

from typing import NamedTuple

import numpy as np

from tclds_rt.images.boxes import FULL_FRAME_BOX, Box
from tclds_rt.images.frames import Pixels, resize
from tclds_rt.images.patches import CROP_GRID_SIZE, SCENE_PATCH_COUNT
from tclds_rt.tasks.detection.geometry import (
    compute_patch_coverage,
    denormalize_boxes,
    expand_boxes,
    mirror_boxes,
    normalize_boxes,
    shift_edges,
)
from tclds_rt.tasks.detection.networks import DetectorNetworks

RECIPE = 1  # raise it when this module gives other values, so that stored ones are made anew
_TWIN = 0.25
MARGIN = 0.15  # of a crop, on each side of its box
# How each crop's edges are moved, as a proposal's would be, and whether it is mirrored.
_JITTERS = {
    (0, 0, 0, 0): False,
    (-0.12, -0.12, 0.12, 0.12): False,
    (0.1, 0.1, -0.1, -0.1): False,
    (0.02, 0, 0.02, 0): True,
    (-0.15, 0.08, -0.05, 0.12): False,
    (0.1, -0.15, 0.15, -0.08): True,
    (0.12, 0.05, 0.05, 0.2): False,
    (-0.05, -0.2, -0.12, -0.05): True,
}
ROWS = {"inside": 32, "around": 16, "scene": 48, "parts": 9 * len(_JITTERS), "outside": 24}
"""From the scene: in the box, just around it, and anywhere. From the crops: each one's parts, and outside the box."""


class _Place(NamedTuple):
    patches: float
    """The object's side."""
    left: float
    top: float
    side: float
    """Of its square, as a share of the scene's."""
    is_mirrored: bool


_PLACES = (
    _Place(10, 0, 0, 0.58, False),
    _Place(6.5, 0.58, 0, 0.42, True),
    _Place(4.5, 0, 0.58, 0.42, True),
    _Place(3, 0.58, 0.58, 0.42, False),
)


def get_record_dtype(width: int) -> np.dtype:
    """Each row is INT8 with a scale of its own."""
    rows = sum(ROWS.values())
    return np.dtype([("log_aspect", "<f4"), ("scales", "<f4", (rows, 1)), ("rows", "i1", (rows, width))])


def unpack_records(records: np.ndarray) -> dict[str, np.ndarray]:
    """For P records, each kind of row (P, n, d)."""
    return dict(
        zip(ROWS, np.split(records["rows"] * records["scales"], np.cumsum(list(ROWS.values()))[:-1], 1), strict=True)
    )


def extract_example_record(
    networks: DetectorNetworks, photo: Pixels, box: Box | None, region: Box = FULL_FRAME_BOX
) -> bytes:
    """A photo with no box is a close-up, whose object is located, and then seen at several sizes.

    Background patches are sampled only within `region`, since the rest of the frame is not stored.
    """
    if box is None:
        patches = networks.extract_crop_descriptors([networks.packer.cut(photo, np.array(FULL_FRAME_BOX))])[0]
        own = networks.head.run_graph("locate", patches=patches)["box"].astype(float)
        rows = _from_scene(networks, *_at_several_sizes(photo, own, networks.packer.patch))
    else:
        rows = _from_scene(networks, photo, [own := np.array(box)], region)
    values = np.concatenate([*rows, *_from_crops(networks, photo, own)])
    scales = np.abs(values).max(-1, keepdims=True) / 127
    width, height = (own[2:] - own[:2]) * photo.shape[1::-1]
    return np.array(
        (np.log(width / height), scales, np.rint(values / scales)), get_record_dtype(values.shape[-1])
    ).tobytes()


def sample_evenly(rows: np.ndarray, count: int) -> np.ndarray:
    """If there are fewer, they repeat."""
    return rows[np.linspace(0, len(rows) - 1, count).round().astype(int)]


def _scattered(rows: np.ndarray, count: int, seed: np.ndarray) -> np.ndarray:
    """At places that differ from box to box, so that a fixed camera's photos together cover its view."""
    golden_steps = (np.arange(count) + 1000 * seed.sum()) * (5**0.5 - 1) / 2
    return rows[(golden_steps % 1 * len(rows)).astype(int)]


def _from_scene(
    networks: DetectorNetworks, scene: Pixels, boxes: list[np.ndarray], region: Box = FULL_FRAME_BOX
) -> list[np.ndarray]:
    patches, grid = networks.extract_scene_descriptors(scene)
    inside, around = [], []
    for box in boxes:
        share = compute_patch_coverage(box, *grid)
        is_near = (
            compute_patch_coverage(expand_boxes(box, 0.3) + np.array([-1, -1, 1, 1]) / np.tile(grid, 2), *grid) > 0.5
        )
        is_around = is_near & (share < 0.15)
        inside.append(sample_evenly(patches[share >= share.max() / 2], ROWS["inside"] // len(boxes)))
        # A box may fill its scene. Its edges then stand in for its surroundings.
        rim = patches[is_around if is_around.any() else compute_patch_coverage(expand_boxes(box, -0.05), *grid) < 1]
        around.append(sample_evenly(rim, ROWS["around"] // len(boxes)))
    anywhere = patches  # A staged scene has no unlabeled object.
    if len(boxes) == 1:
        is_background = _is_unlike_object(patches, inside[0])
        is_stored = is_background & (compute_patch_coverage(np.array(region), *grid) > 0.5)
        anywhere = patches[is_stored if is_stored.any() else is_background]
    return [*inside, *around, _scattered(anywhere, ROWS["scene"], boxes[0])]


def _is_unlike_object(patches: np.ndarray, own: np.ndarray) -> np.ndarray:
    """Return which `patches` do not lean from their mean toward `own`'s. The object may have unlabeled copies."""
    centre = patches.mean(0)
    direction = own.mean(0) - centre
    return np.einsum("nd,d->n", patches - centre, direction) <= _TWIN * np.square(direction).sum()


def _from_crops(networks: DetectorNetworks, photo: Pixels, box: np.ndarray) -> list[np.ndarray]:
    regions, flips = expand_boxes(shift_edges(box, np.array(list(_JITTERS))), MARGIN), list(_JITTERS.values())
    crops = [
        networks.packer.cut(photo, region)[:, :: -1 if flip else 1] for region, flip in zip(regions, flips, strict=True)
    ]
    boxes = normalize_boxes(regions, box)
    boxes[flips] = mirror_boxes(boxes[flips])
    patches = networks.extract_crop_descriptors(crops)
    is_outside = np.stack([compute_patch_coverage(each, CROP_GRID_SIZE, CROP_GRID_SIZE) for each in boxes]) < 0.2
    parts = networks.head.run_graph("pool", patches=patches, boxes=boxes)["parts"]
    return [*parts, _scattered(patches[is_outside], ROWS["outside"], box)]


def _at_several_sizes(photo: Pixels, box: np.ndarray, patch: int) -> tuple[Pixels, list[np.ndarray]]:
    """A scene of copies of a close-up, on the colour of its edges, and the object's box in each."""
    side, size = int(SCENE_PATCH_COUNT**0.5) * patch, np.array(photo.shape[1::-1])
    scene, boxes = np.empty((side, side, 3), np.uint8), []
    scene[:] = np.median(np.concatenate([photo[0], photo[-1], photo[:, 0], photo[:, -1]]), 0)
    for place in _PLACES:
        scale = min(
            place.patches * patch / np.sqrt(((box[2:] - box[:2]) * size).prod()), place.side * side / size.max()
        )
        width, height = np.maximum(size * scale, patch).astype(int).tolist()
        x, y = (
            int((start + place.side / 2) * side - length / 2)
            for start, length in ((place.left, width), (place.top, height))
        )
        scene[y : y + height, x : x + width] = resize(photo, width, height)[:, :: -1 if place.is_mirrored else 1]
        boxes.append(
            denormalize_boxes(
                np.array([x, y, x + width, y + height]) / side, mirror_boxes(box) if place.is_mirrored else box
            )
        )
    return scene, boxes
