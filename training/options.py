"""The command-line options that the training commands share."""

from pathlib import Path
from typing import Annotated

import typer

from tclds_rt.errors import TcldsError
from training.presets import RECIPES
from training.recipe import Recipe

DATA_HELP = "A directory with one subdirectory per class, or a few-shot data set."

RecipeOption = Annotated[
    str, typer.Option("--recipe", "--backbone", metavar="NAME", help=f"One of {', '.join(RECIPES)}.")
]
OverridesOption = Annotated[
    list[str] | None, typer.Option("--set", metavar="NAME=VALUE", help="Override a recipe field, as in model.keep=0.1.")
]
MaxStepsOption = Annotated[int | None, typer.Option(min=1, help="Scale the schedule down to this many steps in total.")]
InitOption = Annotated[Path | None, typer.Option(help="Start from this checkpoint instead of pre-training.")]


def resolve_recipe(
    name: str, overrides: list[str] | None, max_steps: int | None, init_checkpoint: Path | None
) -> Recipe:
    """Return the recipe `name` with `overrides` and `max_steps` applied. An `init_checkpoint` disables pre-training."""
    if name not in RECIPES:
        raise TcldsError(f"unknown recipe or backbone {name!r}: choose from {', '.join(RECIPES)}")
    recipe = RECIPES[name].with_overrides([*(overrides or []), *(["pretraining.steps=0"] if init_checkpoint else [])])
    if recipe.model.pretrained:
        if recipe.pretraining.steps or not recipe.frozen:
            raise TcldsError(f"{name} is already pre-trained, so it requires pretraining.steps=0 and frozen=true")
    elif recipe.frozen and not init_checkpoint:
        raise TcldsError(
            f"the recipe {name} freezes the backbone, so it requires trained weights: pass --init CHECKPOINT"
        )
    return recipe.with_max_steps(max_steps) if max_steps else recipe
