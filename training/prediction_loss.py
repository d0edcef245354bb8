"""A loss on the runtime's final prediction, which includes the patch votes, calibration and unknown samples."""

import torch
from torch import Tensor

from training.head import Head
from training.head.evidence import score_episode
from training.head.ranking import calibrate_probabilities


def compute_prediction_loss(head: Head, support: list[Tensor], queries: Tensor, labels: Tensor) -> Tensor:
    """Return the sum of the Brier scores of the calibrated and the uncalibrated probabilities of `queries`.

    `labels` (B,) has each query's class index in `support`, or a negative value for an unknown sample. The calibrated
    term trains `head` even with a single class.
    """
    outputs = score_episode(head, support, queries)
    calibrated = calibrate_probabilities(outputs.probabilities, outputs.features, head.prior)
    targets = (labels[:, None] == torch.arange(len(support))).float()
    errors = [calibrated - targets, (outputs.probabilities - targets)[labels >= 0]]
    return torch.stack([error.square().sum(-1).mean() for error in errors]).sum()
