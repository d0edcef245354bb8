"""python -m training.search: train the best Conv-4 within a time budget, and report each experiment's accuracy."""

import math
from pathlib import Path
from typing import Annotated

import typer

from tclds_rt.bundle.catalogue import DEFAULT
from tclds_rt.errors import TcldsError
from tclds_rt.terminal import print_message, run_app
from training.data.training_data import TrainingData
from training.loop import TrainingPaused
from training.options import OverridesOption, resolve_recipe
from training.run_directory import find_layout_for_run
from training.search.budget import STAGE_COUNT, TimeBudget
from training.search.experiments import Experiment, build_experiments
from training.search.halving import HalvingSearch

_PAUSED_EXIT_STATUS = 75  # EX_TEMPFAIL
# Twice the quick recipe's images per step, because one process has to saturate the GPU.
_BASE_OVERRIDES = ("pretraining.batch=600", "episodes.batch=8", "validation_episodes=1000", "validate_every=2000")

app = typer.Typer(add_completion=False)


@app.command()
def main(
    data_directory: Annotated[Path, typer.Option("--data", help="One directory per class, or a few-shot data set.")],
    total_minutes: Annotated[
        float | None, typer.Option("--minutes", min=0, help="Time budget of the search, summed over all invocations.")
    ] = None,
    steps: Annotated[
        str | None,
        typer.Option(metavar="N,N,N,N", help="Step counts of pre-training and of each round, instead of --minutes."),
    ] = None,
    stop_after: Annotated[float | None, typer.Option(min=0, help="Pause after this many minutes.")] = None,
    output_directory: Annotated[Path, typer.Option("--out", help="Output directory.")] = Path("runs/search"),
    experiment_names: Annotated[
        list[str] | None, typer.Option("--lead", metavar="NAME", help="Run only these experiments and the baselines.")
    ] = None,
    teacher: Annotated[
        str, typer.Option(help="Teacher checkpoint of the `distilled` experiment, or `none` to skip it.")
    ] = DEFAULT.name,
    overrides: OverridesOption = None,
    test_episode_count: Annotated[
        int, typer.Option("--episodes", min=1, help="Number of test episodes per measurement.")
    ] = 10_000,
    max_test_images: Annotated[
        int | None, typer.Option("--photos", min=2, help="Maximum number of test images per class.")
    ] = None,
) -> None:
    """Train and compare the experiments, and write OUT/table.md and OUT/best.ckpt. Repeat the command to resume."""
    if (total_minutes is None) == (steps is None):
        raise typer.BadParameter("pass exactly one of --minutes and --steps")
    if not all(0 < limit < math.inf for limit in (total_minutes, stop_after) if limit is not None):
        raise typer.BadParameter("--minutes and --stop-after must be finite numbers greater than 0")
    step_counts = None if steps is None else _parse_step_counts(steps)
    budget = TimeBudget(60 * (total_minutes or math.inf), 60 * (stop_after or math.inf))
    base_recipe = resolve_recipe("conv4", [*_BASE_OVERRIDES, *(overrides or [])], None, None)
    if base_recipe.episodes.head != "tcds":
        raise TcldsError(
            f"episodes.head must be tcds, because each experiment sets its own head; got {base_recipe.episodes.head}"
        )
    experiments = build_experiments(base_recipe, None if teacher == "none" else teacher)
    if experiment_names:
        experiments = _filter_experiments(experiments, experiment_names)
    data = TrainingData(data_directory, base_recipe, find_layout_for_run(data_directory, output_directory))
    search = HalvingSearch(
        base_recipe,
        experiments,
        data,
        output_directory,
        budget,
        step_counts=step_counts,
        test_episode_count=test_episode_count,
        max_test_images=max_test_images,
    )
    try:
        print(search.run(), end="")
    except TrainingPaused:
        hint = " with a larger --minutes" if budget.spent_seconds >= budget.total_seconds else ""
        print_message(
            f"Paused after {budget.spent_seconds / 60:.1f} minutes in total. Repeat the command{hint} to resume"
        )
        raise typer.Exit(_PAUSED_EXIT_STATUS) from None


def _parse_step_counts(text: str) -> list[int]:
    counts = [int(field) if field.strip().isdecimal() else 0 for field in text.split(",")]
    if len(counts) != STAGE_COUNT or not all(counts):
        raise typer.BadParameter(
            f"--steps requires {STAGE_COUNT} positive integers, such as 7000,1000,2000,6000; got {text!r}"
        )
    return counts


def _filter_experiments(experiments: dict[str, Experiment], names: list[str]) -> dict[str, Experiment]:
    """Return the `experiments` that are in `names`, and the baselines."""
    if unknown_names := set(names) - experiments.keys():
        raise TcldsError(f"--lead: unknown experiment {min(unknown_names)!r}; choose from {', '.join(experiments)}")
    return {
        name: experiment for name, experiment in experiments.items() if name in names or experiment.group == "baseline"
    }


if __name__ == "__main__":
    run_app(app)
