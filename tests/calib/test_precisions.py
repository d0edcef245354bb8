import json

import numpy as np
import onnx
import pytest
from typer.testing import CliRunner

from calib import precisions
from calib.__main__ import app
from calib.ranges import find_fp16_overflows, measure_layer_peaks
from calib.samples import load_samples
from tclds_rt import Classifier
from tclds_rt.backends.openvino.backbone import is_openvino_preferred
from tclds_rt.bundle import assembly
from tclds_rt.bundle.catalogue import DEFAULT
from tclds_rt.bundle.graphs.fp16 import convert_to_fp16
from tclds_rt.bundle.reading import STATIC_INT8_FILE, Bundle, InMemoryBundle

MERGE_NODE_PREFIX = b"merge/"


@pytest.fixture(scope="module")
def image_directory(tmp_path_factory, load_sample_image):
    directory = tmp_path_factory.mktemp("images")
    for name in ("chelsea", "coffee", "rocket"):
        (directory / name).mkdir()
        for view in range(4):
            load_sample_image(name, view).save(directory / name / f"{view}.jpg")
    return directory


@pytest.fixture
def cpu_bundle(default_bundle):
    """The default model with the target `cpu`, for which calibration skips the GPU graphs."""
    manifest = default_bundle.manifest.model_copy(update={"target": "cpu"})
    return InMemoryBundle(default_bundle.directory, manifest, default_bundle.read_all())


def list_failed_graphs(calibration):
    return sorted(agreement.graph for agreement in calibration.agreements if not agreement.passed)


@pytest.mark.slow
@pytest.mark.parametrize("backbone", ["conv4", "dinov2"])
def test_command_reports_each_precision_and_writes_usable_bundle(get_bundle, image_directory, tmp_path, backbone):
    bundle = get_bundle(backbone)
    output_directory = tmp_path / "calibrated"
    arguments = ["--model", bundle.directory, "--images", image_directory, "--out", output_directory, "--json"]
    report = json.loads(CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False).stdout)

    rows = {row["graph"]: row for row in report["agreements"]}
    assert "ONNX Runtime" in rows["backbone.int8.onnx"]["ran_on"]
    if is_openvino_preferred(bundle):
        assert "OpenVINO" in rows.pop(STATIC_INT8_FILE)["ran_on"]
    assert set(rows) == {"backbone.onnx", "backbone.int8.onnx", "backbone.fp16.onnx", "backbone.int8-qdq.onnx"}
    assert all(row["mean_cosine"] > 0.9 for row in rows.values())
    assert rows["backbone.fp16.onnx"]["passed"]
    assert len(report["layer_peaks"]) > 10

    assert Bundle(output_directory).manifest.fingerprint == bundle.manifest.fingerprint
    with Classifier(tmp_path / "gallery", output_directory, backend="cpu", precision="int8") as classifier:
        classifier.enroll_classes({name: image_directory / name / "0.jpg" for name in ("chelsea", "rocket")})
        assert classifier.classify(image_directory / "rocket/0.jpg").candidates[0].label == "rocket"


@pytest.mark.slow
def test_inaccurate_precision_is_not_adopted(conv4_bundle, image_directory, monkeypatch):
    build_graphs = precisions.build_low_precision_graphs

    def build_graphs_from_gray_image(backbone, manifest, samples):
        gray_image = np.full_like(samples.calibration[0], 115)
        return build_graphs(backbone, manifest, samples._replace(calibration=[gray_image]))

    monkeypatch.setattr(precisions, "build_low_precision_graphs", build_graphs_from_gray_image)
    monkeypatch.setattr(precisions, "MIN_INT8_SPEEDUP", 0)  # Only accuracy decides.
    calibration = precisions.calibrate_precisions(conv4_bundle, load_samples(image_directory, 84, max_images=64))
    assert list_failed_graphs(calibration) == ["backbone.int8-qdq.onnx", "backbone.int8.onnx"]
    assert (calibration.manifest.cpu_precision, calibration.manifest.gpu_precision) == ("fp32", "fp16")


def test_layer_that_overflows_fp16_stays_fp32():
    model = onnx.parser.parse_model("""<ir_version: 9, opset_import: ["": 18]>
        g (uint8[1,2,2,3] pixels) => (float[1,2,2,3] y) <float k = {2.0}> {
            x = Cast<to=1>(pixels)  doubled = Mul(x, k)  squared = Mul(doubled, doubled)  root = Sqrt(squared)
            halved = Div(root, k)  y = ReduceL2<noop_with_empty_axes=1>(halved) }""")
    overflows = find_fp16_overflows(measure_layer_peaks(model, [np.full((2, 2, 3), 200, np.uint8)]))
    graph = onnx.shape_inference.infer_shapes(convert_to_fp16(model, overflows), strict_mode=True).graph
    is_fp16 = {value.name: value.type.tensor_type.elem_type == onnx.TensorProto.FLOAT16 for value in graph.value_info}
    assert overflows == ["squared"]
    assert [is_fp16[name] for name in ("doubled", "squared", "root", "halved")] == [True, False, False, True]


@pytest.mark.slow
def test_inaccurate_int8_is_rebuilt_without_token_merging(cpu_bundle, image_directory, monkeypatch):
    monkeypatch.setitem(DEFAULT.merge_schedule, 0, 0.45)
    calibration = precisions.calibrate_precisions(cpu_bundle, load_samples(image_directory, 224, max_images=8))
    assert MERGE_NODE_PREFIX not in calibration.files["backbone.int8.onnx"]
    assert all(agreement.least_cosine > 0.97 for agreement in calibration.agreements)


@pytest.mark.slow
def test_inaccurate_openvino_graph_is_omitted_and_onnx_runtime_graph_is_adopted(
    default_bundle, cpu_bundle, image_directory, monkeypatch
):
    if not is_openvino_preferred(default_bundle):
        pytest.skip("OpenVINO is not used on this machine")
    convert_to_static_int8 = assembly.convert_to_static_int8

    def convert_with_clipping(model, ranges, merge_schedule):
        return convert_to_static_int8(model, {name: peaks / 20 for name, peaks in ranges.items()}, merge_schedule)

    monkeypatch.setattr(assembly, "convert_to_static_int8", convert_with_clipping)
    monkeypatch.setattr(precisions, "MIN_INT8_SPEEDUP", 0)
    calibration = precisions.calibrate_precisions(cpu_bundle, load_samples(image_directory, 224, max_images=8))
    assert list_failed_graphs(calibration) == [STATIC_INT8_FILE]
    assert STATIC_INT8_FILE not in calibration.files
    assert MERGE_NODE_PREFIX in calibration.files["backbone.int8.onnx"]
    assert calibration.manifest.cpu_precision == "int8"
