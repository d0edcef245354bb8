"""The training loop. Lightning Fabric provides devices, mixed precision and DDP."""

import copy
import math
import time
from collections.abc import Callable
from functools import partial
from typing import Any, TypedDict

import numpy as np
import torch
from lightning.fabric import Fabric
from torch import Tensor
from torch.optim import Optimizer

from tclds_rt.errors import TcldsError
from tclds_rt.terminal import print_message, track_progress
from training.checkpoint import PRETRAINED_PREFIX, save_checkpoint
from training.data.samples import LabeledSamples
from training.model import TCDSNet
from training.objectives import EpisodicObjective, Objective, PretrainingObjective, get_descriptor_function
from training.prior import fit_prior
from training.protocol import measure_accuracy_by_shot
from training.recipe import Recipe
from training.run_directory import MetricsRow, RunDirectory

PRIOR_IMAGES_PER_CLASS = 40

_SGD_MOMENTUM = 0.9


class TrainingPaused(Exception):
    """The run stopped on request, after saving its state."""


class DivergedError(TcldsError):
    """The training loss is not finite."""


class _PausePoint(TypedDict):
    """The progress of a run that paused between two validations."""

    phase: str
    step: int
    loss: float
    """The sum of the losses since the last validation."""
    seconds: float


class Trainer:
    """Runs a recipe's phases, resuming from the run directory, and keeps the best weights in the model and on disk."""

    def __init__(
        self,
        fabric: Fabric,
        model: TCDSNet,
        recipe: Recipe,
        train_samples: LabeledSamples,
        val_samples: LabeledSamples,
        run_directory: RunDirectory,
        *,
        teacher_embeddings: Tensor | None = None,
        should_fit_prior: bool = True,
        should_pause: Callable[[], bool] | None = None,
    ) -> None:
        self._fabric = fabric
        self._model = model.to(fabric.device, memory_format=torch.channels_last)  # type: ignore[call-overload]
        self._recipe = recipe
        self._train_samples = train_samples.to(fabric.device)
        self._val_samples = val_samples.to(fabric.device)
        self._run_directory = run_directory
        self._teacher_embeddings = teacher_embeddings
        self._should_fit_prior = should_fit_prior
        self._should_pause = should_pause
        # The contents of resume.pt: "rows" of metrics, the "best" model weights, the latest "weights" with the
        # "optimiser" and "precision" states, and a `_PausePoint` in "paused".
        self._state: dict[str, Any] = run_directory.load_state() or {"rows": [], "best": None}

    @property
    def metrics_rows(self) -> list[MetricsRow]:
        """One row for each validation so far."""
        return self._state["rows"]

    def fit(self) -> None:
        """Run the remaining steps of both phases, and load the best weights into the model."""
        for create_objective in (PretrainingObjective, partial(EpisodicObjective, teacher=self._teacher_embeddings)):
            torch.manual_seed(self._recipe.seed)
            objective = create_objective(self._model, self._recipe, self._train_samples).to(self._fabric.device)
            if objective.phase.steps:
                self._run_phase(objective)
        if self._fabric.is_global_zero:
            self._model.load_state_dict(self._state["best"] or {}, strict=False)
            self._model.head.load_state_dict(self._save_best_checkpoint().head.state_dict())
        self._model.eval()

    def _save_best_checkpoint(self) -> TCDSNet:
        """Save and return the model. Its prior is fitted on every save, because the run may stop at any time."""
        model = self._model
        if self._should_fit_prior:
            model = copy_with_fitted_prior(model, self._recipe, self._val_samples, self._fabric.device)
        save_checkpoint(model, self._run_directory.best_checkpoint)
        return model

    def _run_phase(self, objective: Objective) -> None:
        step_count = objective.phase.steps
        save_points = [*self.metrics_rows, *filter(None, [self._state.get("paused")])]
        completed_steps = max((point["step"] for point in save_points if point["phase"] == objective.name), default=0)
        optimizer = _create_optimizer(objective)
        if save_points and save_points[-1]["phase"] == objective.name:
            self._restore_state(objective, optimizer)
            self._print_status(f"{objective.name}: {completed_steps} of {step_count} steps are already complete")
        elif not completed_steps and self._recipe.model.pretrained:
            # The initial weights compete too, so that adaptation never lowers the validation accuracy.
            self._validate_and_save(objective, optimizer, step=0, loss=None, seconds=0)
        if completed_steps == step_count:
            return
        wrapped_objective, optimizer = self._fabric.setup(objective, optimizer)
        interval = self._recipe.validate_every
        for start in range(completed_steps - completed_steps % interval, step_count, interval):
            steps = range(max(start, completed_steps), min(start + interval, step_count))
            loss_sum, seconds = self._run_steps(objective, wrapped_objective, optimizer, steps)
            mean_loss = loss_sum / (steps.stop - start)
            if not math.isfinite(mean_loss):
                raise DivergedError(f"the loss diverged before step {steps.stop}: lower {objective.name}.rate")
            self._validate_and_save(objective, optimizer, steps.stop, mean_loss, seconds)

    def _run_steps(
        self, objective: Objective, wrapped_objective: torch.nn.Module, optimizer: Optimizer, steps: range
    ) -> tuple[float, float]:
        """Train for `steps`, and return the sum of the losses and the seconds since the last validation."""
        fabric = self._fabric
        phase = objective.phase
        before_pause = self._state.pop("paused", {"loss": 0.0, "seconds": 0.0})
        loss_sum = torch.tensor(before_pause["loss"], device=fabric.device)
        start_time = time.perf_counter() - before_pause["seconds"]
        generator = torch.Generator(fabric.device)
        objective.train(not self._recipe.frozen)  # A frozen backbone also keeps its batch norm statistics.
        description = f"{objective.name} {steps.start}-{steps.stop} of {phase.steps}"
        for step in track_progress(steps, description) if fabric.is_global_zero else steps:
            if self._should_pause and self._should_pause():
                self._state["paused"] = _PausePoint(
                    phase=objective.name, step=step, loss=float(loss_sum), seconds=time.perf_counter() - start_time
                )
                self._save_state(objective, optimizer)
                raise TrainingPaused
            # Each step has its own seed, so resuming needs no saved random state.
            entropy = (self._recipe.seed, fabric.global_rank, isinstance(objective, EpisodicObjective), step)
            generator.manual_seed(int(np.random.SeedSequence(entropy).generate_state(1)[0]))
            for group in optimizer.param_groups:
                group["lr"] = group["factor"] * phase.compute_learning_rate(step)
            objective.set_progress(step / phase.steps)
            loss = wrapped_objective(generator)
            fabric.backward(loss)
            optimizer.step()
            optimizer.zero_grad()
            loss_sum += loss.detach()
        return float(fabric.all_reduce(loss_sum)), time.perf_counter() - start_time  # type: ignore[arg-type]

    def _validate_and_save(
        self, objective: Objective, optimizer: Optimizer, step: int, loss: float | None, seconds: float
    ) -> None:
        if self._fabric.is_global_zero:
            metrics = {"seconds": round(seconds, 2), "loss": loss} | self._compute_validation_metrics(objective)
            row = {"phase": objective.name, "step": step} | metrics
            if isinstance(objective, PretrainingObjective):
                if step == objective.phase.steps:
                    save_checkpoint(self._model, self._run_directory.pretrained_checkpoint)
            elif self._is_best_of_phase(row):
                self._state["best"] = _copy_weights(self._model)
                self._save_best_checkpoint()
            self.metrics_rows.append(row)
            self._run_directory.save_metrics(self.metrics_rows)
            self._save_state(objective, optimizer)
            summary = ", ".join(f"{name} {value:.2f}" for name, value in metrics.items() if value is not None)
            self._print_status(f"{objective.name} {step}/{objective.phase.steps}: {summary}")
        self._fabric.barrier()

    def _is_best_of_phase(self, row: MetricsRow) -> bool:
        earlier_rows = (earlier for earlier in self.metrics_rows if earlier["phase"] == row["phase"])
        return all(_sum_validation_accuracies(row) > _sum_validation_accuracies(earlier) for earlier in earlier_rows)

    def _save_state(self, objective: Objective, optimizer: Optimizer) -> None:
        self._state |= {
            "weights": _copy_weights(objective),
            "optimiser": optimizer.state_dict(),
            "precision": self._fabric.strategy.precision.state_dict(),
        }
        self._run_directory.save_state(self._state)

    def _restore_state(self, objective: Objective, optimizer: Optimizer) -> None:
        objective.load_state_dict(self._state["weights"], strict=False)
        optimizer.load_state_dict(self._state["optimiser"])
        self._fabric.strategy.precision.load_state_dict(self._state["precision"])

    def _compute_validation_metrics(self, objective: Objective) -> MetricsRow:
        recipe = self._recipe
        device = self._fabric.device
        descriptors = self._val_samples.compute_embeddings(get_descriptor_function(self._model.eval(), recipe), device)
        shots = (1, recipe.episodes.shot)
        results = measure_accuracy_by_shot(
            objective.get_scorer(), descriptors, shots, recipe.validation_episodes, device
        )
        row: MetricsRow = {f"val_{shot}shot": metrics.accuracy for shot, metrics in results.items()}
        recipe_metrics = results[recipe.episodes.shot]
        return row | {"gate_mean": recipe_metrics.gate_mean, "gate_open": recipe_metrics.gate_open}

    def _print_status(self, message: str) -> None:
        if self._fabric.is_global_zero:
            print_message(f"{self._run_directory.path}: {message}")


