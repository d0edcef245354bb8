import pytest

from tclds_rt.errors import TcldsError
from training.options import resolve_recipe
from training.presets import RECIPES
from training.recipe import EpisodicConfig


def test_paper_conv4_learning_rate_decays_tenfold_every_ten_epochs():
    phase = RECIPES["conv4-mini-5shot"].episodes
    rates = [phase.compute_learning_rate(epoch * phase.steps // 30) for epoch in (0, 9, 10, 19, 20, 29)]
    assert rates == pytest.approx([1e-3, 1e-3, 1e-4, 1e-4, 1e-5, 1e-5])


def test_cosine_schedule_warms_up_and_ends_near_zero():
    rates = [EpisodicConfig(steps=200, rate=1).compute_learning_rate(step) for step in range(200)]
    assert 0 < rates[0] < rates[5] < rates[9] == max(rates)
    assert 0 < rates[-1] < 1e-3


@pytest.mark.parametrize("max_steps", [1, 2, 50])
@pytest.mark.parametrize("name", ["conv4", "resnet12-cub-1shot", "dinov2"])
def test_max_steps_preserves_phases(name, max_steps):
    recipe = RECIPES[name].with_max_steps(max_steps)
    assert recipe.pretraining.steps + recipe.episodes.steps == max_steps
    assert recipe.episodes.steps > 0
    assert bool(recipe.pretraining.steps) == (max_steps > 1 and not recipe.frozen)


def test_overrides_set_recipe_fields():
    recipe = resolve_recipe("conv4", ["model.gate=none", "episodes.rate=2e-2", "seed=3"], None, None)
    assert (recipe.model.gate, recipe.episodes.rate, recipe.seed) == ("none", 0.02, 3)


@pytest.mark.parametrize(
    ("name", "override", "message"),
    [
        ("conv5", "seed=1", "unknown recipe or backbone 'conv5': choose from conv4"),
        ("conv4", "episodes.lr=1", "episodes.lr=1: expected NAME=VALUE.*episodes.rate"),
        ("conv4", "seed", "seed: expected NAME=VALUE"),
        ("conv4", "model.keep=30", "model.keep=30: .*less than or equal to 1"),
        ("conv4", "training_photos=5", "^training_photos and validation_photos must be greater than episodes.shot"),
        ("conv4-refit", "seed=1", "requires trained weights: pass --init"),
        ("dinov2", "pretraining.steps=5", "already pre-trained"),
    ],
)
def test_invalid_recipe_error_names_cause(name, override, message):
    with pytest.raises(TcldsError, match=message):
        resolve_recipe(name, [override], None, None)


@pytest.mark.parametrize(
    ("name", "field", "value"),
    [("conv4-protonet", "annealing", 1), ("dinov2", "softness", 1), ("conv4", "teacher", "small")],
)
def test_ineffective_override_is_rejected(name, field, value):
    with pytest.raises(TcldsError, match=f"episodes.{field}.* require"):
        RECIPES[name].with_overrides([f"episodes.{field}={value}"])
