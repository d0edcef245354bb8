"""Successive halving: shared pre-training, rounds that eliminate experiments on validation, and one final test."""

import tempfile
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path

import torch

from tclds_rt.errors import TcldsError
from tclds_rt.files import write_atomically
from tclds_rt.terminal import print_message
from training.checkpoint import load_checkpoint, save_checkpoint
from training.data.samples import LabeledSamples, check_class_sizes, decode_images, limit_images_per_class
from training.data.training_data import TrainingData
from training.devices import launch_fabric
from training.loop import DivergedError, TrainingPaused, copy_with_fitted_prior
from training.model import TCDSNet
from training.protocol import FewShotMetrics, measure_accuracy_by_shot
from training.recipe import Recipe
from training.run import train_model
from training.run_directory import RunDirectory
from training.search.budget import STAGE_COUNT, TimeBudget, TrainingCost, plan_step_count
from training.search.experiments import Experiment, rank_experiments, select_survivors
from training.search.state import ExperimentResult, SearchState
from training.search.table import format_table
from training.seen_classes import SeenClasses

_ROUND_COUNT = STAGE_COUNT - 1
_PRETRAINING = "pretraining"
_PROFILING_STEPS = {"cuda": 25, "cpu": 2}
_SAVE_INTERVAL_SECONDS = 5  # Periodic saves let the time of a killed process count against the budget.
_LOG_RESOLUTION_SECONDS = 0.01
_TEST_WAY = 5
_GROUPS_BY_CHECKPOINT = {
    "best.ckpt": ("baseline", "faithful", "improved"),
    "best-outside-data.ckpt": ("outside data",),
}


