"""The subcommands on files, and their errors."""

import os
import subprocess
import sys
from importlib import metadata

import cv2
import numpy as np
import pytest

from tclds_rt.backends.gpu.device import has_nvidia_driver
from tests.runtime.cli.commands import MAIN_SCRIPT, parse_json_lines, run_cli

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def work_directory(tmp_path_factory, load_sample_image, default_bundle):
    """A directory with images/cat, images/cup, their gallery, and the queries cat.jpg, cup.jpg and rocket.jpg."""
    directory = tmp_path_factory.mktemp("cli")
    for label, sample_name in (("cat", "chelsea"), ("cup", "coffee")):
        (directory / "images" / label).mkdir(parents=True)
        for view in (1, 2):
            load_sample_image(sample_name, view).save(directory / "images" / label / f"{view}.jpg")
        load_sample_image(sample_name, 9).save(directory / f"{label}.jpg")
    load_sample_image("rocket").save(directory / "rocket.jpg")
    process = run_cli("enroll", "images", "--gallery", "gallery", "--json", cwd=directory)
    assert parse_json_lines(process) == [{"label": label, "added": 2, "photos": 2} for label in ("cat", "cup")]
    return directory


@pytest.fixture
def run_command(work_directory, tmp_path):
    """A function that runs a subcommand in `work_directory`, on a copy of its gallery."""
    (gallery := tmp_path / "gallery").write_bytes((work_directory / "gallery").read_bytes())
    return lambda *arguments: run_cli(*arguments, cwd=work_directory, env=os.environ | {"TCLDS_GALLERY": str(gallery)})


def test_gallery_defaults_to_its_enrollment_model(work_directory, tmp_path):
    def run_json(*arguments):
        return parse_json_lines(run_cli(*arguments, "--gallery", tmp_path / "gallery", "--json", cwd=work_directory))

    run_json("enroll", "images", "--model", "fast")
    results = run_json("classify", "cat.jpg", "cup.jpg", "rocket.jpg")
    assert [result["label"] for result in results] == ["cat", "cup", None]
    (find_result,) = run_json("find", "cat.jpg", "--threshold", "0")
    assert find_result["detections"][0]["label"] == "cat"
    assert all(result["model"].startswith("dinov2-fast-") for result in (*results, find_result))


def test_classify_accepts_files_directories_and_patterns(run_command):
    process = run_command("classify", "c*.jpg", "rocket.jpg", "images/cup", "--json")
    results = parse_json_lines(process)
    assert [(result["source"], result["label"]) for result in results] == [
        ("cat.jpg", "cat"),
        ("cup.jpg", "cup"),
        ("rocket.jpg", None),
        ("images/cup/1.jpg", "cup"),
        ("images/cup/2.jpg", "cup"),
    ]
    assert results[0]["candidates"][0] == {"label": "cat", "probability": results[0]["confidence"]}
    assert process.returncode == 0
    assert "Running on" in process.stderr


def test_enroll_follows_symlinked_class_directory(run_command, work_directory, tmp_path):
    (tmp_path / "linked").mkdir()
    (tmp_path / "linked/kitten").symlink_to(work_directory / "images/cat")
    assert run_command("enroll", tmp_path / "linked").stdout == "kitten: 2 images added, 2 in total\n"


def test_enroll_reads_dataset_classes_without_test_split(run_command, work_directory, tmp_path):
    for split, label in (("train", "mug"), ("valid", "mug"), ("test", "excluded")):
        (directory := tmp_path / "classes/wrapper" / split / label).mkdir(parents=True)
        (directory / "a.jpg").symlink_to(work_directory / ("cup.jpg" if split == "train" else "cat.jpg"))
    for split, annotations in (("train", "0 .25 .5 .5 1\n1 .75 .5 .5 1"), ("test", "2 .5 .5 1 1")):
        for subdirectory in ("images", "labels"):
            (tmp_path / "boxes" / split / subdirectory).mkdir(parents=True)
        (tmp_path / "boxes" / split / "images/a.jpg").symlink_to(work_directory / "rocket.jpg")
        (tmp_path / "boxes" / split / "labels/a.txt").write_text(annotations)
    (tmp_path / "boxes/data.yaml").write_text("names: [left, right, excluded]")
    process = run_command("enroll", tmp_path / "classes", *(tmp_path / "boxes").glob("*/"), "--json")
    added_counts = {result["label"]: result["added"] for result in parse_json_lines(process)}
    assert added_counts == {"left": 1, "mug": 2, "right": 1}


