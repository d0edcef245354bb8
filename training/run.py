"""Runs one training job, from a recipe and its data to a checkpoint."""

import hashlib
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from pathlib import Path
from typing import Any

import torch
from lightning.fabric.utilities.rank_zero import rank_zero_only

from tclds_rt.errors import TcldsError
from tclds_rt.terminal import print_message
from training.checkpoint import load_checkpoint
from training.data.samples import LabeledSamples
from training.data.training_data import TrainingData
from training.devices import launch_fabric
from training.head import Head
from training.loop import PRIOR_IMAGES_PER_CLASS, Trainer
from training.model import TCDSNet
from training.plots import plot_training_curves
from training.prior import has_fitted_prior, transfer_confidence
from training.recipe import Recipe
from training.run_directory import RunDirectory
from training.seen_classes import SeenClasses


def train_model(
    recipe: Recipe,
    data: TrainingData,
    output_directory: Path,
    *,
    seen_classes: SeenClasses | None = None,
    init_checkpoint: Path | None = None,
    modify_model: Callable[[TCDSNet], None] | None = None,
    devices: int = 1,
    nodes: int = 1,
    should_fit_prior: bool = True,
    should_pause: Callable[[], bool] | None = None,
) -> TCDSNet:
    """Start or resume a training run.

    Args:
        recipe: The model and the training schedule.
        data: The decoded train and val images.
        output_directory: The directory for checkpoints, metrics and the state to resume from.
        seen_classes: The train and val classes of `data`, to record in the checkpoint.
        init_checkpoint: A checkpoint to start from instead of pre-training.
        modify_model: A function that replaces a part of the model, for an ablation.
        devices: The number of GPUs or CPU processes per machine.
        nodes: The number of machines.
        should_fit_prior: Whether to fit the calibration, which takes seconds of CPU time. Without it, the run produces
            only a backbone.
        should_pause: Called before each step of a single-process run. If it returns True, the run saves its state and
            raises `TrainingPaused`.

    Returns:
        The model with the best validation accuracy.
    """
    teacher_checkpoint = (recipe.episodes.teacher or init_checkpoint) if recipe.episodes.distillation else None
    if recipe.episodes.distillation and not teacher_checkpoint:
        raise TcldsError("episodes.distillation requires a teacher: set episodes.teacher, or pass --init")
    model, reference_head = create_initial_model(recipe, init_checkpoint)
    model.seen_classes |= seen_classes or SeenClasses()
    if init_checkpoint:
        recipe = recipe.with_overrides(["pretraining.steps=0"])
    if modify_model:
        modify_model(model)
    trains_model_head = should_fit_prior and modify_model is None and recipe.episodes.head == "tcds"
    run_directory = RunDirectory(output_directory, trains_model_head)
    settings = build_run_settings(recipe, data.digest, init_checkpoint, devices * nodes)
    with run_directory.acquire_lock(settings) if is_main_process() else nullcontext():
        fabric = launch_fabric(devices, nodes)
        splits = data.extract_features(model, fabric.device) if recipe.frozen else (data.train, data.val)
        if reference_head:
            recalibrate_head(model, reference_head, splits, fabric.device)
        teacher_embeddings = None
        if teacher_checkpoint:
            teacher = data.get_teacher_outputs(teacher_checkpoint, fabric.device)
            teacher_embeddings = teacher.embeddings
            model.seen_classes |= teacher.seen_classes
        trainer = Trainer(
            fabric,
            model,
            recipe,
            *splits,
            run_directory,
            teacher_embeddings=teacher_embeddings,
            should_fit_prior=should_fit_prior,
            should_pause=should_pause,
        )
        trainer.fit()
        if fabric.is_global_zero:
            plot_training_curves(trainer.metrics_rows, run_directory.curves_path)
            print_message(f"wrote {run_directory.best_checkpoint}")
        fabric.barrier()
    return model


def is_main_process() -> bool:
    """Return whether this process has global rank 0. The result is valid before Fabric is launched."""
    return rank_zero_only.rank == 0  # type: ignore[attr-defined]


def build_run_settings(
    recipe: Recipe, data_digest: str, init_checkpoint: Path | None, process_count: int = 1
) -> dict[str, Any]:
    """Return the contents of run.json, which identify a run by all of these arguments."""
    init_digest = init_checkpoint and hashlib.sha256(init_checkpoint.read_bytes()).hexdigest()[:16]
    # The default `region_weight` is omitted, so that runs from releases without this field can resume.
    excluded_fields = {"model": {"region_weight"}} if recipe.model.region_weight == 1 else None
    settings = recipe.model_dump(exclude=excluded_fields)
    return settings | {"data": data_digest, "init": init_digest, "processes": process_count}


def recalibrate_head(
    model: TCDSNet, reference_head: Head, features: Sequence[LabeledSamples], device: torch.device
) -> None:
    """Fit the logit scale and the calibration of `model` to match `reference_head`, and move `model` to the CPU.

    `features` has the backbone features of each split, whose descriptors are computed on `device`.
    """
    model.to(device)

    def compute_descriptors(items: torch.Tensor) -> torch.Tensor:
        return model.compute_descriptors(items.float())

    splits = [
        split.limit_per_class(PRIOR_IMAGES_PER_CLASS).compute_embeddings(compute_descriptors, device)
        for split in features
    ]
    descriptors = LabeledSamples(
        torch.cat([split.items.cpu() for split in splits]), torch.cat([split.class_sizes for split in splits])
    )
    transfer_confidence(reference_head, model.cpu(), descriptors.items.float(), descriptors.labels)


def create_initial_model(recipe: Recipe, init_checkpoint: Path | None) -> tuple[TCDSNet, Head | None]:
    """Return the model that `recipe` starts from, with the weights of `init_checkpoint` or of its pretrained model.

    Also return the reference head for `recalibrate_head`, if the model is pretrained and its own head is uncalibrated.
    """
    config = recipe.model
    pretrained = config.pretrained
    source_checkpoint = init_checkpoint or (pretrained.name if pretrained else None)
    source = load_checkpoint(source_checkpoint) if source_checkpoint else None
    torch.manual_seed(recipe.seed)
    if source is None:
        return TCDSNet(config), None
    if (source.config.backbone, source.config.image_size) != (config.backbone, config.image_size):
        raise TcldsError(
            f"{source_checkpoint} is {source.config.backbone} at {source.config.image_size} px, "
            f"but the recipe trains {config.backbone} at {config.image_size} px"
        )
    if config.patches and config.region_weight == 1:  # An adapted model keeps its fitted weight.
        config = config.model_copy(update={"region_weight": source.config.region_weight})
    model = source
    if source.config != config:
        model = TCDSNet(config)
        # A source without patches lacks the patch projection, so it comes from the pretrained model.
        if pretrained and config.patches and not source.config.patches:
            model.backbone.load_state_dict(load_checkpoint(pretrained.name).backbone.state_dict())
        model.backbone.load_state_dict(source.backbone.state_dict(), strict=False)
        model.seen_classes = source.seen_classes
        model.head.background.copy_(source.head.background)
    if not pretrained or has_fitted_prior(model):
        return model, None
    is_source_usable = has_fitted_prior(source) and (source.config.patches or not config.patches)
    return model, (source if is_source_usable else load_checkpoint(pretrained.name)).head
