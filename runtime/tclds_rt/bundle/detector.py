"""A detector's graphs. Its single backbone runs at two static shapes: on a full scene, and on crops of the scene."""

import hashlib
from typing import NamedTuple

import numpy as np

from tclds_rt.bundle.manifest import DetectorManifest
from tclds_rt.bundle.reading import REFERENCE_FILE, SCORE_FILE, DamagedBundleError, GraphDirectory, Network
from tclds_rt.bundle.token_shape import set_token_shape
from tclds_rt.images.frames import Pixels
from tclds_rt.images.patches import (
    CROP_BATCH_SIZE,
    CROP_GRID_SIZE,
    MAX_GRID_SIZE,
    SCENE_PATCH_COUNT,
    Packer,
    PatchPreprocessor,
)

DETECTOR_DIRECTORY = "finder"  # The subdirectory of an exported bundle.


class DetectorStage(NamedTuple):
    """The static shapes of one pass of the detector."""

    name: str
    """The stem of the score graph's file name."""
    window_count: int
    """The number of images in one input. Attention is restricted to each window."""
    patch_count: int
    """The number of patches in each window."""
    output_shape: tuple[int, int]
    """The shape of the score graph's output: one row for each proposal or crop."""


SCENE_STAGE = DetectorStage("scene", window_count=1, patch_count=SCENE_PATCH_COUNT, output_shape=(48, 5))
CROPS_STAGE = DetectorStage(
    "crops", window_count=CROP_BATCH_SIZE, patch_count=CROP_GRID_SIZE**2, output_shape=(CROP_BATCH_SIZE, 6)
)


class DetectorBundle(GraphDirectory):
    """The directory of a detector's graphs."""

    manifest: DetectorManifest
    manifest_type = DetectorManifest

    @property
    def packer(self) -> Packer:
        return Packer(self.manifest.patch, self.manifest.position_grid)


class DetectorNetwork(Network):
    """One stage of a detector, presented under the file names that back ends expect."""

    supports_batching = False
    manifest_type = DetectorManifest

    def __init__(self, detector: DetectorBundle, stage: DetectorStage) -> None:
        self.directory = detector.directory
        self.manifest = detector.manifest
        self.stage = stage
        self._detector = detector

    @property
    def input_shape(self) -> tuple[int, ...]:
        return self.stage.window_count, self.stage.patch_count, self._detector.packer.patch_bytes

    @property
    def descriptor_shape(self) -> tuple[int, ...]:
        return self.stage.window_count, self.stage.patch_count, self.manifest.descriptor_width

    @property
    def output_shape(self) -> tuple[int, ...]:
        return self.stage.output_shape

    @property
    def preprocessor(self) -> PatchPreprocessor:
        packer = self._detector.packer
        size = packer.patch * (MAX_GRID_SIZE if self.stage == SCENE_STAGE else CROP_GRID_SIZE)
        return PatchPreprocessor(size, self.stage.window_count, packer=packer, patch_count=self.stage.patch_count)

    def load_reference(self) -> tuple[np.ndarray, np.ndarray, int]:
        arrays = self._detector.read_arrays(REFERENCE_FILE)
        expected = arrays[self.stage.name]
        pixels = build_reference_input(arrays["photo"], self._detector.packer, self.stage)
        return pixels[None], expected[None], self.stage.window_count * self.stage.patch_count // len(expected)

    def get_sha256(self, name: str) -> str:
        stored_sha256 = self._detector.get_sha256(self._get_stored_name(name))
        return hashlib.sha256(f"{stored_sha256} {self.stage.name}".encode()).hexdigest()

    def read(self, name: str) -> bytes:
        content = self._detector.read(self._get_stored_name(name))
        if not name.startswith("backbone"):
            return content
        try:
            return set_token_shape(content, self.stage.window_count, self.stage.patch_count)
        except LookupError as error:
            raise DamagedBundleError(self.directory, f"{name} is not an ONNX model") from error

    def _get_stored_name(self, name: str) -> str:
        return f"{self.stage.name}.onnx" if name == SCORE_FILE else name


def build_reference_input(image: Pixels, packer: Packer, stage: DetectorStage) -> np.ndarray:
    """Return the self-check input of `stage`, packed by `packer` from a square `image` of twice the crop size.

    The image is tiled and never resized, because resizing differs between releases of OpenCV.
    """
    quadrants = [quadrant for half in np.vsplit(image, 2) for quadrant in np.hsplit(half, 2)]
    if stage == CROPS_STAGE:
        return packer.pack_crops([*quadrants, *(quadrant[::-1] for quadrant in quadrants)])
    return packer.pack_aligned_scene(np.vstack([np.hstack([image, image[:, ::-1]]), np.hstack([image[::-1], ~image])]))