def test_classify_saves_overlays_of_stdin_and_longest_file_name(work_directory, tmp_path):
    (long_path := tmp_path / f"{'é' * 125}.jpg").symlink_to(work_directory / "cup.jpg")
    command = [sys.executable, "-c", MAIN_SCRIPT, "classify", "/dev/stdin", long_path, long_path, "--json"]
    command += ["--save", tmp_path, "--gallery", work_directory / "gallery"]
    jpeg = (work_directory / "cat.jpg").read_bytes()
    results = parse_json_lines(subprocess.run(command, input=jpeg, capture_output=True))
    assert [result["label"] for result in results] == ["cat", "cup", "cup"]
    assert len({result["saved"] for result in results}) == 3


def test_classify_reports_every_video_frame(run_command, load_sample_image, tmp_path):
    writer = cv2.VideoWriter(str(tmp_path / "clip.mp4"), cv2.VideoWriter_fourcc(*"mp4v"), 10, (320, 240))
    for name in ("chelsea", "chelsea", "coffee"):
        writer.write(np.asarray(load_sample_image(name).resize((320, 240)))[..., ::-1].copy())
    writer.release()
    results = parse_json_lines(run_command("classify", tmp_path / "clip.mp4", "--json"))
    assert [(result["frame"], result["label"]) for result in results] == [(0, "cat"), (1, "cat"), (2, "cup")]


def test_classify_continues_after_unreadable_file(run_command, tmp_path):
    (tmp_path / "empty.jpg").touch()
    process = run_command("classify", "cat.jpg", tmp_path / "empty.jpg", "cup.jpg")
    assert [line.split(" (")[0] for line in process.stdout.splitlines()] == ["cat.jpg: cat", "cup.jpg: cup"]
    assert process.returncode == 1
    assert "empty.jpg" in process.stderr


def test_overlays_do_not_replace_files(run_command, tmp_path):
    (tmp_path / "cat.jpg").write_text("existing")
    process = run_command("classify", "cat.jpg", "cat.jpg", "--save", tmp_path, "--json", "--threshold", "1")
    first, second = parse_json_lines(process)
    assert (first["label"], len(first["box"])) == (None, 4)
    assert (tmp_path / "cat.jpg").read_text() == "existing"
    assert first["saved"] != second["saved"]
    assert cv2.imread(first["saved"]).ndim == 3


def test_check_reports_outlier_id_for_remove(run_command, tmp_path):
    run_command("enroll", "--class", "cat", "rocket.jpg")
    run_command("enroll", "--background", "cup.jpg")
    report = run_command("check", "--save", tmp_path / "check.png").stdout
    assert "outlier: image 5 (rocket.jpg) of cat" in report
    assert cv2.imread(str(tmp_path / "check.png")).std() > 20
    assert run_command("remove", "--photo", "5").returncode == 0
    assert run_command("check", "--save", tmp_path / "check.png").returncode == 0
    assert run_command("classes").stdout == "(background): 1 image\ncat: 2 images\ncup: 2 images\n"


def test_classes_lists_escaped_names_after_rename_and_remove(run_command):
    name = "[red]猫\x1b[2J"
    assert run_command("rename", "cat", name).returncode == 0
    assert run_command("remove", "cup").returncode == 0
    assert parse_json_lines(run_command("classes", "--json")) == [{"label": name, "photos": 2}]
    assert run_command("classes").stdout == "[red]猫\\x1b[2J: 2 images\n"