def copy_with_fitted_prior(
    model: TCDSNet, recipe: Recipe, val_samples: LabeledSamples, device: torch.device
) -> TCDSNet:
    """Return an exportable CPU copy of `model`, with its prior fitted to `val_samples` embedded on `device`.

    The weights of `model` are unchanged, so its training under `recipe` can continue.
    """
    embed = get_descriptor_function(model.eval(), recipe)
    descriptors = val_samples.limit_per_class(PRIOR_IMAGES_PER_CLASS).compute_embeddings(embed, device)
    fitted_model = copy.deepcopy(model).cpu()
    fit_prior(fitted_model, descriptors.items.cpu().float(), descriptors.labels.cpu())
    return fitted_model


def _sum_validation_accuracies(row: MetricsRow) -> float:
    return sum(value for name, value in row.items() if name.startswith("val_"))


def _copy_weights(module: torch.nn.Module) -> dict[str, Tensor]:
    """Return a CPU copy of the state of `module`, without the published weights."""
    weights = module.state_dict().items()
    return {name: tensor.to("cpu", copy=True) for name, tensor in weights if PRETRAINED_PREFIX not in name}


def _create_optimizer(objective: Objective) -> Optimizer:
    """Return the optimizer for `objective`. Each parameter group's "factor" multiplies the learning rate."""
    phase = objective.phase
    parameters_by_kind: dict[tuple[bool, bool], list[Tensor]] = {}
    for name, parameter in objective.named_parameters():
        if parameter.requires_grad:
            is_in_head = "head" in name.split(".")
            is_matrix = parameter.ndim > 1
            parameters_by_kind.setdefault((is_in_head, is_matrix), []).append(parameter)
    groups = [
        {
            "params": parameters,
            "factor": phase.head_rate_factor if is_in_head else 1,
            "weight_decay": phase.weight_decay if is_matrix else 0,
        }
        for (is_in_head, is_matrix), parameters in parameters_by_kind.items()
    ]
    if phase.optimiser == "sgd":
        return torch.optim.SGD(groups, momentum=_SGD_MOMENTUM, nesterov=True)
    return torch.optim.AdamW(groups, fused=objective.samples.class_sizes.is_cuda)
