import csv
import json
import subprocess
import sys
import time

import numpy as np
import pytest
import torch
from typer.testing import CliRunner

from export import build_engine
from tclds_rt.errors import TcldsError
from tclds_rt.images.reading import load_image
from tclds_rt.recognition.task import DEFAULT_THRESHOLD
from training.checkpoint import load_checkpoint
from training.data.training_data import TrainingData
from training.head.evidence import score_episode
from training.head.ranking import calibrate_probabilities
from training.presets import RECIPES
from training.prior import has_fitted_prior
from training.run import train_model
from training.run_directory import RunDirectory

pytestmark = pytest.mark.slow


def build_train_command(dataset, output_directory, overrides, *extra_options):
    options = [f"--data={dataset}", "--backbone=conv4", f"--out={output_directory}"]
    options += [f"--set={override}" for override in overrides]
    return [sys.executable, "-m", "training.train", *options, *extra_options]


def read_metrics(output_directory):
    """Return the rows of metrics.csv in `output_directory`, without their durations."""
    lines = (output_directory / "metrics.csv").read_text().splitlines()
    return [row | {"seconds": None} for row in csv.DictReader(lines)]


def load_last_weights(output_directory):
    return RunDirectory(output_directory).load_state()["weights"]


@pytest.fixture(scope="module")
def recipe(tiny_overrides):
    return RECIPES["conv4"].with_overrides(tiny_overrides)


@pytest.fixture(scope="module")
def training_data(stripes_dataset, recipe):
    return TrainingData(stripes_dataset, recipe)


@pytest.fixture(scope="module")
def completed_run(tmp_path_factory, recipe, training_data):
    """The output directory of an uninterrupted run of `recipe`."""
    output_directory = tmp_path_factory.mktemp("completed_run")
    train_model(recipe, training_data, output_directory)
    return output_directory


def test_training_improves_validation_accuracy_and_saves_best_weights(tmp_path, recipe, training_data):
    overrides = ["pretraining.steps=40", "episodes.steps=60", "episodes.rate=3e-3", "validate_every=20"]
    returned_model = train_model(recipe.with_overrides(overrides), training_data, tmp_path)
    rows = read_metrics(tmp_path)
    assert float(rows[-1]["val_2shot"]) > float(rows[0]["val_2shot"]) + 15
    assert (tmp_path / "curves.png").read_bytes().startswith(b"\x89PNG")
    best_weights = RunDirectory(tmp_path).load_state()["best"]
    for model in (returned_model, load_checkpoint(tmp_path / "best.ckpt")):
        assert all(torch.equal(parameter, best_weights[name]) for name, parameter in model.named_parameters())
        assert model.head.background.any()


def test_killed_run_resumes_bit_exactly(tmp_path, stripes_dataset, tiny_overrides, recipe, training_data):
    overrides = [*tiny_overrides, "episodes.steps=30"]
    killed_run = tmp_path / "killed"
    uninterrupted_run = tmp_path / "uninterrupted"
    command = build_train_command(stripes_dataset, killed_run, overrides)
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        assert any("episodes 3/30" in line for line in process.stderr)
        process.kill()
    assert len(read_metrics(killed_run)) < 12
    partial_model = load_checkpoint(killed_run / "best.ckpt")
    assert has_fitted_prior(partial_model)
    assert partial_model.head.background.any()

    for output_directory in (killed_run, uninterrupted_run):
        train_model(recipe.with_overrides(overrides), training_data, output_directory)
    assert read_metrics(killed_run) == read_metrics(uninterrupted_run)
    torch.testing.assert_close(load_last_weights(killed_run), load_last_weights(uninterrupted_run), rtol=0, atol=0)


@pytest.mark.parametrize("validation_count", [1, 2], ids=["during_pretraining", "after_pretraining"])
def test_interrupted_run_resumes_bit_exactly(
    tmp_path, monkeypatch, recipe, training_data, completed_run, validation_count
):
    save_state = RunDirectory.save_state

    def save_state_and_interrupt(run_directory, state):
        save_state(run_directory, state)
        if len(state["rows"]) == validation_count:
            raise KeyboardInterrupt

    monkeypatch.setattr(RunDirectory, "save_state", save_state_and_interrupt)
    with pytest.raises(KeyboardInterrupt):
        train_model(recipe, training_data, tmp_path)
    train_model(recipe, training_data, tmp_path)
    torch.testing.assert_close(load_last_weights(tmp_path), load_last_weights(completed_run), rtol=0, atol=0)


