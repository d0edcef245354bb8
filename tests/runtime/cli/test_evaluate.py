"""The `evaluate` subcommand, and the threshold that it stores."""

import pytest
from PIL import Image

from tclds_rt.images.annotations.records import LabelledBox
from tclds_rt.images.annotations.writing import write_dataset
from tclds_rt.images.boxes import Box
from tclds_rt.images.frames import Frame
from tclds_rt.quality.evaluation import evaluate
from tests.polling import wait_until
from tests.runtime.cli.commands import parse_json_lines, run_cli

pytestmark = pytest.mark.slow


@pytest.fixture
def dataset_directory(load_views, tmp_path):
    """Class directories with one enrolled image, two new ones, three unknown ones and one unreadable file."""
    root = tmp_path / "data"
    for label, name, views in (("cat", "cat", (1, 2)), ("cup", "cup", (3,)), ("unknown", "rocket", (0, 1, 2))):
        (root / label).mkdir(parents=True)
        for view, image in zip(views, load_views(name, *views), strict=True):
            image.save(root / label / f"{view}.png")
    (root / "cup/broken.jpg").write_text("not an image")
    return root


def test_evaluate_reports_exclusions_and_saves_charts(gallery, dataset_directory, tmp_path):
    (tmp_path / "curve.png").write_text("existing")
    process = run_cli("evaluate", "data", "--false-accepts=0.3", "--save=.", "--json", "--threads=1", cwd=tmp_path)
    (report,) = parse_json_lines(process)
    assert (process.returncode, report["accuracy"], report["photos"]) == (1, 100, 5)
    assert report["left_out"]["enrolled"] == ["data/cat/1.png"]
    assert "broken.jpg: not an image" in process.stderr
    assert "too few images" in process.stderr
    assert [Image.open(tmp_path / file).format for file in report["saved"]] == ["PNG"] * 3
    assert (tmp_path / "curve.png").read_text() == "existing"


def test_stored_threshold_applies_to_other_process(classifier, dataset_directory):
    query = dataset_directory / "cat/2.png"
    initial_origin = classifier.classify(query).origin
    (report,) = parse_json_lines(run_cli("evaluate", dataset_directory, "--false-accepts=0.3", "--json", "--threads=1"))
    assert classifier.kept_thresholds == {"classify": report["threshold"]}
    wait_until(lambda: classifier.classify(query).origin != initial_origin)
    library_report = evaluate(classifier, dataset_directory).as_dict()
    assert (library_report["threshold"], library_report["confusion"]) == (report["threshold"], report["confusion"])


def test_threshold_that_rejects_most_objects_is_not_stored(classifier, load_views, tmp_path):
    classifier.keep_threshold(0.42)
    for directory, name, view in (("unknown", "cat", 2), ("cat", "rocket", 1)):
        (tmp_path / "data" / directory).mkdir(parents=True)
        load_views(name, view)[0].save(tmp_path / "data" / directory / "image.png")
    process = run_cli("evaluate", tmp_path / "data", "--false-accepts=0.05", "--threads=1")
    assert classifier.kept_thresholds == {"classify": 0.42}
    assert process.returncode == 1
    assert "recall: 0.0%" in process.stdout
    assert "was not stored" in process.stderr
    assert "does not separate" in process.stderr


def test_classes_lists_stored_threshold(classifier):
    classifier.keep_threshold(0.42)
    assert parse_json_lines(run_cli("classes", "--thresholds", "--json"))[0]["threshold"] == 0.42
    process = run_cli("classes", "--json")
    assert len(parse_json_lines(process)) == 2
    assert "with the model small" in process.stderr


def test_threshold_removal_applies_to_other_process(classifier, sample_directory):
    query = sample_directory / "cat.jpg"
    initial_origin = classifier.classify(query).origin
    classifier.keep_threshold(0.42)
    wait_until(lambda: classifier.classify(query).origin != initial_origin)
    assert parse_json_lines(run_cli("remove", "--thresholds", "--json")) == [{"thresholds": 1}]
    wait_until(lambda: classifier.classify(query).origin == initial_origin)


def test_box_dataset_reports_average_precision(gallery, compose_scene, tmp_path):
    scene = compose_scene([("chelsea", 2, (64, 48, 256, 192)), ("coffee", 2, (384, 240, 576, 384))])
    boxes = [LabelledBox("cat", Box(0.1, 0.1, 0.4, 0.4)), LabelledBox("cup", Box(0.6, 0.5, 0.9, 0.8))]
    write_dataset(tmp_path / "data", "yolo", [(Frame(scene, "rgb"), (640, 480), boxes)], ["cat", "cup"])
    process = run_cli("evaluate", tmp_path / "data", "--threads=1")
    assert process.returncode == 0
    assert float(process.stdout.partition("AP50: ")[2].partition("%")[0]) >= 50


@pytest.mark.parametrize("arguments", [["--false-accepts=5"], ["--false-accepts=0.1", "--threshold=0.5"]])
def test_invalid_false_accepts_is_usage_error(arguments):
    assert run_cli("evaluate", ".", *arguments).returncode == 2
