"""Every command rejects newer, foreign and damaged files by name, and does not modify them."""

import json
import shutil
import sqlite3
from contextlib import closing

import pytest
import safetensors.torch
from typer.testing import CliRunner

from calib.__main__ import app as calib_app
from export.build_engine import app as export_app
from tclds_rt import TcldsError
from tclds_rt.bundle.reading import Bundle
from tclds_rt.cli import make_app
from tclds_rt.gallery.file import FORMAT_VERSION
from training.checkpoint import load_checkpoint, save_checkpoint

SQLITE_PAGE_SIZE = 4096


def get_error_message(app, *arguments):
    error = CliRunner().invoke(app, list(map(str, arguments))).exception
    assert isinstance(error, TcldsError)
    return str(error)


def execute_sql(path, script):
    with closing(sqlite3.connect(path)) as database:
        database.executescript(script)


def corrupt_descriptor_page(path):
    """Overwrite a page that listing the classes does not read."""
    with closing(sqlite3.connect(path)) as database:
        ((page_number,),) = database.execute("SELECT rootpage FROM sqlite_master WHERE name = 'descriptors'")
    with path.open("r+b") as file:
        file.seek((page_number - 1) * SQLITE_PAGE_SIZE)
        file.write(b"\xff" * SQLITE_PAGE_SIZE)


def replace_with_crashed_database(path):
    source_path = path.with_name("source")
    with closing(sqlite3.connect(source_path)) as database:
        database.executescript("PRAGMA journal_mode = WAL; CREATE TABLE notes (text)")
        for suffix in ("", "-wal"):
            shutil.copy(f"{source_path}{suffix}", f"{path}{suffix}")


GALLERY_CORRUPTIONS = {
    "newer": lambda path: execute_sql(path, f"PRAGMA user_version = {FORMAT_VERSION + 1}"),
    "foreign": lambda path: execute_sql(path, "PRAGMA application_id = 0"),
    "foreign with WAL": replace_with_crashed_database,
    "text": lambda path: path.write_text("a shopping list\n" * 99),
    "truncated": lambda path: path.write_bytes(path.read_bytes()[:20000]),
    "corrupt page": corrupt_descriptor_page,
    "trigger": lambda path: execute_sql(path, "CREATE TRIGGER t AFTER INSERT ON photos BEGIN DELETE FROM classes; END"),
}


@pytest.mark.slow
@pytest.mark.parametrize("corruption", GALLERY_CORRUPTIONS)
def test_invalid_gallery_is_rejected_and_unmodified(sample_directory, snapshot_files, corruption):
    valid_path = sample_directory / "sample.gallery"
    invalid_path = shutil.copy(valid_path, sample_directory / "invalid.gallery")
    GALLERY_CORRUPTIONS[corruption](invalid_path)
    original_files = snapshot_files()
    model_options = ["--model", sample_directory / "bundle", "--backend", "cpu", "--threads", 1]
    for arguments in (
        ["enroll", "--class", "new", sample_directory / "rocket.png", "--gallery", invalid_path, *model_options],
        ["classify", sample_directory / "rocket.png", "--gallery", invalid_path, *model_options],
        ["remove", "007", "--gallery", invalid_path],
        ["rename", "007", "008", "--gallery", invalid_path],
        ["backup", sample_directory / "copy", "--gallery", invalid_path],
        ["backup", invalid_path, "--force", "--gallery", valid_path],
        ["merge", valid_path, "--gallery", invalid_path],
        ["merge", invalid_path, "--gallery", valid_path],
    ):
        assert str(invalid_path) in get_error_message(make_app(), *arguments)
        assert snapshot_files() == original_files


def edit_manifest(directory, **changes):
    path = directory / "manifest.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


BUNDLE_CORRUPTIONS = {
    "newer": lambda directory: edit_manifest(directory, version=3),
    "newer as string": lambda directory: edit_manifest(directory, version="3"),
    "foreign": lambda directory: edit_manifest(directory, format="other"),
    "no manifest": lambda directory: (directory / "manifest.json").unlink(),
    "truncated": lambda directory: (directory / "score.onnx").write_bytes(b"truncated"),
}


@pytest.mark.slow
@pytest.mark.parametrize("corruption", BUNDLE_CORRUPTIONS)
def test_invalid_bundle_is_rejected_and_unmodified(sample_directory, snapshot_files, monkeypatch, corruption):
    bundle = Bundle(sample_directory / "bundle")
    monkeypatch.setattr("export.bundling.build_template", lambda *arguments: (bundle.manifest, bundle.read_all()))
    invalid_directory = shutil.copytree(bundle.directory, sample_directory / "invalid")
    BUNDLE_CORRUPTIONS[corruption](invalid_directory)
    checkpoint_path = sample_directory / "model.ckpt"
    model = load_checkpoint(checkpoint_path)
    model.head.prior[:, 0] = 1  # With the default coefficients, the checkpoint would be rejected first.
    save_checkpoint(model, checkpoint_path)
    original_files = snapshot_files()
    for app, arguments in (
        (export_app, ["--ckpt", checkpoint_path, "--out", invalid_directory, "--target", "cpu"]),
        (calib_app, ["--model", invalid_directory, "--images", sample_directory]),
    ):
        assert str(invalid_directory) in get_error_message(app, *arguments)
    assert snapshot_files() == original_files


def test_manifest_that_contradicts_graphs_is_rejected(sample_directory):
    edit_manifest(sample_directory / "bundle", image_size=33)
    options = ["--gallery", sample_directory / "sample.gallery", "--model", sample_directory / "bundle"]
    message = get_error_message(make_app(), "classify", sample_directory / "rocket.png", *options, "--backend", "cpu")
    assert "but the manifest specifies" in message


@pytest.mark.parametrize(
    ("header_changes", "message"),
    [
        ({"version": "3"}, "needs a newer"),
        ({"format": "pt"}, "not a tclds"),
        ({"config": "{"}, "damaged"),
        pytest.param({}, "damaged", id="truncated"),
    ],
)
def test_invalid_checkpoint_is_rejected(sample_directory, header_changes, message):
    with safetensors.safe_open(sample_directory / "model.ckpt", "pt") as file:
        header = file.metadata() | header_changes
    content = safetensors.torch.save(safetensors.torch.load_file(sample_directory / "model.ckpt"), header)
    invalid_path = sample_directory / "invalid.ckpt"
    invalid_path.write_bytes(content if header_changes else content[:-1])
    with pytest.raises(TcldsError, match=rf"invalid\.ckpt.*{message}"):
        load_checkpoint(invalid_path)
