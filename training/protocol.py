"""Measures few-shot accuracy over random episodes of precomputed descriptors."""

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass

import torch
from pydantic import Field
from torch import Tensor

from tclds_rt.terminal import track_progress
from training.data.episodes import DEFAULT_WAY, EpisodeSampler, EpisodeShape
from training.data.samples import LabeledSamples

Scorer = Callable[[Tensor, Tensor], tuple[Tensor, Tensor | None]]
"""Maps support (E, C, P, m, d) and queries (E, B, m, d) to logits (E, B, C), and gate (E, B, m, 1 or C) or None."""

_SAMPLING_BATCH_SIZE = 200  # Fixed, so that a seed gives the same episodes for every model and device.
_MAX_BATCH_ELEMENTS = {"cuda": 2**28, "cpu": 2**22}
_OPEN_GATE_THRESHOLD = 0.5
_Z_SCORE_95 = 1.96


class EvaluationProtocol(EpisodeShape):
    """The shape, number and seed of the episodes to evaluate on."""

    episodes: int = Field(default=10_000, ge=1)
    """The number of episodes per repeat."""
    repeats: int = Field(default=5, ge=1)
    seed: int = Field(default=0, ge=0)


@dataclass(frozen=True)
class FewShotMetrics:
    """The result of an evaluation, in percent. The field names are JSON keys."""

    accuracy: float
    interval: float
    """The half-width of the 95% confidence interval, over the episodes of all repeats."""
    repeat_accuracies: list[float]
    gate_mean: float | None
    """The mean gate weight M, or None for a head without a gate."""
    gate_open: float | None
    """The percentage of query descriptors with M above 0.5."""

    def __str__(self) -> str:
        return f"{self.accuracy:.2f} ± {self.interval:.2f}"


def measure_accuracy_by_shot(
    scorer: Scorer, descriptors: LabeledSamples, shots: Iterable[int], episode_count: int, device: torch.device
) -> dict[int, FewShotMetrics]:
    """Return `measure_accuracy` over `episode_count` episodes for each of `shots`, at up to `DEFAULT_WAY` ways."""
    way = min(DEFAULT_WAY, len(descriptors.class_sizes))
    results = {}
    for shot in sorted(set(shots)):
        protocol = EvaluationProtocol(way=way, shot=shot, episodes=episode_count, repeats=1)
        results[shot] = measure_accuracy(scorer, descriptors, protocol, device)
    return results


@torch.no_grad()
def measure_accuracy(
    scorer: Scorer,
    descriptors: LabeledSamples,
    protocol: EvaluationProtocol,
    device: torch.device,
    description: str = "",
) -> FewShotMetrics:
    """Return the accuracy of `scorer` on `device`, over the episodes of `descriptors` that `protocol` defines.

    A `description` shows a progress bar.
    """
    sampler = EpisodeSampler(descriptors.class_sizes.cpu(), protocol)
    generator = torch.Generator().manual_seed(protocol.seed)
    episode_count = protocol.episodes * protocol.repeats
    elements_per_episode = protocol.way * (protocol.shot + protocol.queries) * descriptors.items[0].numel()
    batch_size = max(1, _MAX_BATCH_ELEMENTS[device.type] // elements_per_episode)
    targets = protocol.create_targets(device)
    batch_accuracies = []
    gate_statistics = []
    starts = range(0, episode_count, _SAMPLING_BATCH_SIZE)
    for start in track_progress(starts, description) if description else starts:
        episodes = sampler.sample_episodes(_SAMPLING_BATCH_SIZE, generator)[: episode_count - start].to(device)
        for batch in episodes.split(batch_size):
            support_indices, query_indices = protocol.split_support_and_queries(batch)
            support = descriptors.gather_items(support_indices).float()
            queries = descriptors.gather_items(query_indices).float()
            logits, gate = scorer(support, queries)
            batch_accuracies.append((logits.argmax(-1) == targets).double().mean(-1))
            if gate is not None:
                weights = gate.flatten(1)
                open_fraction = (weights > _OPEN_GATE_THRESHOLD).float().mean(1)
                gate_statistics.append(torch.stack([weights.mean(1), open_fraction], 1))
    accuracies = 100 * torch.cat(batch_accuracies)
    gate_mean, gate_open = (100 * torch.cat(gate_statistics).mean(0)).tolist() if gate_statistics else (None, None)
    return FewShotMetrics(
        accuracy=accuracies.mean().item(),
        interval=_Z_SCORE_95 * accuracies.std(correction=0).item() / math.sqrt(episode_count),
        repeat_accuracies=accuracies.view(protocol.repeats, -1).mean(1).tolist(),
        gate_mean=gate_mean,
        gate_open=gate_open,
    )
