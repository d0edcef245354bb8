"""Fits a pretrained model's temperature and calibration coefficients on episodes from a descriptor bank."""

from collections.abc import Iterable

import torch
from torch.nn.functional import one_hot

from calib.prior import Episode
from tclds_rt.terminal import track_progress
from training.head.evidence import score_episode
from training.head.object_head import ObjectHead
from training.named_models.bank import DescriptorBank
from training.named_models.episodes import sample_bank_episodes
from training.prior import convert_to_tensors, fit_confidence

_TEMPERATURE_EPISODE_COUNT = 120
_CONFIDENCE_EPISODE_COUNT = 600
_LOG_SCALE_OFFSETS = torch.linspace(-2, 2, 81)  # The search grid.


def calibrate_head(head: ObjectHead, bank: DescriptorBank) -> None:
    """Fit the temperature of `head` and then its calibration coefficients, in place, on episodes from `bank`."""

    def sample_episodes(count: int, title: str) -> Iterable[Episode]:
        return track_progress(sample_bank_episodes(bank, head.region_count, count), title, count)

    _fit_temperature(head, sample_episodes(_TEMPERATURE_EPISODE_COUNT, "Fitting temperature"))
    fit_confidence(head, sample_episodes(_CONFIDENCE_EPISODE_COUNT, "Fitting confidence"))


@torch.no_grad()
def _fit_temperature(head: ObjectHead, episodes: Iterable[Episode]) -> None:
    """Minimize the Brier score of `head` on `episodes`. A few outlier queries would dominate the cross-entropy."""
    scales = _LOG_SCALE_OFFSETS.exp()[:, None, None]
    losses = torch.zeros_like(_LOG_SCALE_OFFSETS)
    for episode in episodes:
        class_count = len(episode.support) - episode.background_count
        is_known = episode.targets >= 0
        support, queries = convert_to_tensors(episode.support[:class_count], episode.queries[is_known])
        logits = score_episode(head, support, queries).probabilities.clamp(min=1e-30).log()
        expected = one_hot(torch.from_numpy(episode.targets[is_known]), class_count)
        losses += ((logits * scales).softmax(-1) - expected).square().sum(-1).mean(-1)
    head.log_scale.add_(_LOG_SCALE_OFFSETS[losses.argmin()])
