import json
from pathlib import Path

import numpy as np
import onnx
import pytest
import torch
from onnx import TensorProto
from typer.testing import CliRunner

from export import bundling
from export.build_engine import app
from export.graphs import compute_fingerprint
from export.parity import compare_with_pytorch
from tclds_rt import TcldsError
from tclds_rt.backends.base import Scores
from tclds_rt.backends.gpu.device import has_nvidia_driver
from tclds_rt.backends.head_graphs import rank_scores
from tclds_rt.backends.onnx_runtime.sessions import create_cpu_session
from tclds_rt.bundle.catalogue import MODELS_BY_NAME
from tclds_rt.bundle.graphs.editing import with_batch_size
from tclds_rt.bundle.loading import open_bundle
from tclds_rt.bundle.ranking import RANKING_WIDTH
from tclds_rt.bundle.reading import Bundle
from tclds_rt.recognition.confidence import create_default_calibration
from training.checkpoint import load_checkpoint, save_checkpoint
from training.config import create_model_config
from training.head.ranking import rank_classes
from training.model import TCDSNet

BACKBONES = ["conv4", "resnet12", "dinov2"]
TRAINED_CHECKPOINT = Path(__file__).parents[2] / "checkpoints/conv4-miniimagenet.ckpt"


@pytest.mark.slow
@pytest.mark.parametrize("name", MODELS_BY_NAME)
def test_shipped_template_matches_checkpoint(name):
    """If this fails, run `python -m export.templates`."""
    model = load_checkpoint(name)
    bundle = open_bundle(name)
    assert bundle.manifest.fingerprint == compute_fingerprint(model)
    assert bundle.manifest.prior == model.head.prior.tolist() != create_default_calibration(has_patches=True)
    assert compare_with_pytorch(bundle, model)["backbone.onnx"] > 0.99999


@pytest.mark.parametrize("has_patches", [False, True])
def test_shipped_ranking_graph_matches_pytorch(has_patches):
    """If this fails, run `python -m export.templates`."""
    torch.manual_seed(0)
    head_outputs = [torch.randn(6, 9).softmax(-1), torch.randn(6, 4), torch.rand(6, 3)]
    class_mask = (torch.arange(9) < 7).float()
    coefficients = torch.randn(2 + has_patches, 5)
    expected = rank_classes(*head_outputs, class_mask, coefficients, torch.tensor([float(has_patches)]))
    object_map = np.zeros((6, 4), np.float32) if has_patches else None
    scores = Scores(*(tensor.numpy() for tensor in head_outputs), object_map)
    actual = rank_scores(scores, coefficients.tolist(), class_mask.tolist())[:, :RANKING_WIDTH]
    np.testing.assert_allclose(actual, expected, atol=1e-5)


@pytest.mark.parametrize("name", MODELS_BY_NAME)
def test_shipped_template_contains_no_large_weights_or_paths(name):
    files = Bundle(MODELS_BY_NAME[name].template_directory).read_all()
    assert sum(map(len, files.values())) < MODELS_BY_NAME[name].size_mb * 1e6 / 20
    assert not any(b"site-packages" in content for content in files.values())


@pytest.mark.slow
def test_released_fingerprints_are_unchanged():
    """A changed fingerprint would cause every gallery to be embedded again."""
    assert compute_fingerprint(load_checkpoint(TRAINED_CHECKPOINT)) == "62baaccf93ff86facc29b5fe76277252"
    assert compute_fingerprint(load_checkpoint("small")) == "a60d64e3295b69bdd9df8a2b1b1d4690"
    former_fingerprint = compute_fingerprint(TCDSNet(create_model_config("dinov2", patches=False)))
    assert former_fingerprint == "97e3f39f0e15f3d5d1952086a8ce434c"
    assert former_fingerprint in MODELS_BY_NAME["small"].former_fingerprints


