"""Formats a search's results as Markdown."""

from collections.abc import Mapping
from typing import get_args

from training.search.experiments import Experiment, Group
from training.search.state import ExperimentResult, SearchState


def format_table(state: SearchState, experiments: Mapping[str, Experiment], shots: list[int], title: str) -> str:
    """Return a document named `title` with one table per group of `experiments`, and their accuracy at `shots`."""
    accuracy_columns = [f"{split} {shot}-shot" for split in ("Val", "Test") for shot in shots]
    header = ["Experiment", "Steps", *accuracy_columns, "Margin over baselines", "Deployable"]
    baselines = [state.standings[name] for name, experiment in experiments.items() if experiment.group == "baseline"]
    steps = ",".join(map(str, state.steps))
    lines = [f"# {title}", "", f"{state.seconds / 60:.1f} minutes on {', '.join(state.devices)}. Steps: {steps}."]
    for group in get_args(Group):
        rows = [
            _format_row(name, experiment, state, shots, baselines)
            for name, experiment in experiments.items()
            if experiment.group == group
        ]
        if rows:
            lines += ["", f"## {group.capitalize()}", ""]
            lines += [f"| {' | '.join(row)} |" for row in (header, ["---"] * len(header), *rows)]
    return "\n".join(lines) + "\n"


def _format_row(
    name: str, experiment: Experiment, state: SearchState, shots: list[int], baselines: list[ExperimentResult]
) -> list[str]:
    result = state.standings[name]
    accuracy_cells = [str(metrics.get(shot, "")) for metrics in (result.val, result.test) for shot in shots]
    margins = []
    if experiment.group != "baseline" and result.test and baselines and all(baseline.test for baseline in baselines):
        margins = [
            result.test[shot].accuracy - max(baseline.test[shot].accuracy for baseline in baselines) for shot in shots
        ]
    file_names = [f"`{file_name}`" for file_name, source in state.checkpoints.items() if source == name]
    return [
        f"{name} (diverged in round {result.rounds + 1})" if result.diverged else name,
        str(sum(state.steps[1 : 1 + result.rounds])),
        *accuracy_cells,
        " / ".join(f"{margin:+.2f}" for margin in margins),
        ": ".join(["yes", *file_names]) if experiment.is_deployable else "no: a bundle has no best-match head",
    ]
