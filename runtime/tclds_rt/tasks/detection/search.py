"""Turns a frame's box proposals into detections: refinement in crops, suppression and calibration."""

import math
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from tclds_rt.images.boxes import Box
from tclds_rt.images.frames import Frame
from tclds_rt.images.patches import CROP_BATCH_SIZE
from tclds_rt.recognition.confidence import sigmoid
from tclds_rt.tasks.detection.examples import MARGIN
from tclds_rt.tasks.detection.geometry import apply_nms, compute_iou, denormalize_boxes, expand_boxes
from tclds_rt.tasks.detection.networks import (
    PROPOSAL_BOX,
    PROPOSAL_CONTRAST,
    REGION_BOX,
    REGION_CLASS,
    REGION_SIMILARITY,
    DetectorNetworks,
)
from tclds_rt.tasks.detection.prototypes import DetectorPrototypes
from tclds_rt.tasks.detection.result import Detection


@dataclass(frozen=True)
class SearchConfig:
    """The settings of the search. The detector's calibration coefficients are fitted with these values."""

    min_contrast: float = 0.05
    """Weaker proposals are discarded."""
    strong_contrast: float = 0.35
    """Every stronger proposal gets a crop. The others only fill the last batch."""
    proposal_max_iou: float = 0.55
    extra_margin: float = 0.065
    """Added on each side of a crop, as a fraction of the box, since proposals miss thin parts."""
    contrast_weight: float = 0.3
    """Of a proposal's contrast in the score. The crop's similarity has a weight of 1."""
    refine_min_score: float = 0.3
    refine_below_iou: float = 0.75
    """A box that overlaps its proposal less than this gets a second crop."""
    refine_max_iou: float = 0.5
    final_max_iou: float = 0.4
    final_max_containment: float = 0.85
    """The maximum intersection over the smaller area of two detections."""


_CONFIG = SearchConfig()


class Candidates(NamedTuple):
    """Parallel arrays with one element for each possible object."""

    boxes: np.ndarray
    class_indices: np.ndarray
    similarities: np.ndarray
    contrasts: np.ndarray

    @property
    def scores(self) -> np.ndarray:
        return self.similarities + _CONFIG.contrast_weight * self.contrasts

    def select_rows(self, indices: list[int] | np.ndarray) -> "Candidates":
        return Candidates(*(values[indices] for values in self))

    def compute_features(self, prototypes: DetectorPrototypes) -> np.ndarray:
        """Return the confidence features (n, 3): the score, 1 / the class's examples, and 1 / the class count."""
        inverse_class_count = np.full(len(self.boxes), 1 / len(prototypes.names))
        return np.stack([self.scores, 1 / prototypes.example_counts[self.class_indices], inverse_class_count], -1)


def detect_objects(
    networks: DetectorNetworks, prototypes: DetectorPrototypes, frame: Frame, threshold: float
) -> list[Detection]:
    """Return the detections in `frame` whose confidence reaches `threshold`, most confident first."""
    candidates = find_candidates(networks, prototypes, frame)
    *weights, bias = networks.manifest.prior
    confidences = sigmoid(candidates.compute_features(prototypes) @ np.array(weights) + bias)
    return [
        Detection(
            prototypes.names[candidates.class_indices[index]],
            float(confidences[index]),
            Box(*candidates.boxes[index].tolist()),
        )
        for index in np.argsort(-confidences, kind="stable")
        if confidences[index] >= threshold
    ]


def find_candidates(networks: DetectorNetworks, prototypes: DetectorPrototypes, frame: Frame) -> Candidates:
    """Return one candidate for each possible object in `frame`, whatever its score."""
    scene = networks.crop_scene(frame)

    def classify_boxes(boxes: np.ndarray, contrasts: np.ndarray) -> Candidates:
        regions = expand_boxes(boxes, MARGIN + _CONFIG.extra_margin)
        outputs = networks.classify_regions(scene, regions, prototypes.crops)
        refined_boxes = denormalize_boxes(regions, outputs[:, REGION_BOX]).clip(0, 1)
        return Candidates(refined_boxes, outputs[:, REGION_CLASS].astype(int), outputs[:, REGION_SIMILARITY], contrasts)

    proposals = _select_proposals(networks.propose_boxes(scene, prototypes.scene).astype(float))
    first = classify_boxes(proposals[:, PROPOSAL_BOX], proposals[:, PROPOSAL_CONTRAST])

    proposal_ious, _ = compute_iou(first.boxes, proposals[:, PROPOSAL_BOX])
    needs_refinement = (proposal_ious < _CONFIG.refine_below_iou) & (first.scores > _CONFIG.refine_min_score)
    distinct_indices = apply_nms(first.boxes, first.scores, _CONFIG.refine_max_iou)
    refined_indices = [index for index in distinct_indices if needs_refinement[index]][:CROP_BATCH_SIZE]
    second = classify_boxes(first.boxes[refined_indices], first.contrasts[refined_indices])

    merged = Candidates(*map(np.concatenate, zip(first, second, strict=True)))
    has_area = (merged.boxes[:, 2:] > merged.boxes[:, :2]).all(-1)
    merged = merged.select_rows(np.flatnonzero(has_area))
    kept_indices = apply_nms(merged.boxes, merged.scores, _CONFIG.final_max_iou, _CONFIG.final_max_containment)
    return merged.select_rows(kept_indices)


def _select_proposals(proposals: np.ndarray) -> np.ndarray:
    """Return the distinct `proposals`, best first, that fill as many batches as the strong ones need."""
    proposals = proposals[proposals[:, PROPOSAL_CONTRAST] > _CONFIG.min_contrast]
    kept_indices = apply_nms(proposals[:, PROPOSAL_BOX], proposals[:, PROPOSAL_CONTRAST], _CONFIG.proposal_max_iou)
    proposals = proposals[kept_indices]
    strong_count = (proposals[:, PROPOSAL_CONTRAST] > _CONFIG.strong_contrast).sum()
    batch_count = max(1, math.ceil(strong_count / CROP_BATCH_SIZE))
    return proposals[: batch_count * CROP_BATCH_SIZE]
