import itertools
import json
import math
import random
from pathlib import Path
from typing import NamedTuple
from unittest.mock import patch

import pytest
import torch
from torch.nn.functional import normalize
from typer.testing import CliRunner

from tclds_rt.errors import TcldsError
from training.baselines import BestMatchHead, DN4Head
from training.checkpoint import load_checkpoint
from training.config import create_model_config
from training.data.samples import decode_images
from training.data.training_data import TrainingData
from training.distillation import compute_relation_loss
from training.head.selection import Selection
from training.loop import TrainingPaused
from training.presets import RECIPES
from training.prior import has_fitted_prior
from training.protocol import measure_accuracy_by_shot
from training.recipe import EpisodicConfig
from training.relaxation import RelaxedSelection
from training.search.__main__ import app
from training.search.budget import STAGE_COUNT, TimeBudget, TrainingCost, plan_step_count
from training.search.experiments import build_experiments, select_survivors
from training.search.halving import HalvingSearch

CPU = torch.device("cpu")
TEACHER = str(Path(__file__).parents[2] / "checkpoints/conv4-miniimagenet.ckpt")
EXPERIMENTS = build_experiments(RECIPES["conv4"], "small")
CHECKPOINT_NAMES = ("best.ckpt", "best-outside-data.ckpt")
INVOCATION_SECONDS = 21


class Pause(NamedTuple):
    table: str
    published_round: int
    has_decoded_test_images: bool
    paused_steps: set[int | None]


class ResumedSearch(NamedTuple):
    directory: Path
    table: str
    pauses: list[Pause]


@pytest.fixture(autouse=True, scope="module")
def fast_training():
    with patch("training.prior._EPISODE_COUNT", 10), patch("training.run.plot_training_curves"):
        yield


@pytest.fixture(scope="module")
def base_recipe(tiny_overrides):
    return RECIPES["conv4"].with_overrides([*tiny_overrides, "validation_episodes=4"])


@pytest.fixture(scope="module")
def data(stripes_dataset, base_recipe):
    return TrainingData(stripes_dataset, base_recipe)


@pytest.fixture(scope="module")
def run_search(base_recipe, data):
    experiments = select_experiments(base_recipe, "no-selection", "dn4", "annealed-k", "distilled")

    def run(directory, budget, test_episode_count=5):
        options = {"step_counts": [4, 2, 2, 4], "test_episode_count": test_episode_count}
        return HalvingSearch(base_recipe, experiments, data, directory, budget, **options).run()

    return run


@pytest.fixture(scope="module")
def resumed_search(tmp_path_factory, run_search):
    """A search that was finished over several short invocations."""
    directory = tmp_path_factory.mktemp("resumed")
    pauses = []
    with patch("training.search.halving.decode_images", wraps=decode_images) as decode_spy:
        for _ in range(40):
            try:
                budget = TimeBudget(invocation_seconds=INVOCATION_SECONDS, get_time=create_fake_clock())
                return ResumedSearch(directory, run_search(directory, budget), pauses)
            except TrainingPaused:
                table = (directory / "table.md").read_text()
                steps = {torch.load(path).get("paused", {}).get("step") for path in directory.rglob("resume.pt")}
                pauses.append(Pause(table, read_results(directory)["published"], decode_spy.called, steps))
    pytest.fail("the search did not finish")


def create_fake_clock():
    """Return a clock that advances by one second on each call."""
    return itertools.count().__next__


def select_experiments(recipe, *names):
    return {name: experiment for name, experiment in build_experiments(recipe, TEACHER).items() if name in names}


def read_results(directory):
    return json.loads((directory / "results.json").read_text())


def sample_unit_vectors(*shape):
    return normalize(torch.randn(*shape, generator=torch.Generator().manual_seed(sum(shape))), dim=-1)


@pytest.mark.slow
def test_paused_search_saves_partial_results(resumed_search):
    pauses = resumed_search.pauses
    assert all("unfinished" in pause.table for pause in pauses)
    assert any(pause.paused_steps & {1, 2} for pause in pauses), "no pause occurred between two validations"
    assert read_results(resumed_search.directory)["seconds"] > 4 * INVOCATION_SECONDS


@pytest.mark.slow
def test_search_decodes_test_images_only_after_last_round(resumed_search):
    assert all(pause.published_round == 3 for pause in resumed_search.pauses if pause.has_decoded_test_images)


