"""The detector's two networks: one proposes boxes in a scene, and one classifies crops."""

import dataclasses
from collections.abc import Sequence
from contextlib import ExitStack

import numpy as np

from tclds_rt.backends.base import ScoreInputs
from tclds_rt.backends.factory import BackendOptions, open_backend
from tclds_rt.bundle.detector import (
    CROPS_STAGE,
    DETECTOR_DIRECTORY,
    SCENE_STAGE,
    DetectorBundle,
    DetectorNetwork,
    DetectorStage,
)
from tclds_rt.images.crops import Crops
from tclds_rt.images.frames import Frame, Pixels
from tclds_rt.recognition.lock import InferenceLock
from tclds_rt.recognition.session import InferenceSession
from tclds_rt.tasks.detection.head import DetectorHead, StageScorer

# The columns of `propose_boxes`.
PROPOSAL_CONTRAST = 0
PROPOSAL_BOX = slice(1, 5)
# The columns of `classify_regions`. The box is normalized to the region.
REGION_SIMILARITY = 0
REGION_CLASS = 1
REGION_BOX = slice(2, 6)


class DetectorNetworks:
    """An active session for each stage of `bundle`. They share `lock` with other tasks. Pixel arrays are RGB."""

    def __init__(self, bundle: DetectorBundle, options: BackendOptions, lock: InferenceLock | None = None) -> None:
        self.manifest = bundle.manifest
        self.packer = bundle.packer
        self.head = DetectorHead(bundle)
        self.sessions: dict[DetectorStage, InferenceSession[DetectorNetwork]] = {}
        self._scene_inputs = ScoreInputs({}, {})
        if options.ship_engines_to:
            options = dataclasses.replace(options, ship_engines_to=options.ship_engines_to / DETECTOR_DIRECTORY)
        with ExitStack() as stack:
            for stage in (SCENE_STAGE, CROPS_STAGE):
                session = InferenceSession(DetectorNetwork(bundle, stage), lock, log_backend=False)
                session.activate(open_backend(session.network, options, StageScorer(self.head, stage)))
                stack.callback(session.close)
                self.sessions[stage] = session
            self.close = stack.pop_all().close

    def extract_scene_descriptors(self, scene: Pixels) -> tuple[np.ndarray, tuple[int, int]]:
        """Return the descriptors (N, d) of `scene`'s patches in row-major order, and the grid's columns and rows."""
        packed, (columns, rows) = self.packer.pack_scene(scene)
        return self.sessions[SCENE_STAGE].extract_descriptors([packed])[0, 0, : columns * rows], (columns, rows)

    def extract_crop_descriptors(self, crops: Sequence[Pixels]) -> np.ndarray:
        """Return the descriptors (B, patches, d) of at most one batch of `crops`."""
        return self.sessions[CROPS_STAGE].extract_descriptors([self.packer.pack_crops(crops)])[0, : len(crops)]

    def crop_scene(self, frame: Frame) -> Crops:
        """Return all of `frame`, as `propose_boxes` and `classify_regions` take it."""
        return self.sessions[SCENE_STAGE].preprocessor.crop_frame(frame)

    def propose_boxes(self, scene: Crops, score_inputs: ScoreInputs) -> np.ndarray:
        """Return the box proposals (n, 5) in `scene`, with the PROPOSAL columns."""
        grid = [length // self.packer.patch for length in scene.size]
        scene_inputs = self._scene_inputs  # Reused, since a session loads again whenever it gets another object.
        if scene_inputs.per_class is not score_inputs.per_class or scene_inputs.shared["grid"].tolist() != grid:
            scene_inputs = self._scene_inputs = score_inputs._replace(shared={"grid": np.array(grid, np.float32)})
        return self._compute_scores(SCENE_STAGE, [scene], scene_inputs)

    def classify_regions(self, scene: Crops, regions: np.ndarray, score_inputs: ScoreInputs) -> np.ndarray:
        """Return one row (n, 6), with the REGION columns, for each of the normalized `regions` (n, 4) of `scene`."""
        if not len(regions):
            return np.empty((0, CROPS_STAGE.output_shape[1]))
        batch_size = CROPS_STAGE.window_count
        batches = (regions[start : start + batch_size] for start in range(0, len(regions), batch_size))
        inputs = [scene.select_regions(batch, self.packer.crop_size) for batch in batches]
        return self._compute_scores(CROPS_STAGE, inputs, score_inputs)[: len(regions)]

    def _compute_scores(self, stage: DetectorStage, inputs: list[Crops], score_inputs: ScoreInputs) -> np.ndarray:
        session = self.sessions[stage]
        with session.lock:
            session.set_score_inputs(score_inputs)
            return np.concatenate([outputs[0] for outputs in session.compute_scores(inputs)])