class HalvingSearch:
    """A resumable search over `experiments`, which share one pre-training with `base_recipe`.

    `step_counts`, for pre-training and each round, replace the counts planned from `budget`. The final test has
    `test_episode_count` episodes, from at most `max_test_images` images per class.
    """

    def __init__(
        self,
        base_recipe: Recipe,
        experiments: dict[str, Experiment],
        data: TrainingData,
        output_directory: Path,
        budget: TimeBudget,
        *,
        step_counts: Sequence[int] | None = None,
        test_episode_count: int = 10_000,
        max_test_images: int | None = None,
    ) -> None:
        self._base_recipe = base_recipe
        self._experiments = experiments
        self._data = data
        self._directory = RunDirectory(output_directory)
        self._budget = budget
        self._step_counts = step_counts and list(step_counts)
        self._test_episode_count = test_episode_count
        self._max_test_images = max_test_images
        self._device = launch_fabric().device
        self._shots = sorted({1, base_recipe.episodes.shot})
        self._seen_classes = excluded_classes = SeenClasses.from_layout(data.layout)
        for teacher in filter(None, (experiment.recipe.episodes.teacher for experiment in experiments.values())):
            excluded_classes |= data.get_teacher_outputs(teacher, self._device).seen_classes
        self._test_classes = limit_images_per_class(data.get_test_classes(excluded_classes), max_test_images)
        check_class_sizes(self._test_classes, base_recipe.episodes.shot)
        self._is_compiled = False
        self._state = SearchState(standings={name: ExperimentResult() for name in experiments})

    def run(self) -> str:
        """Run or resume the search, and return the Markdown results.

        Raises:
            TrainingPaused: The budget is exhausted. The partial results have been written.
        """
        with self._directory.acquire_lock(self._build_settings()):
            if saved_state := self._directory.load_state():
                self._state = SearchState.model_validate_json(saved_state["record"])
            self._budget.previous_seconds = self._state.seconds
            if self._is_finished():
                return self._write_results()
            if (startup_seconds := self._budget.elapsed_seconds) >= self._budget.invocation_seconds:
                raise TcldsError(f"start-up took {startup_seconds / 60:.1f} minutes: increase --stop-after")
            self._state.start_up = self._state.start_up or startup_seconds
            device_name = torch.cuda.get_device_name() if self._device.type == "cuda" else "a CPU"
            self._state.devices = list(dict.fromkeys([*self._state.devices, device_name]))
            try:
                self._run_pretraining()
                for round_number in range(1, _ROUND_COUNT + 1):
                    self._run_round(round_number)
                self._test_finalists()
            finally:
                self._save_state()
                table = self._write_results()
        return table

    def _build_settings(self) -> dict[str, object]:
        """Return the contents of run.json, which must match for a search to resume."""
        return {
            "data": self._data.digest,
            "steps": self._step_counts,
            "episodes": self._test_episode_count,
            "photos": self._max_test_images,
            "recipe": self._base_recipe.model_dump(),
            "lead names": list(self._experiments),
            "leads": {name: experiment.recipe.model_dump() for name, experiment in self._experiments.items()},
        }

    def _run_pretraining(self) -> None:
        if not self._state.pretrained:
            run_directory = self._get_run_directory(_PRETRAINING, 0)
            self._plan_stage(0, [_PRETRAINING])
            self._train_experiment(_PRETRAINING, 0, self._state.steps[0], run_directory.path)
            self._state.pretrained = True
            self._save_state()
            run_directory.delete_state()

    def _run_round(self, round_number: int) -> None:
        state = self._state
        if not state.entrants:
            state.entrants.append(list(self._experiments))
        elif len(state.entrants) < round_number:
            state.entrants.append(select_survivors(self._experiments, self._get_accuracies(round_number - 1)))
        names = state.entrants[round_number - 1]
        self._plan_stage(round_number, names)
        for name in names:
            result = state.standings[name]
            if result.rounds >= round_number or result.diverged:
                continue
            run_directory = self._get_run_directory(name, round_number)
            try:
                model = self._train_experiment(name, round_number, state.steps[round_number], run_directory.path)
            except DivergedError as error:
                print_message(f"{name} is eliminated: {error}")
                result.diverged = True
            else:
                result.val = self._evaluate_model(model, self._data.val, self._base_recipe.validation_episodes)
                result.rounds = round_number
                if name in state.costs and self._is_compiled:  # A full run gives a better estimate than profiling.
                    state.costs[name].step = min(_read_step_seconds(run_directory))
            self._is_compiled = True
            self._save_state()
            run_directory.delete_state()
        if state.published < round_number:
            self._write_best_checkpoints(round_number)

    def _train_experiment(
        self, name: str, stage: int, step_count: int, output_directory: Path, *overrides: str
    ) -> TCDSNet:
        """Train the experiment `name` for `step_count` steps from its previous stage, and return the model.

        Each `stage` has a new seed, and a complete schedule so that experiments are ranked at a low learning rate.
        """
        self._pause_if_exhausted()
        if name == _PRETRAINING:
            experiment = Experiment("baseline", self._base_recipe)
            init_checkpoint = None
            step_overrides = [f"pretraining.steps={step_count}", "episodes.steps=0"]
        else:
            experiment = self._experiments[name]
            init_checkpoint = self._get_checkpoint_path(name, stage - 1)
            step_overrides = ["pretraining.steps=0", f"episodes.steps={step_count}"]
        seed = self._base_recipe.seed * STAGE_COUNT + stage
        return train_model(
            experiment.recipe.with_overrides([*step_overrides, f"seed={seed}", *overrides]),
            self._data,
            output_directory,
            seen_classes=self._seen_classes,
            init_checkpoint=init_checkpoint,
            modify_model=experiment.modify_model,
            should_fit_prior=False,
            should_pause=self._poll_budget,
        )

    def _plan_stage(self, stage: int, names: list[str]) -> None:
        """Store the step count of `stage` once, so that all of `names` get the same, even across invocations."""
        state = self._state
        if len(state.steps) > stage:
            return
        if not names:
            raise TcldsError("every experiment has diverged: lower episodes.rate")
        if self._step_counts:
            step_count = self._step_counts[stage]
        else:
            costs = [state.costs.get(name) or self._profile_experiment(name, stage) for name in names]
            usable_seconds = self._budget.compute_usable_seconds(state.start_up)
            test_cost_ratio = self._test_episode_count / self._base_recipe.validation_episodes
            step_count = plan_step_count(
                stage, usable_seconds, costs, self._base_recipe.validate_every, test_cost_ratio
            )
            if step_count < 1:
                raise TcldsError("the remaining time is too short to train: repeat the command with a larger --minutes")
        if stage:
            print_message(f"Round {stage}: {step_count} steps each for {', '.join(names)}")
        else:
            print_message(f"Pre-training: {step_count} steps")
        state.steps.append(step_count)
        self._save_state()

    def _profile_experiment(self, name: str, stage: int) -> TrainingCost:
        """Store and return the cost of `name`, from two short validation intervals. The first includes compilation."""
        step_count = _PROFILING_STEPS[self._device.type]
        start_seconds = self._budget.elapsed_seconds
        with tempfile.TemporaryDirectory() as directory:
            self._train_experiment(name, stage, 2 * step_count, Path(directory), f"validate_every={step_count}")
            cold_seconds, warm_seconds = _read_step_seconds(RunDirectory(Path(directory)))
        if name == _PRETRAINING:
            self._state.start_up += max(0, cold_seconds - warm_seconds) * step_count
        overhead_seconds = self._budget.elapsed_seconds - start_seconds - (cold_seconds + warm_seconds) * step_count
        self._state.costs[name] = TrainingCost(step=warm_seconds, validation=max(0, overhead_seconds) / 2)
        return self._state.costs[name]

    def _write_best_checkpoints(self, round_number: int) -> None:
        """Write the best deployable models of `round_number`, so that an unfinished search also produces a model."""
        accuracies = self._get_accuracies(round_number)
        ranking = [name for name in rank_experiments(accuracies) if self._experiments[name].is_deployable]
        for file_name, groups in _GROUPS_BY_CHECKPOINT.items():
            if best_name := next((name for name in ranking if self._experiments[name].group in groups), None):
                model = load_checkpoint(self._get_checkpoint_path(best_name, round_number)).to(self._device)
                model = copy_with_fitted_prior(model, self._base_recipe, self._data.val, self._device)
                save_checkpoint(model, self._directory.path / file_name)
                self._state.checkpoints[file_name] = best_name
        self._state.published = round_number
        self._save_state()
        self._write_results()

    def _test_finalists(self) -> None:
        for name in self._get_accuracies(_ROUND_COUNT):
            result = self._state.standings[name]
            if not result.test:
                self._pause_if_exhausted()
                model = load_checkpoint(self._get_checkpoint_path(name, _ROUND_COUNT))
                self._experiments[name].modify_model(model)
                result.test = self._evaluate_model(model, self._test_images, self._test_episode_count)
                self._save_state()

    @cached_property
    def _test_images(self) -> LabeledSamples:
        return decode_images(self._test_classes, self._base_recipe.model.image_size)

    def _evaluate_model(self, model: TCDSNet, images: LabeledSamples, episode_count: int) -> dict[int, FewShotMetrics]:
        descriptors = images.compute_embeddings(model.to(self._device).eval(), self._device)
        return measure_accuracy_by_shot(model.head, descriptors, self._shots, episode_count, self._device)

    def _get_accuracies(self, round_number: int) -> dict[str, dict[int, float]]:
        """Return the validation accuracies of the experiments whose last completed round is `round_number`."""
        results = self._state.standings
        return {name: result.validation_accuracies for name, result in results.items() if result.rounds == round_number}

    def _is_finished(self) -> bool:
        is_tested = all(self._state.standings[name].test for name in self._get_accuracies(_ROUND_COUNT))
        return self._state.published == _ROUND_COUNT and is_tested

    def _get_run_directory(self, name: str, stage: int) -> RunDirectory:
        relative_path = f"round-{stage}/{name}" if stage else _PRETRAINING
        return RunDirectory(self._directory.path / relative_path, trains_model_head=False)

    def _get_checkpoint_path(self, name: str, stage: int) -> Path:
        run_directory = self._get_run_directory(name, stage)
        return run_directory.best_checkpoint if stage else run_directory.pretrained_checkpoint

    def _poll_budget(self) -> bool:
        """Save the spent time periodically, and return whether the budget is exhausted."""
        if self._budget.spent_seconds > self._state.seconds + _SAVE_INTERVAL_SECONDS:
            self._save_state()
        return self._budget.is_exhausted()

    def _pause_if_exhausted(self) -> None:
        if self._poll_budget():
            raise TrainingPaused

    def _save_state(self) -> None:
        self._state.seconds = self._budget.spent_seconds
        self._directory.save_state({"record": self._state.model_dump_json()})

    def _write_results(self) -> str:
        """Write table.md and results.json, and return the table."""
        way = min(_TEST_WAY, len(self._test_classes))
        title = f"{self._base_recipe.model.backbone}, {way}-way, {self._test_episode_count} test episodes"
        if not self._is_finished():
            title += " (unfinished)"
        table = format_table(self._state, self._experiments, self._shots, title)
        write_atomically(self._directory.path / "table.md", table.encode())
        write_atomically(self._directory.path / "results.json", self._state.model_dump_json(indent=2).encode())
        return table


def _read_step_seconds(run_directory: RunDirectory) -> list[float]:
    """Return the seconds per step in each validation interval of the finished run in `run_directory`."""
    rows = (run_directory.load_state() or {})["rows"]
    start_steps = [0, *(row["step"] for row in rows)]
    return [
        (row["seconds"] + _LOG_RESOLUTION_SECONDS) / (row["step"] - start_step)
        for row, start_step in zip(rows, start_steps, strict=False)
    ]