@pytest.mark.slow
def test_resumed_search_matches_uninterrupted_search(tmp_path, resumed_search, run_search):
    run_search(tmp_path, TimeBudget())
    results = read_results(resumed_search.directory)["standings"]
    assert results == read_results(tmp_path)["standings"]
    assert all(result["rounds"] == 3 and result["test"] for result in results.values())
    for file_name in CHECKPOINT_NAMES:
        state = load_checkpoint(resumed_search.directory / file_name).state_dict()
        torch.testing.assert_close(state, load_checkpoint(tmp_path / file_name).state_dict(), rtol=0, atol=0)


@pytest.mark.slow
@pytest.mark.parametrize("file_name", CHECKPOINT_NAMES)
def test_best_checkpoint_is_deployable_and_reproduces_accuracy(resumed_search, base_recipe, data, file_name):
    results = read_results(resumed_search.directory)
    name = results["checkpoints"][file_name]
    assert (name == "distilled") == ("outside" in file_name)
    assert name != "dn4"
    model = load_checkpoint(resumed_search.directory / file_name)
    assert has_fitted_prior(model)
    assert model.seen_classes.root
    descriptors = data.val.compute_embeddings(model, CPU)
    metrics = measure_accuracy_by_shot(model.head, descriptors, [2], base_recipe.validation_episodes, CPU)
    assert metrics[2].accuracy == pytest.approx(results["standings"][name]["val"]["2"]["accuracy"], abs=0.7)


@pytest.mark.slow
def test_table_groups_experiments_and_marks_undeployable_heads(resumed_search):
    baseline, faithful, outside_data = resumed_search.table.split("## ")[1:]
    assert "annealed-k" in faithful
    assert "distilled" in outside_data
    assert ["| no: " in row for row in baseline.strip().splitlines()[-2:]] == [False, True]


@pytest.mark.slow
def test_finished_search_returns_table_without_budget(resumed_search, run_search):
    assert run_search(resumed_search.directory, TimeBudget(total_seconds=1)) == resumed_search.table


@pytest.mark.slow
def test_search_rejects_changed_settings(resumed_search, run_search):
    with pytest.raises(TcldsError, match="episodes was 5, and is now 6"):
        run_search(resumed_search.directory, TimeBudget(), test_episode_count=6)


@pytest.mark.slow
def test_exhausted_search_resumes_only_with_larger_budget(tmp_path, base_recipe, data):
    experiments = select_experiments(base_recipe, "tcds")

    def run_until_paused(total_seconds):
        budget = TimeBudget(total_seconds, get_time=create_fake_clock())
        with pytest.raises(TrainingPaused):
            HalvingSearch(base_recipe, experiments, data, tmp_path, budget, step_counts=[30, 1, 1, 1]).run()
        return torch.load(tmp_path / "pretraining/resume.pt")["paused"]["step"]

    assert 0 < run_until_paused(20) == run_until_paused(20) < run_until_paused(60)


@pytest.mark.slow
def test_search_continues_after_experiment_diverges(tmp_path, base_recipe, data):
    experiments = select_experiments(base_recipe, "tcds", "whitened")
    experiments |= select_experiments(base_recipe.with_overrides(["episodes.rate=1e30"]), "tcds")
    options = {"step_counts": [1, 3, 1, 1], "test_episode_count": 2}
    table = HalvingSearch(base_recipe, experiments, data, tmp_path, TimeBudget(), **options).run()
    assert "tcds (diverged in round 1)" in table
    assert read_results(tmp_path)["checkpoints"] == {"best.ckpt": "whitened"}


@pytest.mark.slow
def test_command_halves_all_experiments_and_scans_data_once(tmp_path, stripes_dataset, tiny_overrides, monkeypatch):
    monkeypatch.setattr("training.data.training_data.find_layout", None)  # A second scan would fail.
    options = [
        f"--data={stripes_dataset}",
        f"--out={tmp_path}",
        f"--teacher={TEACHER}",
        "--steps=1,1,1,1",
        "--episodes=2",
    ]
    options += [f"--set={override}" for override in (*tiny_overrides, "validation_episodes=2")]
    stdout = CliRunner().invoke(app, options, catch_exceptions=False).stdout
    assert stdout == (tmp_path / "table.md").read_text()
    results = read_results(tmp_path)
    first_round, second_round, last_round = results["entrants"]
    assert first_round == list(EXPERIMENTS)
    assert set(first_round) > set(second_round) > set(last_round) > {"no-selection", "dn4", "distilled"}
    assert [name for name, result in results["standings"].items() if result["test"]] == last_round


@pytest.mark.parametrize("options", ["", "--minutes=0", "--minutes=nan", "--steps=1,2", "--steps=1,2,x,4"])
def test_invalid_budget_is_usage_error(options):
    assert CliRunner().invoke(app, ["--data=missing", *options.split()]).exit_code == 2


