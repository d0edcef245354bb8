"""Builds every GPU graph with TensorRT-RTX's real parser and builder, which need no GPU."""

import onnx
import pytest

from calib.quantization import quantize_for_tensorrt
from tclds_rt import TcldsError
from tclds_rt.backends.device_graphs import read_device_graph
from tclds_rt.backends.gpu.profiles import DATACENTER, JETSON
from tclds_rt.backends.gpu.resize_filters import get_canvases
from tclds_rt.backends.tensorrt.builder import build_engine
from tclds_rt.backends.tensorrt.library import Library

pytestmark = pytest.mark.slow

BACKBONES = ["conv4", "resnet12", "dinov2"]
BATCH_SIZES = [1, JETSON.batch_size, DATACENTER.batch_size]


@pytest.fixture(scope="module")
def build_plan():
    """A function that builds a graph with the workspace of the profile that uses its batch size."""
    import tensorrt_rtx

    library = Library(tensorrt_rtx)

    def build_plan(graph, batch_size):
        profile = JETSON if batch_size <= JETSON.batch_size else DATACENTER
        return build_engine(library, graph, batch_size, profile.workspace_bytes, architecture="SM86")

    return build_plan


@pytest.mark.parametrize("backbone", BACKBONES)
@pytest.mark.parametrize(
    ("graph_name", "batch_size"), [("backbone.fp16.onnx", 1), ("backbone.fp16.onnx", 8), ("backbone.onnx", 1)]
)
def test_backbone_plan_contains_weights(build_plan, get_bundle, backbone, graph_name, batch_size):
    graph = get_bundle(backbone).read(graph_name)
    assert len(build_plan(graph, batch_size)) > 0.9 * len(graph)


@pytest.mark.parametrize("backbone", BACKBONES)
def test_int8_backbone_is_symmetric_and_builds(build_plan, get_bundle, backbone):
    bundle = get_bundle(backbone)
    images = list(bundle.read_arrays("reference.npz")["pixels"])
    model = quantize_for_tensorrt(onnx.load_from_string(bundle.read("backbone.onnx")), images, fp32_tensors=[])
    onnx.checker.check_model(model, full_check=True)
    constants = {tensor.name: onnx.numpy_helper.to_array(tensor) for tensor in model.graph.initializer}
    quantize_nodes = [node for node in model.graph.node if node.op_type == "QuantizeLinear"]
    assert len(quantize_nodes) >= 6
    for _, scale, zero_point in (node.input for node in quantize_nodes):
        assert (constants[scale] > 0).all()
        assert constants[zero_point].dtype == "int8"
        assert not constants[zero_point].any()
    assert build_plan(model.SerializeToString(), 1)


@pytest.mark.parametrize("backbone", BACKBONES)
@pytest.mark.parametrize("batch_size", BATCH_SIZES)
def test_score_graph_builds_with_dynamic_class_count(build_plan, get_bundle, backbone, batch_size):
    assert build_plan(read_device_graph(get_bundle(backbone), "score.onnx", batch_size), batch_size)


@pytest.mark.parametrize("backbone", ["conv4", "dinov2", "dinov2-fast"])
@pytest.mark.parametrize("batch_size", BATCH_SIZES)
def test_resize_graphs_build(build_plan, get_bundle, backbone, batch_size):
    bundle = get_bundle(backbone)
    graphs = [read_device_graph(bundle, canvas.graph_name, batch_size) for canvas in get_canvases(bundle, batch_size)]
    assert graphs
    assert all(build_plan(graph, batch_size) for graph in graphs)


@pytest.mark.parametrize(
    ("graph_name", "batch_size"), [("backbone.fp16.onnx", 1), ("score.onnx", DATACENTER.batch_size)]
)
@pytest.mark.parametrize("backbone", ["dinov2-base", "dinov2-fast"])
def test_other_pretrained_models_build(build_plan, get_bundle, backbone, graph_name, batch_size):
    assert build_plan(read_device_graph(get_bundle(backbone), graph_name, batch_size), batch_size)


def test_parse_error_names_unsupported_operator(build_plan, default_bundle):
    with pytest.raises(TcldsError, match=r"could not parse.*(Quantize|QAttention)"):
        build_plan(default_bundle.read("backbone.int8.onnx"), 1)