@pytest.mark.slow
@pytest.mark.parametrize("backbone", BACKBONES)
def test_gpu_graph_is_static_with_fp16_products_and_fp32_norms(get_bundle, backbone):
    bundle = get_bundle(backbone)
    model = onnx.load_from_string(bundle.read("backbone.fp16.onnx"))
    onnx.checker.check_model(model, full_check=True)
    graph = onnx.shape_inference.infer_shapes(model).graph
    size = bundle.manifest.image_size
    (input_type,) = (tensor.type.tensor_type for tensor in graph.input)
    assert input_type.elem_type == TensorProto.UINT8
    assert [axis.dim_value for axis in input_type.shape.dim] == [1, size, size, 3]
    element_types = {value.name: value.type.tensor_type.elem_type for value in graph.value_info}

    def get_output_types(*op_types):
        return {element_types[node.output[0]] for node in graph.node if node.op_type in op_types}

    assert get_output_types("Conv", "MatMul") == {TensorProto.FLOAT16}
    assert get_output_types("LayerNormalization", "ReduceL2") == {TensorProto.FLOAT}


@pytest.mark.slow
@pytest.mark.parametrize("backbone", BACKBONES)
def test_backbone_supports_other_batch_size(get_bundle, backbone):
    bundle = get_bundle(backbone)
    reference = bundle.read_arrays("reference.npz")
    model = with_batch_size(onnx.load_from_string(bundle.read("backbone.onnx")), 3)
    (descriptors,) = create_cpu_session(model.SerializeToString()).run(None, {"pixels": reference["pixels"][:3]})
    np.testing.assert_allclose(descriptors, reference["descriptors"][:3], atol=1e-3)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("module_name", "message"), [("backbone", "backbone.onnx differs"), ("head", "head's graphs differ")]
)
def test_parity_check_detects_changed_weights(conv4_bundle, create_untrained_model, module_name, message):
    model = create_untrained_model("conv4")
    with torch.no_grad():
        next(getattr(model, module_name).parameters()).add_(0.5)
    with pytest.raises(TcldsError, match=message):
        compare_with_pytorch(conv4_bundle, model)


@pytest.mark.slow
def test_export_writes_nothing_if_parity_check_fails(create_untrained_model, tmp_path, monkeypatch, conv4_bundle):
    monkeypatch.setattr(bundling, "build_template", lambda *_: (conv4_bundle.manifest, conv4_bundle.read_all()))
    model = create_untrained_model("conv4")
    model.backbone.layers[0][0].weight.data.neg_()
    with pytest.raises(TcldsError, match="differs"):
        bundling.export_bundle(model, tmp_path / "bundle", "cpu")
    assert not (tmp_path / "bundle").exists()


@pytest.mark.slow
@pytest.mark.skipif(has_nvidia_driver(), reason="with a GPU, the command builds engines")
def test_command_without_gpu_prints_build_command(create_untrained_model, tmp_path):
    model = create_untrained_model("conv4", ridge=0.5, keep=0.3)
    model.head.prior[:, 0] = 1  # The command rejects a checkpoint with the default coefficients.
    save_checkpoint(model, tmp_path / "model.ckpt")
    output_directory = tmp_path / "my bundle"
    arguments = ["--ckpt", str(tmp_path / "model.ckpt"), "--out", str(output_directory), "--target", "jetson"]
    result = CliRunner().invoke(app, arguments)
    assert (result.exit_code, result.stdout) == (0, f"tclds-rt build --model '{output_directory}'\n")
    assert "No engine was built" in result.stderr
    assert json.loads((output_directory / "manifest.json").read_text())["target"] == "jetson"
    assert not list(output_directory.rglob("*.engine"))


@pytest.mark.slow
def test_convnet_uses_int8_if_accurate(tmp_path):
    bundle = bundling.export_bundle(load_checkpoint(TRAINED_CHECKPOINT), tmp_path, "cpu")
    assert bundle.manifest.cpu_precision == "int8"


@pytest.mark.slow
def test_convnet_stays_fp32_if_int8_is_inaccurate(get_bundle):
    assert get_bundle("resnet12").manifest.cpu_precision == "fp32"  # Random weights amplify the quantization error.