def test_experiments_have_equal_images_per_step():
    shapes = [experiment.recipe.episodes for experiment in EXPERIMENTS.values()]
    assert len({shape.batch * shape.way * (shape.shot + shape.queries) for shape in shapes}) == 1


@pytest.mark.parametrize("seed", range(10))
def test_survivors_include_baselines_and_best_per_group_and_shot(seed):
    rng = random.Random(seed)
    accuracies = {name: {1: rng.uniform(45, 55), 5: rng.uniform(60, 75)} for name in EXPERIMENTS}
    survivors = set(select_survivors(EXPERIMENTS, accuracies))
    candidates = {name for name, experiment in EXPERIMENTS.items() if experiment.group in ("faithful", "improved")}
    assert EXPERIMENTS.keys() - candidates < survivors
    assert len(survivors & candidates) == len(candidates) // 2
    assert {max((accuracies[name][shot], name) for name in candidates)[1] for shot in (1, 5)} < survivors
    for group in ("faithful", "improved"):
        members = [name for name in candidates if EXPERIMENTS[name].group == group]
        assert max(members, key=lambda name: sum(accuracies[name].values())) in survivors


@pytest.mark.parametrize("seed", range(10))
def test_planned_steps_fill_budget_without_exceeding_it(seed):
    rng = random.Random(seed)
    remaining_seconds = 1200.0
    validate_every = 2000
    test_cost_ratio = 10
    costs = [TrainingCost(step=rng.uniform(0.005, 0.03), validation=rng.uniform(0.2, 1.5)) for _ in range(13)]
    for stage, run_count in zip(range(STAGE_COUNT), (1, 13, 8, 5), strict=True):
        stage_costs = costs[:run_count]
        step_count = plan_step_count(stage, remaining_seconds, stage_costs, validate_every, test_cost_ratio)
        validation_count = math.ceil(step_count / validate_every) + 1
        remaining_seconds -= sum(step_count * cost.step + validation_count * cost.validation for cost in stage_costs)
    assert 0 < remaining_seconds - test_cost_ratio * sum(cost.validation for cost in stage_costs) < 120


def test_budget_reserves_startup_time_of_future_invocations():
    budget = TimeBudget(total_seconds=1500, invocation_seconds=540, get_time=lambda: 0)
    assert budget.compute_usable_seconds(startup_seconds=50) == 1400
    budget.previous_seconds = 1080
    assert budget.compute_usable_seconds(startup_seconds=50) == 420
    assert TimeBudget(total_seconds=1500, get_time=lambda: 0).compute_usable_seconds(startup_seconds=50) == 1500


def test_best_match_without_selection_equals_dn4():
    support = sample_unit_vectors(2, 3, 2, 6, 8)
    queries = sample_unit_vectors(2, 4, 6, 8)
    head = BestMatchHead(create_model_config("conv4", keep=1, gate="none"), 8)
    torch.testing.assert_close(head(support, queries).logits, DN4Head()(support, queries).logits)


def test_best_match_of_one_selected_descriptor_equals_mean_match():
    support = sample_unit_vectors(2, 3, 2, 6, 8)
    queries = sample_unit_vectors(2, 4, 6, 8)
    head = BestMatchHead(create_model_config("conv4", keep=0.01, gate="none"), 8)
    expected = head.score_regions(queries, head.fit_prototypes(support)).logits
    torch.testing.assert_close(head(support, queries).logits, expected)


@pytest.mark.parametrize("relaxation", [{"annealing": 0.5}, {"softness": 1}])
def test_relaxed_selection_equals_top_k_in_evaluation_and_at_end_of_training(relaxation):
    config = create_model_config("conv4", keep=0.25)
    support = sample_unit_vectors(3, 2, 10, 8)
    negative_means = sample_unit_vectors(3, 8) / 4
    selection = RelaxedSelection(config, EpisodicConfig(steps=1, **relaxation))
    expected = Selection(config)(support, negative_means)
    assert selection(support, negative_means).shape[1] == 20
    assert not torch.allclose(selection(support, negative_means).mean(1), expected.mean(1), atol=1e-2)
    assert torch.equal(selection.eval()(support, negative_means), expected)
    selection.progress = 1 - 1e-6
    torch.testing.assert_close(selection.train()(support, negative_means).mean(1), expected.mean(1))


def test_relation_loss_ignores_width_rotation_and_offset():
    teacher = sample_unit_vectors(12, 8)
    rotated = teacher @ torch.linalg.qr(sample_unit_vectors(20, 8)).Q.T
    assert compute_relation_loss(rotated + 3, teacher) == pytest.approx(0, abs=1e-4)
    assert compute_relation_loss(rotated.roll(1, 0), teacher) > 1