def test_two_processes_train_one_model(tmp_path, stripes_dataset, tiny_overrides, completed_run):
    subprocess.run(
        build_train_command(stripes_dataset, tmp_path, tiny_overrides, "--devices=2"), check=True, timeout=300
    )
    assert json.loads((tmp_path / "run.json").read_text())["processes"] == 2
    assert [row["step"] for row in read_metrics(tmp_path)] == ["3", "6", "3", "6"]
    # Rank 0 samples the same batches as a single process, so any difference comes from the gradient of rank 1.
    name = "model.backbone.layers.0.0.weight"
    assert not torch.allclose(load_last_weights(tmp_path)[name], load_last_weights(completed_run)[name], atol=1e-4)
    assert load_checkpoint(tmp_path / "best.ckpt").config.backbone == "conv4"


def test_resnet12_runs_both_phases(tmp_path, tiny_overrides, training_data):
    train_model(
        RECIPES["resnet12-mini-5shot"].with_overrides(tiny_overrides).with_max_steps(2), training_data, tmp_path
    )
    assert [row["phase"] for row in read_metrics(tmp_path)] == ["pretraining", "episodes"]
    before, after = (load_checkpoint(tmp_path / name).head.log_scale for name in ("pretrained.ckpt", "best.ckpt"))
    assert before != after


def test_frozen_recipe_trains_transformation_layer(tmp_path, draw_classes):
    recipe = RECIPES["dinov2"].with_overrides(["episodes.shot=1", "episodes.steps=2", "validation_episodes=4"])
    dataset = draw_classes(tmp_path / "dataset", dict.fromkeys("abcd", 2))
    train_model(recipe, TrainingData(dataset, recipe), tmp_path / "run")
    assert [row["step"] for row in read_metrics(tmp_path / "run")] == ["0", "2"]
    weights = load_last_weights(tmp_path / "run")
    initial_weight = load_checkpoint("default").backbone.transform.weight
    assert not torch.equal(weights["model.backbone.transform.weight"], initial_weight)
    assert not any("pretrained" in name for name in weights)


def test_reconfigured_head_keeps_pretrained_calibration(tmp_path, load_sample_image, monkeypatch):
    monkeypatch.setattr("training.prior._EPISODE_COUNT", 40)
    monkeypatch.setattr("training.prior._EMPTY_FRAME_COUNT", 6)
    dataset = tmp_path / "dataset"
    for name in ("brick", "grass", "coins", "astronaut"):
        (dataset / name).mkdir(parents=True)
        for view in (1, 2):
            load_sample_image(name, view).save(dataset / name / f"{view}.jpg")
    overrides = ["episodes.shot=1", "episodes.steps=0", "model.keep=0.6", "model.ridge=4"]
    recipe = RECIPES["dinov2"].with_overrides(overrides)
    train_model(recipe, TrainingData(dataset, recipe), tmp_path / "run")
    reconfigured = load_checkpoint(tmp_path / "run/best.ckpt")
    pretrained = load_checkpoint("default")
    assert has_fitted_prior(reconfigured)

    # Two support images, and then four queries: one of each class, an unknown object, and a black frame.
    views = [("chelsea", 1), ("coffee", 1), ("chelsea", 2), ("coffee", 2), ("rocket", 0)]
    images = [load_image(load_sample_image(name, view), 224) for name, view in views]
    images.append(np.zeros((224, 224, 3), np.uint8))
    with torch.no_grad():
        support, queries = pretrained(torch.from_numpy(np.stack(images))).split([2, 4])
        outputs = score_episode(reconfigured.head, list(support[:, None]), queries)
        margins = [
            model.head(support[:, None], queries[:2]).logits.diff().abs() for model in (reconfigured, pretrained)
        ]
    probabilities = calibrate_probabilities(outputs.probabilities, outputs.features, reconfigured.head.prior).numpy()
    assert (probabilities.max(-1) >= DEFAULT_THRESHOLD).tolist() == [True, True, False, False]
    torch.testing.assert_close(*margins, rtol=0.25, atol=0)


