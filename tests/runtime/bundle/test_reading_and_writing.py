import json
import shutil

import pytest

from tclds_rt import Classifier, TcldsError
from tclds_rt.bundle import weights
from tclds_rt.bundle.catalogue import DEFAULT
from tclds_rt.bundle.loading import open_bundle
from tclds_rt.bundle.reading import MANIFEST_FILE, Bundle
from tclds_rt.bundle.writing import write_bundle


@pytest.fixture(scope="module")
def manifest():
    return Bundle(DEFAULT.template_directory).manifest


def edit_manifest(directory, **changes):
    path = directory / MANIFEST_FILE
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def flip_bit(path):
    content = bytearray(path.read_bytes())
    content[len(content) // 2] ^= 1
    path.write_bytes(content)


CORRUPTIONS_BY_MESSAGE = {
    "is missing": lambda directory: (directory / "select.onnx").unlink(),
    "wrong size": lambda directory: (directory / "backbone.fp16.onnx").write_bytes(b"truncated"),
    "wrong checksum": lambda directory: flip_bit(directory / "select.onnx"),
    "not JSON": lambda directory: (directory / MANIFEST_FILE).write_text("{"),
    "not a bundle": lambda directory: (directory / MANIFEST_FILE).unlink(),
    "newer": lambda directory: edit_manifest(directory, version=99),
    "image_size": lambda directory: edit_manifest(directory, image_size="large"),
    "pattern": lambda directory: edit_manifest(directory, files={"../outside": {"size": 1, "sha256": ""}}),
}


@pytest.mark.slow
@pytest.mark.parametrize("message", CORRUPTIONS_BY_MESSAGE)
def test_damaged_bundle_error_is_one_line_with_path(conv4_bundle, tmp_path, message):
    directory = shutil.copytree(conv4_bundle.directory, tmp_path / "bundle")
    CORRUPTIONS_BY_MESSAGE[message](directory)
    with pytest.raises(TcldsError, match=message) as error_info:
        Classifier(tmp_path / "gallery", directory, backend="cpu")
    assert str(directory) in str(error_info.value)
    assert "\n" not in str(error_info.value)


def test_write_replaces_bundle_and_preserves_other_files(manifest, tmp_path):
    (tmp_path / "notes.txt").write_text("user data")
    write_bundle(tmp_path, manifest, {"old.onnx": b"1"})
    write_bundle(tmp_path, manifest, {"new.onnx": b"2"})
    assert sorted(path.name for path in tmp_path.iterdir()) == [MANIFEST_FILE, "new.onnx", "notes.txt"]
    assert Bundle(tmp_path).read("new.onnx") == b"2"


@pytest.mark.parametrize("content", ['{"name": "a web app"}', "// not JSON"])
def test_write_does_not_overwrite_foreign_manifest(manifest, tmp_path, content):
    (tmp_path / MANIFEST_FILE).write_text(content)
    with pytest.raises(TcldsError, match="untouched"):
        write_bundle(tmp_path, manifest, {})
    assert (tmp_path / MANIFEST_FILE).read_text() == content


@pytest.mark.slow
def test_cached_default_model_opens_without_download(default_bundle, monkeypatch):
    monkeypatch.delattr("tclds_rt.bundle.loading.fetch_weights")
    assert open_bundle().directory == default_bundle.directory


@pytest.mark.slow
@pytest.mark.parametrize("file_name", [MANIFEST_FILE, "backbone.int8.onnx"])
def test_damaged_default_model_is_reassembled(default_bundle, tmp_path, monkeypatch, file_name):
    directory = shutil.copytree(default_bundle.directory, tmp_path / "models" / default_bundle.directory.name)
    if file_name == MANIFEST_FILE:
        (directory / file_name).write_text("{")
    else:
        flip_bit(directory / file_name)
    monkeypatch.setenv("TCLDS_CACHE", str(tmp_path))
    assert open_bundle().read("backbone.int8.onnx") == default_bundle.read("backbone.int8.onnx")


def test_weights_with_wrong_checksum_are_rejected(tmp_path, monkeypatch):
    weights_path = tmp_path / "model.safetensors"
    weights_path.write_bytes(b"tampered")
    monkeypatch.setattr("huggingface_hub.hf_hub_download", lambda *arguments, **options: weights_path)
    with pytest.raises(TcldsError, match="SHA-256"):
        weights.fetch_weights(DEFAULT)


@pytest.mark.slow
def test_directory_shadows_model_name_but_not_default(conv4_bundle, default_bundle, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert open_bundle("small").directory == default_bundle.directory
    shutil.copytree(conv4_bundle.directory, "small")
    assert open_bundle("small").manifest.backbone == "conv4"
    assert open_bundle().directory == default_bundle.directory


def test_unknown_model_error_lists_pretrained_models(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(TcldsError, match=r"large: .*\(small, base, fast\)"):
        open_bundle("large")
