"""Runs adaptation: trains a trial model, validates it on held-out images and, if it is better, trains on all data."""

import shutil
from contextlib import closing
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch

from tclds_rt.images.layouts import PathsByClass
from tclds_rt.images.reading import load_image
from tclds_rt.terminal import print_message, track_progress
from training.adapting.calibration import calibrate_model
from training.adapting.feature_cache import FeatureCache
from training.adapting.holdout import HoldoutSplit, create_holdout_split
from training.adapting.transformation import train_transformation
from training.adapting.validation import Query, QueryOutcomes, Validator
from training.checkpoint import save_checkpoint
from training.data.layouts import Layout
from training.data.samples import LabeledSamples
from training.model import TCDSNet
from training.plots import plot_training_curves
from training.prior import generate_empty_frames
from training.recipe import Recipe
from training.run import build_run_settings, create_initial_model, recalibrate_head
from training.run_directory import MetricsRow, RunDirectory, find_layout_for_run
from training.seen_classes import SeenClasses

_VALIDATION_EMPTY_FRAME_COUNT = 8
_TRAINING_EMPTY_FRAME_COUNT = 24


class AdaptationResult(NamedTuple):
    """A finished run's state file stores these fields in this order."""

    query_count: int = 0
    """The number of held-out images."""
    initial_accuracy: float = 0
    """On the held-out images, in percent."""
    trial_accuracy: float = 0
    is_adapted: bool = False

    def __str__(self) -> str:
        if not self.query_count:
            return "accuracy not measured, and the model is unchanged: too few images to hold any out, so add more"
        final_accuracy = self.trial_accuracy if self.is_adapted else self.initial_accuracy
        note = "" if self.is_adapted else " (adaptation was not significantly better, so the model is unchanged)"
        return (
            f"accuracy on {self.query_count} held-out images: "
            f"{self.initial_accuracy:.1f}% before, {final_accuracy:.1f}% after{note}"
        )


def can_adapt(recipe: Recipe) -> bool:
    """Return whether `adapt_model` supports `recipe`. Other recipes train in `training.run`, on full views."""
    return recipe.model.patches and recipe.episodes.head == "tcds" and not recipe.episodes.distillation


def adapt_model(
    recipe: Recipe, data_directory: Path, output_directory: Path, init_checkpoint: Path | None = None
) -> AdaptationResult:
    """Adapt the model of `recipe`, or `init_checkpoint`, to `data_directory`, and write it to `output_directory`.

    An interrupted run reuses its cached features, and a finished one returns its stored result.
    """
    split = create_holdout_split(data_directory, find_layout_for_run(data_directory, output_directory), recipe)
    run_directory = RunDirectory(output_directory)
    data_digest = split.compute_digest(recipe.model.image_size)
    initial_model, previous_head = create_initial_model(recipe, init_checkpoint)
    with run_directory.acquire_lock(build_run_settings(recipe, data_digest, init_checkpoint)):
        if run_directory.best_checkpoint.exists() and (state := run_directory.load_state()):
            return AdaptationResult(*state["verdict"])
        print_message(f"{data_directory}: {split}")
        with closing(FeatureCache(initial_model.eval(), run_directory.feature_cache_directory)) as feature_cache:
            if previous_head:
                features = _load_features(feature_cache, split.all_images)
                recalibrate_head(initial_model, previous_head, [features], torch.device("cpu"))
            model, result, rows = _train_and_validate(initial_model, recipe, split, feature_cache)
        if result.is_adapted:
            model.seen_classes |= SeenClasses.from_layout(Layout({"train": split.all_images, "val": {}}))
        save_checkpoint(model, run_directory.best_checkpoint)
        if rows:
            run_directory.save_metrics(rows)
            plot_training_curves(rows, run_directory.curves_path)
        run_directory.save_state({"verdict": tuple(result)})
        shutil.rmtree(run_directory.feature_cache_directory)
        print_message(f"wrote {run_directory.best_checkpoint}")
    return result


