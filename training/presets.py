"""The named recipes."""

from typing import Literal

from tclds_rt.bundle.catalogue import MODELS_BY_BACKBONE
from training.config import create_model_config
from training.recipe import EpisodicConfig, PretrainingConfig, Recipe

# The paper's K for (1-shot, 5-shot). It has none for tieredImageNet, which uses miniImageNet's.
_PAPER_TOP_K_RATIOS: dict[str, dict[str, tuple[float, float]]] = {
    "conv4": {"mini": (0.05, 0.02), "tiered": (0.05, 0.02), "cub": (0.10, 0.10)},
    "resnet12": {"mini": (0.05, 0.02), "tiered": (0.05, 0.02), "cub": (0.10, 0.25)},
}
# The paper does not describe pre-training. These step counts are 100 epochs of each training split.
_PRETRAINING_STEPS = {"mini": 30_000, "tiered": 350_000, "cub": 4_600}
# The paper counts episodic training in epochs, but does not define their length.
_CONV4_EPOCH_STEPS = 20_000
_RESNET12_EPOCH_STEPS = 2_000


def _create_resnet_pretraining(steps: int) -> PretrainingConfig:
    return PretrainingConfig(steps=steps, batch=128, optimiser="sgd", rate=0.1, weight_decay=5e-4)


def _create_paper_recipe(backbone: str, dataset: str, shot: int, top_k_ratio: float) -> Recipe:
    """Return the paper's schedule for `backbone` on `dataset`, with `shot` and `top_k_ratio`."""
    model = create_model_config(backbone, keep=top_k_ratio)
    if backbone == "conv4":
        episodes = EpisodicConfig(steps=30 * _CONV4_EPOCH_STEPS, shot=shot, rate=1e-3, decays=2)
        return Recipe(model=model, episodes=episodes, validate_every=5_000)
    episodes = EpisodicConfig(
        steps=40 * _RESNET12_EPOCH_STEPS, shot=shot, optimiser="sgd", rate=5e-4, weight_decay=5e-4, decays=3
    )
    pretraining = _create_resnet_pretraining(_PRETRAINING_STEPS[dataset])
    return Recipe(model=model, pretraining=pretraining, episodes=episodes, validate_every=2_000)


def _create_quick_conv4_recipe(head: Literal["tcds", "protonet"]) -> Recipe:
    return Recipe(
        model=create_model_config("conv4", keep=0.75),
        pretraining=PretrainingConfig(steps=7_000, rate=4e-3, weight_decay=0.05),
        episodes=EpisodicConfig(
            head=head, steps=3_000, batch=4, queries=10, rate=2e-3, head_rate_factor=3, weight_decay=0.05
        ),
        validate_every=1_000,
        compile=True,
    )


def _create_adaptation_recipe(backbone: str) -> Recipe:
    return Recipe(
        model=create_model_config(backbone),
        episodes=EpisodicConfig(steps=200, way=32, shot=1, queries=1, rate=1e-3, weight_decay=0.1),
        validate_every=50,
        validation_episodes=60,
        validation_photos=20,
        training_photos=30,
        frozen=True,
    )


RECIPES: dict[str, Recipe] = {
    "conv4": _create_quick_conv4_recipe("tcds"),
    "conv4-protonet": _create_quick_conv4_recipe("protonet"),
    "conv4-refit": Recipe(
        model=create_model_config("conv4", keep=0.9, gate="none", ridge=8, prior_classes=20),
        episodes=EpisodicConfig(steps=200, batch=2, queries=10, rate=1e-5, head_rate_factor=3_000),
        training_photos=50,
        frozen=True,
    ),
    "resnet12": Recipe(
        model=create_model_config("resnet12", keep=0.3),
        pretraining=_create_resnet_pretraining(3_000),
        episodes=EpisodicConfig(steps=300, optimiser="sgd", rate=5e-4, head_rate_factor=100, weight_decay=5e-4),
    ),
    **{name: _create_adaptation_recipe(name) for name in MODELS_BY_BACKBONE},
} | {
    f"{backbone}-{dataset}-{shot}shot": _create_paper_recipe(backbone, dataset, shot, ratio)
    for backbone, ratios_by_dataset in _PAPER_TOP_K_RATIOS.items()
    for dataset, ratios in ratios_by_dataset.items()
    for shot, ratio in zip((1, 5), ratios, strict=True)
}
"""The recipes by name. A backbone's name selects its quick recipe."""
