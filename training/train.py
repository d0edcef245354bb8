"""python -m training.train: trains a model on a directory of images, or writes a pretrained model's checkpoint."""

from pathlib import Path
from typing import Annotated

import typer

from tclds_rt.bundle.catalogue import DEFAULT
from tclds_rt.errors import TcldsError
from tclds_rt.terminal import print_message, run_app
from training.adapting.run import adapt_model, can_adapt
from training.checkpoint import load_checkpoint, save_checkpoint
from training.data.training_data import TrainingData
from training.options import DATA_HELP, InitOption, MaxStepsOption, OverridesOption, RecipeOption, resolve_recipe
from training.run import is_main_process, train_model
from training.run_directory import RunDirectory, find_layout_for_run
from training.seen_classes import SeenClasses

app = typer.Typer(add_completion=False)


@app.command()
def main(
    data_directory: Annotated[Path | None, typer.Option("--data", help=DATA_HELP)] = None,
    recipe_name: RecipeOption = DEFAULT.backbone,
    output_directory: Annotated[Path, typer.Option("--out", help="The run's output directory.")] = Path("run"),
    max_steps: MaxStepsOption = None,
    overrides: OverridesOption = None,
    init: InitOption = None,
    devices: Annotated[int, typer.Option(min=1, help="Number of GPUs, or of CPU processes, per machine.")] = 1,
    nodes: Annotated[int, typer.Option(min=1, help="Number of machines.")] = 1,
) -> None:
    """Train TCDSNet and write OUT/best.ckpt. Repeat the command to resume. Without --data, write a pretrained model."""
    recipe = resolve_recipe(recipe_name, overrides, max_steps, init)
    if data_directory is None:
        if not recipe.model.pretrained or max_steps or overrides or init:
            raise TcldsError("training requires --data: without it, only an unmodified pretrained model can be written")
        run_directory = RunDirectory(output_directory)
        with run_directory.acquire_lock({"data": None}):
            save_checkpoint(load_checkpoint(recipe.model.pretrained.name), run_directory.best_checkpoint)
            print_message(f"wrote {run_directory.best_checkpoint}")
    elif can_adapt(recipe):
        if devices * nodes > 1:
            print_message("adaptation runs in one process, so --devices and --nodes have no effect")
        if is_main_process():
            print(adapt_model(recipe, data_directory, output_directory, init))
    else:
        seen_classes = SeenClasses.from_layout(find_layout_for_run(data_directory, output_directory))
        train_model(
            recipe,
            TrainingData(data_directory, recipe),
            output_directory,
            seen_classes=seen_classes,
            init_checkpoint=init,
            devices=devices,
            nodes=nodes,
        )


if __name__ == "__main__":
    run_app(app)