def _train_and_validate(
    initial_model: TCDSNet, recipe: Recipe, split: HoldoutSplit, feature_cache: FeatureCache
) -> tuple[TCDSNet, AdaptationResult, list[MetricsRow]]:
    """Return the adapted model, or `initial_model` if that is no worse, with the result and the training losses."""
    validator = Validator(feature_cache, split)
    if not any(split.queries.values()):
        return initial_model, AdaptationResult(), []

    # Synthetic empty frames are the only images that certainly show none of the classes.
    empty_frame_count = _VALIDATION_EMPTY_FRAME_COUNT + _TRAINING_EMPTY_FRAME_COUNT
    empty_frames = generate_empty_frames(feature_cache.image_size, empty_frame_count).astype(np.uint8)
    validation_frames, training_frames = np.split(empty_frames, [_VALIDATION_EMPTY_FRAME_COUNT])

    def train_on_images(classes: PathsByClass, phase_name: str) -> tuple[TCDSNet, list[MetricsRow]]:
        features = _load_features(feature_cache, classes)
        empty_features = feature_cache.get_features(training_frames)
        return train_transformation(initial_model, recipe, features, empty_features, phase_name)

    # Two-fold cross-validation: a head that is calibrated on one fold is evaluated on the other.
    folds = [fold for fold in (validator.queries[::2], validator.queries[1::2]) if fold]
    initial_outcomes = QueryOutcomes.concatenate(validator.evaluate_model(initial_model, fold) for fold in folds)
    result = AdaptationResult(len(validator.queries), 100 * float(initial_outcomes.all_classes.mean()))
    if not recipe.episodes.steps:
        return initial_model, result, []
    trial_model, trial_rows = train_on_images(split.trial_images, "trial")

    def calibrate_trial(queries: list[Query]) -> TCDSNet:
        if not split.has_held_out_classes:  # Training classes are too well separated to represent unknown objects.
            return trial_model
        pool = validator.build_episode_pool(trial_model, queries)
        return calibrate_model(trial_model, pool, recipe.validation_episodes)

    trial_outcomes = QueryOutcomes.concatenate(
        validator.evaluate_model(calibrate_trial(other_fold), fold)
        for fold, other_fold in zip(folds, folds[::-1], strict=True)
    )
    _print_comparison(initial_outcomes, trial_outcomes)
    result = result._replace(trial_accuracy=100 * float(trial_outcomes.all_classes.mean()))
    if not trial_outcomes.is_better_than(initial_outcomes):
        return initial_model, result, trial_rows

    final_model, final_rows = train_on_images(split.all_images, "all the data")
    # The head comes from the trial model, because no image is held out from the final one.
    calibrated_model = calibrate_trial(validator.queries)
    calibrated_model.head.background = final_model.head.background
    final_model.config = calibrated_model.config
    final_model.head = calibrated_model.head
    false_positive_count = validator.count_false_positives(final_model, validation_frames)
    if false_positive_count > validator.count_false_positives(initial_model, validation_frames):
        print_message("the adapted model is discarded, because it labeled more empty frames than the initial model")
        return initial_model, result, trial_rows
    return final_model, result._replace(is_adapted=True), trial_rows + final_rows


def _load_features(feature_cache: FeatureCache, classes: PathsByClass) -> LabeledSamples:
    all_paths = track_progress([path for paths in classes.values() for path in paths], "Extracting features")
    features = feature_cache.get_features(load_image(path, feature_cache.image_size) for path in all_paths)
    return LabeledSamples(features, torch.tensor([len(paths) for paths in classes.values()]))


def _print_comparison(initial: QueryOutcomes, trial: QueryOutcomes) -> None:
    for gallery, before, after in (
        ("all classes", initial.all_classes, trial.all_classes),
        ("one image per class", initial.one_shot, trial.one_shot),
        ("half of the classes", initial.half_classes, trial.half_classes),
    ):
        print_message(
            f"trial accuracy with {gallery} enrolled: {100 * before.mean():.1f}% -> {100 * after.mean():.1f}%"
        )
    print_message(f"trial top-1 hits in those galleries: {initial.top1_counts.sum()} -> {trial.top1_counts.sum()}")