def test_export_rejects_checkpoint_without_prior(tmp_path, completed_run):
    arguments = [f"--ckpt={completed_run / 'pretrained.ckpt'}", f"--out={tmp_path / 'bundle'}", "--target=cpu"]
    with pytest.raises(TcldsError, match=r"no fitted confidence prior.*episodes\.steps=0"):
        CliRunner().invoke(build_engine.app, arguments, catch_exceptions=False)
    assert not (tmp_path / "bundle").exists()


def test_zero_step_run_fits_prior(tmp_path, recipe, training_data, completed_run):
    zero_step_recipe = recipe.with_overrides(["episodes.steps=0"])
    train_model(zero_step_recipe, training_data, tmp_path, init_checkpoint=completed_run / "pretrained.ckpt")
    assert has_fitted_prior(load_checkpoint(tmp_path / "best.ckpt"))


def test_run_with_other_settings_is_not_overwritten(tmp_path, draw_classes, recipe, training_data, completed_run):
    original_checkpoint = (completed_run / "best.ckpt").read_bytes()
    with pytest.raises(TcldsError, match="seed was 0, and is now 1"):
        train_model(recipe.with_overrides(["seed=1"]), training_data, completed_run)
    other_data = TrainingData(draw_classes(tmp_path, dict.fromkeys("abcd", 3)), recipe)
    with pytest.raises(TcldsError, match=r"another run \(data was"):
        train_model(recipe, other_data, completed_run)
    assert (completed_run / "best.ckpt").read_bytes() == original_checkpoint


def test_directory_with_unknown_run_is_rejected(tmp_path, recipe, training_data, completed_run):
    (tmp_path / "best.ckpt").write_bytes((completed_run / "best.ckpt").read_bytes())
    with pytest.raises(TcldsError, match="an unknown run"):
        train_model(recipe, training_data, tmp_path)


def test_locked_run_directory_is_rejected(tmp_path, recipe, training_data):
    with RunDirectory(tmp_path).acquire_lock({}), pytest.raises(TcldsError, match="in use by an active run"):
        train_model(recipe, training_data, tmp_path)


def test_resume_file_with_pickled_code_is_rejected(tmp_path):
    torch.save({"rows": time.sleep}, tmp_path / "resume.pt")
    with pytest.raises(TcldsError, match=r"resume\.pt: damaged"):
        RunDirectory(tmp_path).load_state()


def test_init_checkpoint_replaces_pretraining(tmp_path, recipe, training_data, completed_run):
    train_model(recipe, training_data, tmp_path, init_checkpoint=completed_run / "pretrained.ckpt")
    assert read_metrics(tmp_path) == read_metrics(completed_run)[2:]


def test_init_checkpoint_with_other_backbone_is_rejected(tmp_path, recipe, training_data, completed_run):
    resnet_recipe = recipe.with_overrides(["model.backbone=resnet12"])
    with pytest.raises(TcldsError, match="is conv4 at 32 px, but the recipe trains resnet12"):
        train_model(resnet_recipe, training_data, tmp_path, init_checkpoint=completed_run / "best.ckpt")


def test_diverging_loss_stops_run(tmp_path, recipe, training_data):
    with pytest.raises(TcldsError, match=r"diverged .* lower pretraining\.rate"):
        train_model(recipe.with_overrides(["pretraining.rate=1e30"]), training_data, tmp_path)


def test_refit_leaves_baseline_backbone_unchanged(tmp_path, stripes_dataset, tiny_overrides, training_data):
    train_model(
        RECIPES["conv4-protonet"].with_overrides(tiny_overrides).with_max_steps(2), training_data, tmp_path / "baseline"
    )
    checkpoint = tmp_path / "baseline" / "backbone.ckpt"
    recipe = RECIPES["conv4-refit"].with_overrides(tiny_overrides)
    model = train_model(recipe, TrainingData(stripes_dataset, recipe), tmp_path / "refit", init_checkpoint=checkpoint)
    expected_weights = load_checkpoint(checkpoint).backbone.layers.state_dict()
    torch.testing.assert_close(model.backbone.layers.state_dict(), expected_weights, rtol=0, atol=0)
    assert model.config.ridge is not None
