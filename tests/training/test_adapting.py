from contextlib import closing

import numpy as np
import pytest
import torch
from typer.testing import CliRunner

from tclds_rt import Classifier
from tclds_rt.errors import TcldsError
from tclds_rt.images.reading import load_image
from tclds_rt.quality.evaluation import evaluate
from tclds_rt.quality.labelled import LabelledPhoto, LabelledSet
from training import train
from training.adapting.feature_cache import FeatureCache
from training.adapting.holdout import create_holdout_split
from training.adapting.run import adapt_model
from training.adapting.torch_backend import open_torch_session
from training.adapting.transformation import copy_model
from training.adapting.validation import QueryOutcomes, Validator
from training.checkpoint import get_checkpoint_tensors, load_checkpoint, save_checkpoint
from training.config import create_model_config
from training.data.layouts import find_layout
from training.head.evidence import score_episode
from training.model import TCDSNet
from training.presets import RECIPES
from training.run import create_initial_model

RECIPE = RECIPES["dinov2"]
REGION_COUNT = 30


@pytest.fixture(scope="module")
def default_model():
    return load_checkpoint("default")


def split_empty_files(root, file_counts):
    for directory, count in file_counts.items():
        (root / directory).mkdir(parents=True)
        for index in range(count):
            (root / directory / f"{index:02}.jpg").touch()
    return create_holdout_split(root, find_layout(root), RECIPE)


def collect_paths(classes):
    return {path for paths in classes.values() for path in paths}


@pytest.mark.parametrize(("class_count", "held_out_count"), [(2, 0), (16, 0), (30, 6)])
def test_split_holds_out_classes_only_if_there_are_enough(tmp_path, class_count, held_out_count):
    file_counts = {f"class {index}": 3 + index % 9 for index in range(class_count)}
    split = split_empty_files(tmp_path, file_counts | {"unknown": 2})
    assert split.has_held_out_classes == bool(held_out_count)
    assert len(split.trial_images) == class_count - held_out_count
    assert len(split.support) == (held_out_count or class_count)
    assert all(split.queries.values())
    assert collect_paths(split.queries).isdisjoint(collect_paths(split.trial_images) | collect_paths(split.support))
    assert set(split.unknown_queries) == set(tmp_path.glob("unknown/*"))
    assert collect_paths(split.all_images) == set(tmp_path.glob("class*/*"))


@pytest.mark.parametrize("class_names", [("ab", "cd", "ef"), ("ab", "ab", "ab")])
def test_split_excludes_provided_test_images(tmp_path, class_names):
    subsets = zip(("train", "val", "test"), class_names, strict=True)
    split = split_empty_files(tmp_path, {f"{subset}/{name}": 5 for subset, names in subsets for name in names})
    assert collect_paths(split.all_images) == {*tmp_path.glob("train/*/*"), *tmp_path.glob("val/*/*")}
    assert collect_paths(split.queries) <= set(tmp_path.glob("val/*/*"))


@pytest.mark.parametrize(
    ("file_counts", "message"), [({"a": 5, "unknown": 5}, "at least 2 classes"), ({"a": 5, "b": 1}, "'b' has 1")]
)
def test_split_rejects_insufficient_data(tmp_path, file_counts, message):
    with pytest.raises(TcldsError, match=message):
        split_empty_files(tmp_path, file_counts)


def create_outcomes(query_count, correct_counts):
    return QueryOutcomes(*(np.arange(query_count) < count for count in correct_counts))


