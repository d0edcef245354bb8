"""python -m training.ablate: trains variants of a recipe from one shared pre-training run, and compares them."""

import json
from dataclasses import asdict
from pathlib import Path
from typing import Annotated, Literal

import typer
from rich import box
from rich.console import Console
from rich.table import Table

from tclds_rt.errors import TcldsError
from tclds_rt.files import write_atomically
from tclds_rt.terminal import run_app
from training.baselines import BASELINE_HEADS
from training.checkpoint import load_checkpoint
from training.data.episodes import DEFAULT_WAY
from training.data.layouts import Split
from training.data.samples import check_class_sizes, decode_images
from training.data.training_data import TrainingData
from training.devices import select_device
from training.options import DATA_HELP, InitOption, MaxStepsOption, OverridesOption, RecipeOption, resolve_recipe
from training.plots import plot_top_k_ablation
from training.protocol import FewShotMetrics, measure_accuracy_by_shot
from training.run import train_model
from training.run_directory import RunDirectory, find_layout_for_run
from training.seen_classes import SeenClasses
from training.variants import STUDIES, TOP_K_RATIOS

app = typer.Typer(add_completion=False)


@app.command()
def main(
    study: Annotated[Literal["k", "heads", "choices"], typer.Argument(help="The ablation study to run.")],
    data_directory: Annotated[Path, typer.Option("--data", help=DATA_HELP)],
    recipe_name: RecipeOption = "conv4",
    output_directory: Annotated[
        Path, typer.Option("--out", help="The directory for each variant's run. Studies can share it.")
    ] = Path("runs"),
    max_steps: MaxStepsOption = None,
    overrides: OverridesOption = None,
    init: InitOption = None,
    episode_count: Annotated[int, typer.Option("--episodes", min=1, help="Episodes per measurement.")] = 2_000,
) -> None:
    """Compare values of K (on val), interpretations of the paper's equations (on val), or heads (on test)."""
    if study == "k" and output_directory.resolve().is_relative_to(data_directory.resolve()):
        raise TcldsError(
            f"{output_directory} is inside {data_directory}, where k.png would be read as a training image: "
            "choose another --out"
        )
    base_recipe = resolve_recipe(recipe_name, overrides, max_steps, init)
    device = select_device()
    split: Split = "test" if study == "heads" else "val"
    data = TrainingData(data_directory, base_recipe, find_layout_for_run(data_directory, output_directory))
    seen_classes = SeenClasses.from_layout(data.layout)
    evaluation_images = data.val
    if split == "test":
        classes = data.get_test_classes(seen_classes | load_checkpoint(init).seen_classes if init else seen_classes)
        check_class_sizes(classes, base_recipe.episodes.shot)
        evaluation_images = decode_images(classes, base_recipe.model.image_size)
    if base_recipe.pretraining.steps:
        pretraining_run = RunDirectory(output_directory / "pretraining")
        pretraining_recipe = base_recipe.with_overrides(["episodes.steps=0"])
        train_model(pretraining_recipe, data, pretraining_run.path, seen_classes=seen_classes)
        init = pretraining_run.pretrained_checkpoint

    results: dict[str, dict[int, FewShotMetrics]] = {}
    shots = (1, base_recipe.episodes.shot)
    for name, variant in STUDIES[study].items():
        recipe = base_recipe.with_overrides(variant.overrides)
        model = train_model(
            recipe,
            data,
            output_directory / name,
            seen_classes=seen_classes,
            init_checkpoint=init,
            modify_model=variant.modify_model,
        )
        baseline_type = BASELINE_HEADS.get(recipe.episodes.head)
        head = baseline_type().to(device) if baseline_type else model.head
        descriptors = evaluation_images.compute_embeddings(model, device, f"Embedding {split}")
        results[name] = measure_accuracy_by_shot(head, descriptors, shots, episode_count, device)

    way = min(DEFAULT_WAY, len(evaluation_images.class_sizes))
    title = f"{recipe_name}, {way}-way, {episode_count} {split} episodes"
    _write_report(results, title, output_directory / f"{study}.json")
    if study == "k":
        plot_top_k_ablation(dict(zip(TOP_K_RATIOS, results.values(), strict=True)), title, output_directory / "k.png")
    Console().print(_build_table(results, title))


def _write_report(results: dict[str, dict[int, FewShotMetrics]], title: str, path: Path) -> None:
    records = {
        name: {f"{shot}shot": asdict(metrics) for shot, metrics in metrics_by_shot.items()}
        for name, metrics_by_shot in results.items()
    }
    write_atomically(path, json.dumps({"title": title, "results": records}, indent=2).encode())


def _build_table(results: dict[str, dict[int, FewShotMetrics]], title: str) -> Table:
    shots = list(next(iter(results.values())))
    table = Table("Variant", *(f"{shot}-shot" for shot in shots), "Mean M, %", title=title, box=box.MARKDOWN)
    for name, metrics_by_shot in results.items():
        gate_mean = metrics_by_shot[shots[-1]].gate_mean
        table.add_row(name, *map(str, metrics_by_shot.values()), "" if gate_mean is None else f"{gate_mean:.0f}")
    return table


if __name__ == "__main__":
    run_app(app)
