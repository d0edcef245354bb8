"""Converts the head's outputs into calibrated probabilities and the top candidates."""

import torch
from torch import Tensor
from torch.nn.functional import pad, softplus

from tclds_rt.bundle.ranking import CANDIDATE_COUNT


def compute_log_odds(features: Tensor, coefficients: Tensor) -> Tensor:
    """Return (B, regressions) for confidence `features` (B, n). Each row of `coefficients` ends with its bias."""
    return features @ coefficients[:, :-1].T + coefficients[:, -1]


def compute_calibration_scale(probabilities: Tensor, log_odds: Tensor) -> Tensor:
    """Return the factor (B, 1) that lowers the largest of `probabilities` (B, C) to the product of the regressions.

    One minus the sum of a scaled row is the probability that the image shows none of the classes.
    """
    # Softplus keeps the resolution of small probabilities, which ONNX Runtime's sigmoid rounds to 0.
    confidence = (-softplus(-log_odds).sum(-1, keepdim=True)).exp()
    return (confidence / probabilities.amax(-1, keepdim=True)).clamp(max=1)


def calibrate_probabilities(probabilities: Tensor, features: Tensor, coefficients: Tensor) -> Tensor:
    """Return `probabilities` (B, C) scaled to allow for unknown objects, using `features` and `coefficients`."""
    return probabilities * compute_calibration_scale(probabilities, compute_log_odds(features, coefficients))


def rank_classes(
    probabilities: Tensor,
    features: Tensor,
    region_match: Tensor,
    class_mask: Tensor,
    coefficients: Tensor,
    has_patches: Tensor,
) -> Tensor:
    """Return (B, RANKING_WIDTH), in the columns that `tclds_rt.bundle.ranking` names.

    Args:
        probabilities: (B, C), as in `ScoreOutputs`.
        features: (B, n), as in `ScoreOutputs`.
        region_match: (B, m), as in `ScoreOutputs`. The first region is the full frame.
        class_mask: (C,): 1 for a class, and 0 for a background image or for padding.
        coefficients: (regressions, n + 1): the calibration coefficients.
        has_patches: (1,): 1 if the last regression predicts a view that is not empty. Otherwise the probability of an
            empty view is that of the background images.
    """
    log_odds = compute_log_odds(features, coefficients)
    scale = compute_calibration_scale(probabilities, log_odds)
    # Ranked before scaling, which may round all of them to 0.
    top = pad(probabilities * class_mask + (class_mask - 1), (0, CANDIDATE_COUNT), value=-1).topk(CANDIDATE_COUNT)
    background = scale * (probabilities * (1 - class_mask)).sum(-1, keepdim=True)
    best_match = region_match.amax(-1, keepdim=True)
    columns = [
        top.indices.float(),
        scale * top.values.clamp(min=0),
        background,
        scale * probabilities.amax(-1, keepdim=True),
        has_patches * (-log_odds[:, -1:]).sigmoid() + (1 - has_patches) * background,
        best_match,
        best_match - region_match[:, :1],
    ]
    return torch.cat(columns, -1)