@pytest.mark.parametrize(
    ("query_count", "correct_counts", "expected"),
    [
        pytest.param(40, (26, 20, 20, 20), True, id="significant gain"),
        pytest.param(40, (23, 23, 23, 23), False, id="insignificant gain"),
        pytest.param(40, (20, 20, 20, 20), False, id="no change"),
        pytest.param(40, (40, 40, 19, 40), False, id="secondary loss of 1 in 40"),
        pytest.param(200, (100, 150, 99, 100), True, id="secondary loss of 1 in 200"),
        pytest.param(200, (100, 150, 95, 100), False, id="secondary loss of 5 in 200"),
        pytest.param(200, (99, 150, 150, 150), False, id="primary loss of 1 in 200"),
    ],
)
def test_trial_requires_significant_gain_without_regression(query_count, correct_counts, expected):
    baseline = create_outcomes(query_count, [query_count // 2] * 4)
    assert create_outcomes(query_count, correct_counts).is_better_than(baseline) == expected


@pytest.mark.slow
@pytest.mark.parametrize("bias_std", [0, 1])
def test_torch_backend_descriptors_match_model(tmp_path, default_model, load_sample_image, bias_std):
    model = copy_model(default_model)
    generator = torch.Generator().manual_seed(0)
    image = load_image(load_sample_image("coffee"), 224)
    with torch.no_grad():
        model.backbone.transform.weight.normal_(0, 0.05, generator=generator)
        model.backbone.transform.bias.normal_(0, bias_std, generator=generator)
        expected = model(torch.from_numpy(image)[None])[0, :REGION_COUNT]
    with closing(FeatureCache(model, tmp_path)) as feature_cache:
        descriptors = open_torch_session(model, feature_cache).extract_descriptors([image])[0, :REGION_COUNT]
    assert (torch.from_numpy(descriptors) * expected).sum(-1).mean() > 0.95  # The bundle is INT8, with merged tokens.
    assert not default_model.backbone.transform.weight.any()


@pytest.mark.slow
@torch.no_grad()
def test_region_weight_scales_only_region_logits(default_model, default_bundle):
    descriptors = torch.from_numpy(default_bundle.load_reference()[1])
    support = list(descriptors[:2, None])
    queries = descriptors[2:]
    model = copy_model(default_model)
    log_odds = []
    for weight in (1, 2, 3):
        model.set_region_weight(weight)
        log_odds.append(score_episode(model.head, support, queries).probabilities.log().diff())
    prototypes, _ = default_model.head.fit_with_patches(support)
    expected = default_model.head.score_regions(queries[:, :REGION_COUNT], prototypes).logits.diff()
    torch.testing.assert_close(torch.stack(log_odds).diff(dim=0), expected.expand(2, -1, -1), atol=1e-3, rtol=0)


@pytest.mark.slow
def test_region_weight_is_restored_from_checkpoint(tmp_path, default_model):
    model = copy_model(default_model)
    model.set_region_weight(3)
    save_checkpoint(model, tmp_path / "adapted.ckpt")
    restored_model, previous_head = create_initial_model(RECIPE, tmp_path / "adapted.ckpt")
    assert restored_model.head.config.region_weight == 3
    assert previous_head is None


@pytest.mark.slow
def test_override_disables_patches():
    model, _ = create_initial_model(RECIPE.with_overrides(["model.patches=false"]), None)
    assert model.backbone.patches is None


@pytest.mark.slow
def test_checkpoint_without_patches_gets_pretrained_projection(tmp_path, default_model):
    region_model = TCDSNet(create_model_config("dinov2", patches=False))
    torch.nn.init.ones_(region_model.backbone.transform.bias)
    save_checkpoint(region_model, tmp_path / "regions.ckpt")
    model, previous_head = create_initial_model(RECIPE, tmp_path / "regions.ckpt")
    assert torch.equal(model.backbone.projection, default_model.backbone.projection)
    assert model.backbone.transform.bias.all()
    assert torch.equal(previous_head.prior, default_model.head.prior)


@pytest.mark.slow
def test_rejected_trial_keeps_model_and_reports_runtime_accuracy(tmp_path, load_sample_image, default_model):
    data_directory = tmp_path / "images"
    output_directory = tmp_path / "run"
    sample_names = {"cat": ["chelsea"] * 4 + ["rocket"], "cup": ["coffee"] * 4 + ["chelsea"], "unknown": ["brick"]}
    for class_name, names in sample_names.items():
        (data_directory / class_name).mkdir(parents=True)
        for index, name in enumerate(names):
            load_sample_image(name, index + 1).save(data_directory / class_name / f"{index}.jpg")
    arguments = [f"--data={data_directory}", f"--out={output_directory}", "--max-steps=3"]
    last_line = CliRunner().invoke(train.app, arguments, catch_exceptions=False).stdout.splitlines()[-1]
    saved_tensors = get_checkpoint_tensors(load_checkpoint(output_directory / "best.ckpt"))
    torch.testing.assert_close(saved_tensors, get_checkpoint_tensors(default_model), rtol=0, atol=0)

    split = create_holdout_split(data_directory, find_layout(data_directory), RECIPE)
    samples = [LabelledPhoto(path, name) for name, paths in split.queries.items() for path in paths]
    samples += map(LabelledPhoto, split.unknown_queries)
    with Classifier(tmp_path / "gallery", backend="cpu") as classifier:
        classifier.enroll_classes(split.support)
        accuracy = evaluate(classifier, LabelledSet("classify", samples), tmp_path / "gallery").accuracy
    assert 0 < accuracy < 100
    assert last_line.startswith(f"accuracy on 5 held-out images: {accuracy:.1f}% before, {accuracy:.1f}% after (")
    assert CliRunner().invoke(train.app, arguments, catch_exceptions=False).stdout == last_line + "\n"


@pytest.mark.slow
def test_interrupted_adaptation_resumes_from_cached_features(tmp_path, draw_classes, default_model, monkeypatch):
    data_directory = draw_classes(tmp_path / "images", {"a": 30, "b": 30})
    output_directory = tmp_path / "run"
    run_backbone = FeatureCache._run_backbone
    count_false_positives = Validator.count_false_positives
    backbone_inputs = []
    false_positive_counts = []

    def interrupt_fifth_call(feature_cache, image):
        if len(backbone_inputs) == 4:
            backbone_inputs.append(None)
            raise KeyboardInterrupt
        backbone_inputs.append(image.tobytes())
        return run_backbone(feature_cache, image)

    def record_false_positives(*arguments):
        false_positive_counts.append(count_false_positives(*arguments))
        return 0

    def rejects_more_unknowns(outcomes, baseline):
        """Replace the real rule, which single images decide: one enrolled class must learn to reject the other."""
        return outcomes.half_classes.sum() > baseline.half_classes.sum() + 4

    monkeypatch.setattr(FeatureCache, "_run_backbone", interrupt_fifth_call)
    monkeypatch.setattr(QueryOutcomes, "is_better_than", rejects_more_unknowns)
    monkeypatch.setattr(Validator, "count_false_positives", record_false_positives)
    with pytest.raises(KeyboardInterrupt):
        adapt_model(RECIPE.with_max_steps(60), data_directory, output_directory)
    result = adapt_model(RECIPE.with_max_steps(60), data_directory, output_directory)
    assert len(set(backbone_inputs)) == len(backbone_inputs)
    assert result.is_adapted
    assert result.trial_accuracy > 75
    assert max(false_positive_counts) <= 2
    model = load_checkpoint(output_directory / "best.ckpt")
    assert model.backbone.transform.weight.any()
    assert torch.equal(model.head.prior, default_model.head.prior)
    assert len(model.seen_classes.root) == 2
    assert "all the data" in (output_directory / "metrics.csv").read_text()
    assert not (output_directory / ".features").exists()