@pytest.mark.parametrize(
    ("arguments", "expected_message"),
    [
        ("enroll --class dog cat.jpg missing.jpg", "missing.jpg: no such file"),
        ("enroll --class dog cat.jpg {invalid}/empty.jpg", "empty.jpg: the file is empty"),
        ("enroll --class dog cat.jpg {invalid}/text.jpg", "text.jpg: not an image"),
        ("classify missing.jpg", "missing.jpg: no such file"),
        ("classify {invalid}/text.jpg", "text.jpg: not an image"),
        ("classify {invalid}/text.mp4", "text.mp4: not a video"),
        ("classify cat.jpg --gallery {invalid}/none", "is empty"),
        ("classify cat.jpg --gallery {invalid}/text.jpg", "not a tclds gallery"),
        ("classify --camera 63", "camera 63 cannot be opened"),
        ("classify cat.jpg --model {invalid}", "damaged"),
        ("enroll {invalid}/set.zip", "set.zip is a zip archive"),
        ("check --save {invalid}/text.jpg", "text.jpg already exists"),
        ("check --save rocket.jpg", "rocket.jpg already exists"),
        ("remove dog", "no class 'dog'"),
        ("rename cat cup", "already has"),
    ],
)
def test_error_is_one_line_and_leaves_gallery_unchanged(
    run_command, work_directory, tmp_path, arguments, expected_message
):
    (invalid_directory := tmp_path / "invalid").mkdir()
    (invalid_directory / "empty.jpg").touch()
    for name in ("text.jpg", "text.mp4", "set.zip", "manifest.json"):
        (invalid_directory / name).write_text("plain text")
    process = run_command(*arguments.format(invalid=invalid_directory).split())
    (line,) = process.stderr.splitlines()
    assert (process.returncode, process.stdout) == (1, "")
    assert expected_message in line
    assert (tmp_path / "gallery").read_bytes() == (work_directory / "gallery").read_bytes()
    assert not (invalid_directory / "none").exists()


@pytest.mark.parametrize(
    "arguments",
    [
        "classify",
        "classify cat.jpg --camera 0",
        "enroll cat.jpg",
        "bench --backend x",
        "classify cat.jpg --roi 50,50,50,50",
        "enroll --class a cat.jpg --class b cup.jpg",
        *(f"{command} --camera a.mp4 --camera=b.mp4" for command in ("enroll --class a", "serve")),
    ],
)
def test_invalid_usage_exits_with_status_2(run_command, arguments):
    assert run_command(*arguments.split()).returncode == 2


@pytest.mark.skipif(has_nvidia_driver(), reason="requires a machine without a GPU")
@pytest.mark.parametrize(
    "arguments", ["classify cat.jpg --backend tensorrt", "classify cat.jpg --backend cuda", "build"]
)
def test_explicit_gpu_backend_does_not_fall_back_to_cpu(run_command, arguments):
    process = run_command(*arguments.split())
    (line,) = process.stderr.splitlines()
    assert (process.returncode, process.stdout) == (1, "")
    assert "GPU" in line or "CUDA" in line


def test_onnx_runtime_telemetry_is_disabled(work_directory, tmp_path):
    """The telemetry would leave a session file in the temporary directory."""
    environment = {name: value for name, value in os.environ.items() if name not in ("ORT_DISABLE_TELEMETRY", "CI")}
    environment["TMPDIR"] = str(tmp_path)
    process = run_cli("classify", "cat.jpg", "--gallery", "gallery", cwd=work_directory, env=environment)
    assert process.returncode == 0
    assert list(tmp_path.iterdir()) == []


def test_classes_imports_no_inference_package(work_directory):
    script = f"import sys; sys.modules.update(onnxruntime=None, cv2=None, numpy=None); {MAIN_SCRIPT}"
    command = [sys.executable, "-c", script, "classes", "--gallery", work_directory / "gallery"]
    assert subprocess.run(command, capture_output=True, text=True).stdout == "cat: 2 images\ncup: 2 images\n"


def test_bench_reports_each_stage(run_command, conv4_bundle):
    (report,) = parse_json_lines(run_command("bench", "--json", "--seconds", "0.01", "--model", conv4_bundle.directory))
    assert list(report["stages"]) == ["resize", "backbone", "backbone and head", "frame to result"]
    assert all(set(stage) == {"median_ms", "p99_ms"} for stage in report["stages"].values())
    assert report["memory_mb"] > 0


def test_doctor_reports_each_component(run_command):
    subjects = {diagnostic["subject"] for diagnostic in parse_json_lines(run_command("doctor", "--json"))}
    assert subjects >= {"GPU", "JetPack", "TensorRT", "ONNX Runtime", "OpenCV", "GStreamer"}


def test_version_option_prints_package_version():
    assert run_cli("--version").stdout == f"tclds-rt {metadata.version('tclds')}\n"
