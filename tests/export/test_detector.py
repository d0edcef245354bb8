"""Tests the shipped detectors against PyTorch, TensorRT's builder, and every available back end."""

import os
from contextlib import closing

import numpy as np
import onnx
import pytest
import torch

from tclds_rt.backends.device_graphs import RESIZE_GRAPHS, read_device_graph
from tclds_rt.backends.factory import BackendOptions
from tclds_rt.backends.gpu.device import UnavailableError
from tclds_rt.backends.gpu.profiles import JETSON
from tclds_rt.backends.numpy_graphs import open_numpy_graph
from tclds_rt.backends.self_check import MIN_COSINE
from tclds_rt.backends.tensorrt.builder import build_engine
from tclds_rt.backends.tensorrt.library import Library
from tclds_rt.bundle.catalogue import DEFAULT, MODELS_BY_NAME
from tclds_rt.bundle.detector import CROPS_STAGE, SCENE_STAGE, DetectorBundle, DetectorNetwork
from tclds_rt.bundle.loading import copy_detector, open_detector, open_pretrained_detector
from tclds_rt.bundle.reading import Bundle
from tclds_rt.bundle.writing import write_bundle
from tclds_rt.tasks.detection.head import DetectorHead, StageScorer
from tclds_rt.tasks.detection.networks import DetectorNetworks
from training.finding.model import DetectorNet

pytestmark = pytest.mark.slow

DETECTOR_MODEL_NAMES = [name for name, model in MODELS_BY_NAME.items() if not model.detector_source]
parametrize_stages = pytest.mark.parametrize("stage", [SCENE_STAGE, CROPS_STAGE], ids=lambda stage: stage.name)


@pytest.fixture(scope="module", params=DETECTOR_MODEL_NAMES)
def pytorch_model(request):
    return DetectorNet(MODELS_BY_NAME[request.param])


@pytest.fixture
def template(pytorch_model):
    """The shipped graphs of `pytorch_model`. If they do not match it, run `python -m export.templates`."""
    return DetectorBundle(pytorch_model.pretrained_model.detector_template_directory)


def build_jetson_engine(graph):
    import tensorrt_rtx

    return build_engine(Library(tensorrt_rtx), graph, 1, JETSON.workspace_bytes, architecture="SM86")


def test_shipped_coefficients_are_fitted(pytorch_model, template):
    assert template.manifest.prior == pytorch_model.prior.tolist()
    assert pytorch_model.prior[0] > 1


def test_shipped_reference_and_score_graphs_match_pytorch(pytorch_model, template):
    head = DetectorHead(template)
    score_functions = {SCENE_STAGE: pytorch_model.head.propose_boxes, CROPS_STAGE: pytorch_model.head.classify_crops}
    for stage in score_functions if pytorch_model.pretrained_model is DEFAULT else [CROPS_STAGE]:
        network = DetectorNetwork(template, stage)
        pixels, reference, stride = network.load_reference()
        scorer = StageScorer(head, stage)
        inputs = scorer.build_reference_inputs(reference).to_graph_inputs(capacity=5)
        score_graph = network.read("score.onnx")
        _, *input_names = (tensor.name for tensor in onnx.load_from_string(score_graph).graph.input)
        with torch.no_grad():
            descriptors = pytorch_model(torch.from_numpy(pixels))
            expected = score_functions[stage](descriptors, *(torch.from_numpy(inputs[name]) for name in input_names))
        np.testing.assert_allclose(descriptors.flatten(0, 2)[::stride][: reference.shape[1]], reference[0], atol=1e-4)
        run_in_numpy = open_numpy_graph(template.directory, score_graph)
        for actual in (
            scorer.score_descriptors(descriptors.numpy(), inputs),
            run_in_numpy(descriptors=descriptors.numpy(), **inputs)["answers"],
        ):
            assert np.isclose(actual, expected, atol=1e-3).mean() > 0.95


def test_shipped_scatter_graph_matches_pytorch(pytorch_model, template):
    descriptors = pytorch_model.head.background.float()[:9]
    inputs = dict.fromkeys(["spread", "part_spread", "scene", "outside"], descriptors.numpy())
    actual_outputs = DetectorHead(template).run_graph("scatter", **inputs).values()
    expected_outputs = pytorch_model.head.compute_scatter(*[descriptors] * len(inputs))
    for actual, expected in zip(actual_outputs, expected_outputs, strict=True):
        np.testing.assert_allclose(actual, expected, atol=1e-5)


@pytest.mark.parametrize("name", DETECTOR_MODEL_NAMES)
@parametrize_stages
def test_tensorrt_builds_stage_engines(name, stage):
    network = DetectorNetwork(open_pretrained_detector(MODELS_BY_NAME[name]), stage)
    for graph_name in ("backbone.fp16.onnx", "score.onnx"):
        assert build_jetson_engine(network.read(graph_name))


@pytest.mark.parametrize("graph_name", RESIZE_GRAPHS)
@parametrize_stages
def test_tensorrt_builds_resize_engine(stage, graph_name):
    network = DetectorNetwork(DetectorBundle(DEFAULT.detector_template_directory), stage)
    assert build_jetson_engine(read_device_graph(network, graph_name, 1))


def test_fast_model_shares_default_detector():
    assert open_pretrained_detector(MODELS_BY_NAME["fast"]).directory == open_pretrained_detector(DEFAULT).directory


@pytest.mark.parametrize(
    ("model_name", "backend_name"), [("small", "cpu"), ("base", "cpu"), ("small", "tensorrt"), ("small", "cuda")]
)
def test_backend_passes_self_check_and_matches_pytorch(model_name, backend_name):
    detector = open_pretrained_detector(MODELS_BY_NAME[model_name])
    try:
        networks = DetectorNetworks(detector, BackendOptions(backend_name))
    except UnavailableError as error:
        if backend_name in os.environ.get("TCLDS_REQUIRE", ""):
            raise
        pytest.skip(str(error))
    with closing(networks):
        pixels, expected, stride = DetectorNetwork(detector, CROPS_STAGE).load_reference()
        backend = networks.sessions[CROPS_STAGE].backend
        cosines = (backend.extract_descriptors(pixels).reshape(-1, expected.shape[-1])[::stride] * expected[0]).sum(-1)
        assert backend.precision == ("int8" if backend_name == "cpu" else "fp16")
        assert cosines.mean() > MIN_COSINE[backend.precision]


def test_copied_detector_opens_from_bundle(tmp_path, conv4_bundle):
    write_bundle(tmp_path, conv4_bundle.manifest, conv4_bundle.read_all())
    copy_detector(open_pretrained_detector(DEFAULT), tmp_path, "cpu")
    detector = open_detector(Bundle(tmp_path))
    assert detector.manifest.target == "cpu"
    assert "backbone.fp16.onnx" not in detector
    assert "scene.onnx" in detector
