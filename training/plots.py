"""Plots the training curves and the K ablation."""

from pathlib import Path

from matplotlib.figure import Figure

from training.protocol import FewShotMetrics
from training.run_directory import MetricsRow

_TITLES_BY_METRIC_PREFIX = {"loss": "Training loss", "val_": "Validation accuracy, %", "gate_": "Gate, %"}


def plot_training_curves(rows: list[MetricsRow], path: Path) -> None:
    """Plot the metrics in `rows` to `path`, with one row of subplots per phase. Do nothing if `rows` is empty."""
    phases = list(dict.fromkeys(row["phase"] for row in rows))
    if not phases:
        return
    figure = Figure(figsize=(12, 3.2 * len(phases)), layout="constrained")
    subplot_rows = figure.subplots(len(phases), len(_TITLES_BY_METRIC_PREFIX), squeeze=False)
    for phase, subplots in zip(phases, subplot_rows, strict=True):
        for (prefix, title), axes in zip(_TITLES_BY_METRIC_PREFIX.items(), subplots, strict=True):
            for name in (name for name in rows[0] if name.startswith(prefix)):
                points = [(row["step"], row[name]) for row in rows if row["phase"] == phase and row[name] is not None]
                if points:
                    axes.plot(*zip(*points, strict=True), ".-", label=name)
                    axes.legend()
            axes.set(title=title, xlabel=f"Step of {phase}", visible=axes.has_data())
    figure.savefig(path)


def plot_top_k_ablation(results: dict[float, dict[int, FewShotMetrics]], title: str, path: Path) -> None:
    """Plot accuracy against K to `path`, with one line per shot count. `results` is keyed by K, and then by shots."""
    figure = Figure(figsize=(6, 4), layout="constrained")
    axes = figure.subplots()
    percentages = [100 * ratio for ratio in results]
    for shot in next(iter(results.values())):
        accuracies = [metrics_by_shot[shot].accuracy for metrics_by_shot in results.values()]
        intervals = [metrics_by_shot[shot].interval for metrics_by_shot in results.values()]
        axes.errorbar(percentages, accuracies, intervals, fmt="o-", capsize=3, label=f"{shot}-shot")
    axes.set(title=title, xscale="log", xlabel="K, % of the pool", ylabel="Accuracy, %")
    axes.set_xticks(percentages, [f"{percentage:g}" for percentage in percentages])
    axes.grid(alpha=0.3)
    axes.legend()
    figure.savefig(path)
