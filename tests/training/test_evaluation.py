import json
import shutil

import pytest
import torch
from torch.nn.functional import normalize
from typer.testing import CliRunner

from export import build_engine
from tclds_rt.errors import TcldsError
from training import ablate, evaluate, train
from training.baselines import DN4Head, ProtoNetHead
from training.checkpoint import load_checkpoint, save_checkpoint
from training.data.layouts import find_layout
from training.data.samples import LabeledSamples
from training.evaluate import select_evaluation_classes
from training.protocol import EvaluationProtocol, measure_accuracy
from training.variants import STUDIES

CPU = torch.device("cpu")
CLASS_SIZES = torch.tensor([400, 300, 500, 400])
PROTOCOL = EvaluationProtocol(way=4, shot=2, episodes=150, repeats=2)


def invoke_command(module, *arguments):
    return CliRunner().invoke(module.app, list(map(str, arguments)), catch_exceptions=False)


def run_evaluation(*arguments):
    return json.loads(invoke_command(evaluate, *arguments, "--json").stdout)


@pytest.fixture
def noise_descriptors():
    return LabeledSamples(torch.randn(1600, 1, 32, generator=torch.Generator().manual_seed(0)), CLASS_SIZES)


@pytest.fixture
def six_class_dataset(tmp_path, draw_classes):
    return draw_classes(tmp_path, dict.fromkeys("abcdef", 2))


@pytest.fixture
def one_step_options(tiny_overrides):
    return ["--backbone=conv4", "--max-steps=1", *(f"--set={override}" for override in tiny_overrides)]


def test_separable_classes_have_full_accuracy():
    one_hot = torch.eye(4)[torch.repeat_interleave(CLASS_SIZES)].unsqueeze(1)
    metrics = measure_accuracy(ProtoNetHead(), LabeledSamples(one_hot, CLASS_SIZES), PROTOCOL, CPU)
    assert (metrics.accuracy, metrics.interval, metrics.repeat_accuracies) == (100, 0, [100, 100])


def test_noise_has_chance_accuracy(noise_descriptors):
    metrics = measure_accuracy(ProtoNetHead(), noise_descriptors, PROTOCOL, CPU)
    assert metrics.accuracy == pytest.approx(25, abs=1.5)
    assert metrics.interval == pytest.approx(1.96 * 100 * (0.25 * 0.75 / 60 / 300) ** 0.5, rel=0.3)


def test_seed_determines_episodes(noise_descriptors):
    metrics = measure_accuracy(ProtoNetHead(), noise_descriptors, PROTOCOL, CPU)
    assert metrics == measure_accuracy(ProtoNetHead(), noise_descriptors, PROTOCOL, CPU)
    assert metrics != measure_accuracy(ProtoNetHead(), noise_descriptors, PROTOCOL.model_copy(update={"seed": 1}), CPU)


def test_dn4_similarity_and_gradient_match_dense_reference():
    support = normalize(torch.randn(2, 3, 2, 5, 8), dim=-1).requires_grad_()
    queries = normalize(torch.randn(2, 4, 5, 8), dim=-1).requires_grad_()
    actual = DN4Head().compute_similarity(support, queries)
    expected = torch.einsum("ebmd,ecnd->ebcmn", queries, support.flatten(2, 3)).amax(-1).mean(-1)
    torch.testing.assert_close(actual, expected)
    gradients = [torch.autograd.grad(output.square().sum(), (support, queries)) for output in (actual, expected)]
    torch.testing.assert_close(*gradients)


@pytest.mark.slow
def test_bundle_accuracy_matches_checkpoint(tmp_path, stripes_dataset, create_untrained_model, get_bundle):
    save_checkpoint(create_untrained_model("conv4"), tmp_path / "model.ckpt")
    options = ("--data", stripes_dataset, "--shot", 2, "--queries", 5, "--episodes", 20, "--repeats", 2)
    expected = run_evaluation("--ckpt", tmp_path / "model.ckpt", *options)
    actual = run_evaluation("--model", get_bundle("conv4").directory, "--precision=fp32", *options)
    assert (expected["split"], expected["classes"], len(expected["repeat_accuracies"])) == ("test", 5, 2)
    assert actual["accuracy"] == pytest.approx(expected["accuracy"], abs=0.3)


def test_default_split_is_test(six_class_dataset, capsys):
    split, _ = select_evaluation_classes(six_class_dataset, None, EvaluationProtocol(way=2, shot=1))
    assert split == "test"
    assert not capsys.readouterr().err


def test_small_test_split_falls_back_to_all_classes_with_warning(six_class_dataset, capsys):
    split, _ = select_evaluation_classes(six_class_dataset, None, EvaluationProtocol(way=5, shot=1))
    assert split == "all"
    assert "accuracy is overestimated" in capsys.readouterr().err


