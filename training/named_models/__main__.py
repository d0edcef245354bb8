"""python -m training.named_models: fit a pretrained model's projection, background, temperature and calibration."""

from pathlib import Path
from typing import Annotated

import torch
import typer

from tclds_rt.bundle.catalogue import DEFAULT
from tclds_rt.terminal import print_message, run_app
from training.checkpoint import get_checkpoint_path, load_checkpoint, save_checkpoint
from training.config import create_model_config
from training.head.object_head import ObjectHead
from training.model import TCDSNet
from training.named_models.bank import get_bank_path, load_or_build_bank, load_shuffled_training_classes
from training.named_models.fitting import calibrate_head
from training.named_models.options import DataOption, ModelOption, get_pretrained_model
from training.named_models.projection import fit_projection
from training.named_models.scenarios import CATEGORIES, CLEAN_QUERY_COUNT

app = typer.Typer(add_completion=False)


@app.command()
def main(
    data_directory: DataOption,
    model_name: ModelOption = DEFAULT.name,
    cache_directory: Annotated[Path, typer.Option("--cache", help="Directory of the descriptor cache.")] = Path("run"),
    projection_only: Annotated[
        bool, typer.Option("--projection", help="Create a new checkpoint, and fit only the patch projection.")
    ] = False,
) -> None:
    """Fit a pretrained model's checkpoint.

    The graphs contain the projection, so for a new model run with --projection, export, and run again without it.
    """
    pretrained_model = get_pretrained_model(model_name)
    classes = load_shuffled_training_classes(data_directory)
    if projection_only:
        model = TCDSNet(create_model_config(pretrained_model.backbone)).eval()
        fit_projection(model, classes)
        get_bank_path(model_name, cache_directory).unlink(missing_ok=True)
    else:
        model = load_checkpoint(model_name)
        bank = load_or_build_bank(model_name, classes, cache_directory)
        assert isinstance(model.head, ObjectHead)
        clean_regions = bank[f"{CATEGORIES}.0.queries"][:, :CLEAN_QUERY_COUNT, : model.head.region_count]
        model.head.background.copy_(torch.from_numpy(clean_regions).float().mean((0, 1, 2)))
        calibrate_head(model.head, bank)
    checkpoint_path = get_checkpoint_path(pretrained_model)
    save_checkpoint(model, checkpoint_path)
    print_message(f"Wrote {checkpoint_path}. Now run: python -m export.templates {model_name}")


if __name__ == "__main__":
    run_app(app)
