"""Engine shipping, rebuilding and precision fallback, with real TensorRT. Skipped without TensorRT or a GPU."""

import hashlib
import os
import shutil

import numpy as np
import onnx
import pytest
from typer.testing import CliRunner

from tclds_rt import Classifier, TcldsError
from tclds_rt.backends.factory import BackendOptions
from tclds_rt.backends.gpu.device import UnavailableError
from tclds_rt.bundle.reading import GPU_BACKBONE_FILES
from tclds_rt.bundle.writing import write_bundle
from tclds_rt.cli import make_app
from tests.runtime.backends.cases import open_classifier_backend

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def engine_directory(default_bundle):
    """The cache directory, after the default model's engines are built."""
    try:
        open_classifier_backend(default_bundle, BackendOptions("tensorrt")).close()
    except UnavailableError as error:
        if "tensorrt" in os.environ.get("TCLDS_REQUIRE", ""):
            raise
        pytest.skip(str(error))
    return default_bundle.directory.parents[1] / "engines"


@pytest.fixture
def resolve_precision(engine_directory, default_bundle, tmp_path, monkeypatch, load_views):
    """A function that opens a classifier on a copy of the engines, checks a prediction, and returns the precision."""
    shutil.copytree(engine_directory, tmp_path / "cache/engines")
    monkeypatch.setenv("TCLDS_CACHE", str(tmp_path / "cache"))

    def run_classifier(model=default_bundle.directory, **options):
        with Classifier(tmp_path / "gallery", model, backend="tensorrt", **options) as classifier:
            classifier.enroll_classes({name: load_views(name, 1) for name in ("cat", "cup")})
            assert classifier.classify(*load_views("cup", 2)).label == "cup"
            return classifier.precision

    return run_classifier


def test_shipped_engines_need_no_build(resolve_precision, default_bundle, tmp_path):
    output_directory = tmp_path / "shipped"
    command = ["build", f"--model={default_bundle.directory}", f"--out={output_directory}"]
    assert CliRunner().invoke(make_app(), command, catch_exceptions=False).exit_code == 0
    shutil.rmtree(tmp_path / "cache/engines")
    with pytest.raises(TcldsError, match="engine builds are disabled"):
        resolve_precision(build_engines=False)
    assert resolve_precision(output_directory, build_engines=False) == "fp16"


@pytest.mark.parametrize("has_valid_checksum", [False, True])
def test_corrupt_or_unloadable_engine_is_rebuilt(resolve_precision, tmp_path, has_valid_checksum):
    plan = b"from another TensorRT" * 99
    for engine_path in (tmp_path / "cache/engines").glob("score-batch1-*.engine"):
        engine_path.write_bytes(plan + hashlib.sha256(plan if has_valid_checksum else b"").digest())
    with pytest.raises(TcldsError, match="engine builds are disabled"):
        resolve_precision(build_engines=False)
    assert resolve_precision() == resolve_precision(build_engines=False) == "fp16"


def corrupt_weights(model):
    largest = max(model.graph.initializer, key=lambda tensor: np.prod(tensor.dims))
    largest.CopyFrom(onnx.numpy_helper.from_array(onnx.numpy_helper.to_array(largest)[::-1] * 9, largest.name))


def insert_unknown_operator(model):
    next(node for node in model.graph.node if node.op_type == "Softmax").op_type = "UnknownOperator"


@pytest.mark.parametrize(
    ("corrupt_model", "expected_reason"), [(corrupt_weights, "not reproduce"), (insert_unknown_operator, "not parse")]
)
def test_faulty_fp16_falls_back_to_fp32(
    resolve_precision, default_bundle, tmp_path, caplog, corrupt_model, expected_reason
):
    files = default_bundle.read_all()
    model = onnx.load_from_string(files[GPU_BACKBONE_FILES["fp16"]])
    corrupt_model(model)
    files[GPU_BACKBONE_FILES["fp16"]] = model.SerializeToString()
    bundle_directory = tmp_path / "faulty"
    # A non-empty `beyond_fp16` disables the intermediate fallback to weak typing on TensorRT 10.
    write_bundle(bundle_directory, default_bundle.manifest.model_copy(update={"beyond_fp16": ["any"]}), files)
    assert resolve_precision(bundle_directory) == resolve_precision(bundle_directory, build_engines=False) == "fp32"
    assert expected_reason in caplog.text
    with pytest.raises(TcldsError, match=expected_reason):
        resolve_precision(bundle_directory, precision="fp16")