def test_small_explicit_split_is_rejected(six_class_dataset):
    with pytest.raises(TcldsError, match="require 5 classes, but the split 'test' has 2"):
        select_evaluation_classes(six_class_dataset, "test", EvaluationProtocol(way=5, shot=1))


@pytest.mark.slow
def test_seen_classes_are_excluded_from_test_split(tmp_path, stripes_dataset, one_step_options, draw_classes):
    dataset = shutil.copytree(stripes_dataset, tmp_path / "data")
    checkpoint = tmp_path / "run/best.ckpt"
    bundle_directory = tmp_path / "bundle"
    invoke_command(train, f"--data={dataset}", f"--out={checkpoint.parent}", *one_step_options)
    invoke_command(build_engine, f"--ckpt={checkpoint}", f"--out={bundle_directory}", "--target=cpu")
    seen_classes = load_checkpoint(checkpoint).seen_classes
    original_layout = find_layout(dataset)
    assert seen_classes.reassign_splits(original_layout) == original_layout

    for name in list(original_layout.splits["train"])[1:]:
        (dataset / name).rename(dataset / f"renamed {name}")
    draw_classes(dataset, {f"new {index}": 2 for index in range(3)}, image_size=33)
    unseen_names = {*original_layout.splits["test"], "new 0", "new 1", "new 2"}
    assert not find_layout(dataset).splits["test"].keys() <= unseen_names
    _, test_classes = select_evaluation_classes(dataset, None, EvaluationProtocol(way=2, shot=1), seen_classes)
    assert test_classes.keys() == unseen_names
    for model_option in (f"--ckpt={checkpoint}", f"--model={bundle_directory}"):
        report = run_evaluation(model_option, f"--data={dataset}", "--shot=1", "--episodes=2", "--repeats=1")
        assert (report["split"], report["classes"]) == ("test", len(unseen_names))

    other_dataset = draw_classes(tmp_path / "other", dict.fromkeys("abcdef", 3), image_size=34)
    assert seen_classes.reassign_splits(find_layout(other_dataset)) == find_layout(other_dataset)
    options = [f"--data={other_dataset}", f"--out={tmp_path / 'continued'}", f"--init={checkpoint}"]
    invoke_command(train, *options, *one_step_options, "--set=model.keep=0.5")
    assert set(seen_classes.root) < set(load_checkpoint(tmp_path / "continued/best.ckpt").seen_classes.root)


@pytest.mark.slow
def test_run_directory_inside_dataset_leaves_layout_unchanged(tmp_path, draw_classes, one_step_options, monkeypatch):
    monkeypatch.chdir(draw_classes(tmp_path, dict.fromkeys("abcdef", 3)))
    original_layout = find_layout(tmp_path)
    options = ["--data=.", *one_step_options]
    for _ in range(2):  # The second invocation resumes.
        invoke_command(train, *options)
    assert (tmp_path / "run/curves.png").exists()
    for module, argument in [(train, "--out=a"), (ablate, "k")]:
        with pytest.raises(TcldsError, match="another --out"):
            invoke_command(module, argument, *options)
    assert find_layout(tmp_path) == original_layout


@pytest.mark.slow
def test_train_without_data_writes_default_model(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    invoke_command(train)
    torch.testing.assert_close(load_checkpoint("run/best.ckpt").state_dict(), load_checkpoint("default").state_dict())


def test_train_without_data_rejects_untrained_backbone(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(TcldsError, match="requires --data"):
        invoke_command(train, "--backbone", "conv4")


@pytest.mark.slow
def test_ablation_studies_share_pretraining(tmp_path, stripes_dataset, tiny_overrides, monkeypatch):
    monkeypatch.setattr("training.prior._EPISODE_COUNT", 10)  # Each of twenty runs fits a prior.
    options = [f"--data={stripes_dataset}", f"--out={tmp_path}", "--max-steps=2", "--episodes=3"]
    options += [f"--set={override}" for override in [*tiny_overrides, "validation_episodes=1"]]
    for study, variants in STUDIES.items():
        table = invoke_command(ablate, study, *options).stdout
        assert list(json.loads((tmp_path / f"{study}.json").read_text())["results"]) == list(variants)
        assert all(name in table for name in variants)
    assert len({json.loads(path.read_text())["init"] for path in tmp_path.glob("*/run.json")} - {None}) == 1
    assert load_checkpoint(tmp_path / "k-5" / "best.ckpt").config.keep == 0.05
    assert [path.name for path in (tmp_path / "dn4").glob("*.ckpt")] == ["backbone.ckpt"]
    assert (tmp_path / "k.png").read_bytes().startswith(b"\x89PNG")
