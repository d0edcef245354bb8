import random
import re
from pathlib import Path

import numpy as np
import pytest
import torch
from typer.testing import CliRunner

from calib.__main__ import app
from calib.confidence import OpenSetMetrics, Refit, refit_coefficients
from calib.prior import UNKNOWN_TARGET, Episode, EpisodePool, Feature, Regression, fit_coefficients, sample_episode
from calib.samples import load_samples
from export.bundling import export_bundle
from tclds_rt.backends.base import Scores
from tclds_rt.bundle.manifest import CONFIDENCE_FEATURE_COUNT, get_coefficient_shape
from tclds_rt.bundle.reading import Bundle
from tclds_rt.images.reading import load_image
from tclds_rt.recognition.confidence import apply_calibration, create_default_calibration, sigmoid
from tclds_rt.recognition.task import DEFAULT_THRESHOLD
from training.checkpoint import load_checkpoint
from training.head.evidence import score_episode
from training.head.ranking import calibrate_probabilities

TRAINED_CHECKPOINT = Path(__file__).parents[2] / "checkpoints/conv4-refit-miniimagenet.ckpt"
CLASS_NAMES = ("chelsea", "coffee", "rocket", "astronaut", "brick")


def test_named_rows_and_columns_match_manifest():
    assert get_coefficient_shape(has_patches=True) == (len(Regression), len(Feature) + 1)
    assert get_coefficient_shape(has_patches=False) == (Regression.NOT_EMPTY, Feature.PATCH_MARGIN + 1)


def test_fit_recovers_true_probabilities():
    rng = np.random.default_rng(0)
    features = rng.normal(3, 2, (20_000, CONFIDENCE_FEATURE_COUNT))
    expected = sigmoid(features[:, Feature.REGION_SIMILARITY] - 0.5 * features[:, Feature.LOG_MAX_PROBABILITY] - 1)
    scores = Scores(np.ones((len(features), 1)), features, features)
    targets = np.where(rng.random(len(features)) < expected, 0, UNKNOWN_TARGET)
    coefficients = fit_coefficients([Episode([], features, targets)], lambda _: scores, create_default_calibration())
    assert np.abs(apply_calibration(features, coefficients).prod(-1) - expected).mean() < 0.02
    assert coefficients[Regression.IN_DOMAIN] == create_default_calibration()[Regression.IN_DOMAIN]


def test_episode_targets_match_queries():
    descriptors = [np.full((3, 1, 1), class_id) for class_id in range(7)]
    for seed in range(30):
        episode = sample_episode(EpisodePool(descriptors, descriptors), random.Random(seed))
        enrolled_ids = [int(support[0, 0, 0]) for support in episode.support]
        query_ids = episode.queries.ravel()
        expected = [enrolled_ids.index(query) if query in enrolled_ids else UNKNOWN_TARGET for query in query_ids]
        assert episode.targets.tolist() == expected
        assert UNKNOWN_TARGET in episode.targets


def test_trained_model_rejects_empty_frames(load_sample_image):
    model = load_checkpoint(TRAINED_CHECKPOINT)
    noise = np.random.default_rng(1).integers(0, 256, (84, 84, 3), np.uint8)
    images = [*(load_image(load_sample_image("chelsea", view), 84) for view in (1, 2, 3)), noise, np.zeros_like(noise)]
    with torch.no_grad():
        descriptors = model(torch.from_numpy(np.stack(images)))
        scores = score_episode(model.head, [descriptors[:2]], descriptors[2:])
    probabilities = calibrate_probabilities(scores.probabilities, scores.features, model.head.prior).numpy()
    assert (probabilities.max(-1) >= DEFAULT_THRESHOLD).tolist() == [True, False, False]


@pytest.fixture(scope="module")
def trained_bundle(tmp_path_factory):
    """A trained model whose coefficients were fitted on another domain than the sample images."""
    return export_bundle(load_checkpoint(TRAINED_CHECKPOINT), tmp_path_factory.mktemp("bundle"), "cpu")


@pytest.fixture
def write_images(load_sample_image, tmp_path):
    """A function that writes ten views of each class to `get_subdirectory(name, view)`, and returns their root."""

    def write_images(get_subdirectory):
        for name in CLASS_NAMES:
            for view in range(10):
                directory = tmp_path / "images" / get_subdirectory(name, view)
                directory.mkdir(parents=True, exist_ok=True)
                load_sample_image(name, view).resize((128, 128)).save(directory / f"{name}{view}.jpg")
        return tmp_path / "images"

    return write_images


def run_calibration(bundle, image_directory):
    """Return the command's result and the coefficients that it wrote."""
    output_directory = image_directory.with_name("calibrated")
    arguments = [f"--model={bundle.directory}", f"--images={image_directory}", f"--out={output_directory}"]
    return CliRunner().invoke(app, arguments, catch_exceptions=False), Bundle(output_directory).manifest.prior


@pytest.mark.slow
def test_class_directories_refit_coefficients(trained_bundle, write_images):
    result, coefficients = run_calibration(trained_bundle, write_images(lambda name, view: name))
    assert coefficients[Regression.CORRECT_CLASS] != trained_bundle.manifest.prior[Regression.CORRECT_CLASS]
    log_losses = re.findall(r"^(?:before the refit|after) .* (\S+)$", result.stdout, re.MULTILINE)
    loss_before, loss_after = map(float, log_losses)
    assert loss_after < loss_before


@pytest.mark.slow
def test_unlabeled_samples_are_not_refitted(trained_bundle, write_images):
    samples = load_samples(write_images(lambda name, view: name), 84, max_images=64)
    assert refit_coefficients(trained_bundle, samples._replace(has_classes=False)) is None


@pytest.mark.slow
def test_date_directories_leave_coefficients_unchanged(trained_bundle, write_images):
    result, coefficients = run_calibration(trained_bundle, write_images(lambda name, view: f"2026-05-0{1 + view % 5}"))
    assert coefficients == trained_bundle.manifest.prior
    assert "do not appear to be classes" in result.stderr
    assert "before the refit" in result.stdout


@pytest.mark.parametrize(
    ("after", "is_adopted"),
    [
        pytest.param(OpenSetMetrics(0.9, 0.9, log_loss=0.2), True, id="better"),
        pytest.param(OpenSetMetrics(0.9, 0.9, log_loss=0.3), False, id="same loss"),
        pytest.param(OpenSetMetrics(0.5, 1.0, log_loss=0.2), False, id="lower accuracy"),
    ],
)
def test_refit_is_adopted_only_if_held_out_metrics_improve(after, is_adopted):
    before = OpenSetMetrics(0.9, 0.8, log_loss=0.3)
    refit = Refit(prior=[], held_out_images=20, separation=1.0, before=before, after=after)
    assert (refit.rejection_reason is None) == is_adopted
