"""Defines the search's experiments, and selects those that advance after a round."""

import math
from collections.abc import Mapping
from typing import Literal, NamedTuple

from training.baselines import BestMatchHead
from training.model import TCDSNet
from training.recipe import Recipe

Group = Literal["baseline", "faithful", "improved", "outside data"]
Accuracies = Mapping[str, Mapping[int, float]]
"""Keyed by experiment name, then by shot count."""

_MAX_MERGED_EPISODES = 4  # `more-ways` merges up to this many episodes of a batch into one.


class Experiment(NamedTuple):
    group: Group
    recipe: Recipe
    uses_best_match: bool = False

    @property
    def is_deployable(self) -> bool:
        """Whether it can be exported. A bundle has one prototype per class, and a best match needs every descriptor."""
        return not self.uses_best_match

    def modify_model(self, model: TCDSNet) -> None:
        """Replace the head of `model` with this experiment's head, keeping its weights."""
        if self.uses_best_match:
            head = BestMatchHead(model.config, model.backbone.width)
            head.load_state_dict(model.head.state_dict())
            model.head = head


def build_experiments(base_recipe: Recipe, teacher: str | None) -> dict[str, Experiment]:
    """Return the variants of `base_recipe` by name. Only with a `teacher` checkpoint is there a `distilled` one.

    All have the same number of images per step, so their budgets are equal and they share one compiled graph.
    """
    shape = base_recipe.episodes
    one_shot = ("episodes.shot=1", f"episodes.queries={shape.shot + shape.queries - 1}")
    merged_count = math.gcd(shape.batch, _MAX_MERGED_EPISODES)
    more_ways = (f"episodes.way={shape.way * merged_count}", f"episodes.batch={shape.batch // merged_count}")

    def build_variant(group: Group, *overrides: str, uses_best_match: bool = False) -> Experiment:
        if uses_best_match:
            overrides += ("model.ridge=null",)
        return Experiment(group, base_recipe.with_overrides(list(overrides)), uses_best_match)

    experiments = {
        "no-selection": build_variant("baseline", "model.keep=1"),
        "dn4": build_variant("baseline", "model.keep=1", "model.gate=none", uses_best_match=True),
        "tcds": build_variant("faithful"),
        "one-shot": build_variant("faithful", *one_shot),
        "more-ways": build_variant("faithful", *more_ways),
        "annealed-k": build_variant("faithful", "model.keep=0.02", "episodes.annealing=0.5"),
        "soft-selection": build_variant("improved", "model.keep=0.3", "model.ridge=null", "episodes.softness=1"),
        "whitened": build_variant("improved", "model.ridge=1"),
        "self-distilled": build_variant("improved", "episodes.distillation=1"),
        "best-match": build_variant("improved", uses_best_match=True),
        "best-match-k30": build_variant("improved", "model.keep=0.3", uses_best_match=True),
        "best-match-one-shot": build_variant("improved", *one_shot, uses_best_match=True),
    }
    if teacher:
        experiments["distilled"] = build_variant(
            "outside data", "episodes.distillation=1", f"episodes.teacher={teacher}"
        )
    return experiments


def rank_experiments(accuracies: Accuracies) -> list[str]:
    """Return the names in `accuracies`, in descending order of their mean accuracy over the shot counts."""
    return sorted(accuracies, key=lambda name: -sum(accuracies[name].values()))


def select_survivors(experiments: Mapping[str, Experiment], accuracies: Accuracies) -> list[str]:
    """Return the names in `accuracies` that advance: the better half of the faithful and improved `experiments`.

    The best of each group and the best at each shot count always advance, even if that is more than half. So do the
    baselines and the outside-data experiment, because the table needs their results at the full budget.
    """
    candidates = [name for name in rank_experiments(accuracies) if experiments[name].group in ("faithful", "improved")]
    winners = set({experiments[name].group: name for name in reversed(candidates)}.values())
    for shot in accuracies[candidates[0]] if candidates else ():
        winners.add(max((accuracies[name][shot], -rank, name) for rank, name in enumerate(candidates))[-1])
    others = [name for name in candidates if name not in winners]
    eliminated = others[max(0, len(candidates) // 2 - len(winners)) :]
    return [name for name in accuracies if name not in eliminated]
