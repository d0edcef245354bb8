"""The selection of the CPU inference engine, and the fallbacks when one gives wrong outputs."""

import subprocess
import sys
from unittest.mock import patch

import numpy as np
import pytest

from tclds_rt import Classifier
from tclds_rt.backends.factory import BackendOptions, open_backend
from tclds_rt.backends.onnx_runtime.backbone import OnnxRuntimeBackbone
from tclds_rt.backends.openvino.backbone import OpenVinoBackbone
from tclds_rt.backends.openvino.backend import CLASS_CAPACITY
from tclds_rt.backends.self_check import MIN_COSINE, MismatchError, compute_min_cosine
from tclds_rt.bundle.catalogue import MODELS_BY_NAME
from tclds_rt.bundle.loading import open_bundle
from tclds_rt.bundle.ranking import CLASS_INDICES
from tclds_rt.files import strip_checksum
from tclds_rt.images.reading import load_image
from tclds_rt.tasks.classification.head import ClassifierHead
from tests.runtime.backends.cases import CPU_ENGINES, open_classifier_backend

pytestmark = pytest.mark.slow


@pytest.fixture
def empty_cache(default_bundle, tmp_path, monkeypatch):
    """A cache without self-check results or compiled graphs. The default model is assembled before the switch."""
    monkeypatch.setenv("TCLDS_CACHE", str(tmp_path))
    return tmp_path


@pytest.fixture
def corrupt_int8(empty_cache, monkeypatch):
    """A function that makes a backbone class give wrong outputs in INT8."""

    def patch_backbone(backbone_type):
        original_call = backbone_type.__call__
        monkeypatch.setattr(
            backbone_type,
            "__call__",
            lambda self, image: original_call(self, ~image if "int8" in self.graph else image),
        )

    return patch_backbone


def open_cpu_backend(bundle, precision=None):
    return open_classifier_backend(bundle, BackendOptions("cpu", precision=precision))


@pytest.mark.parametrize("engine", CPU_ENGINES)
@pytest.mark.parametrize("model_name", MODELS_BY_NAME)
def test_pretrained_model_int8_matches_fp32(model_name, engine, load_sample_image, select_engine):
    select_engine(engine)
    bundle = open_bundle(model_name)
    images = [load_image(load_sample_image(name), bundle.manifest.image_size) for name in ("motorcycle_left", "camera")]
    expected = open_cpu_backend(bundle, "fp32").extract_descriptors(images)
    backend = open_cpu_backend(bundle)
    assert engine in backend.device_name
    assert backend.precision == "int8"
    assert compute_min_cosine(backend.extract_descriptors(images), expected, bundle) > MIN_COSINE["int8"]


@pytest.mark.parametrize("engine", CPU_ENGINES)
def test_results_are_independent_of_quick_start_and_batching(engine, select_engine, gallery, load_views):
    select_engine(engine)
    images = [*load_views("cat", 3), *load_views("cup", 4), *load_views("rocket", 1)]
    runs = []
    for quick_start in (True, False):
        with Classifier(gallery, backend="cpu", quick_start=quick_start) as classifier:
            assert engine in classifier.summary
            runs += [classifier.classify_batch(images), [classifier.classify(image) for image in images]]
    assert all(results == runs[0] for results in runs)


def test_openvino_scores_match_head_within_and_above_capacity(select_engine, default_bundle):
    select_engine("OpenVINO")
    head = ClassifierHead(default_bundle)
    backend = open_backend(default_bundle, BackendOptions("cpu"), head)
    images, descriptors, _ = default_bundle.load_reference()
    for class_count in (CLASS_CAPACITY, CLASS_CAPACITY + 1, 2):
        score_inputs = head.fit([np.roll(descriptors[index % 4], index // 4, -1)[None] for index in range(class_count)])
        backend.set_score_inputs(score_inputs)
        outputs = np.concatenate(list(backend.compute_scores(images[:2])))
        expected = head.score_descriptors(backend.extract_descriptors(images[:2]), score_inputs.to_graph_inputs())
        assert outputs[:, 0].tolist() == [0, 1]
        np.testing.assert_allclose(outputs[:, CLASS_INDICES.stop :], expected[:, CLASS_INDICES.stop :], atol=1e-3)


def test_openvino_recompiles_only_if_cache_is_corrupt(select_engine, empty_cache, default_bundle):
    select_engine("OpenVINO")
    image = default_bundle.load_reference()[0][0]
    expected = OpenVinoBackbone(default_bundle, None)(image)
    (blob_path,) = (empty_cache / "openvino").glob("*.blob")
    content = blob_path.read_bytes()
    with patch.object(type(default_bundle), "read", side_effect=AssertionError("the graph was read again")):
        np.testing.assert_array_equal(OpenVinoBackbone(default_bundle, None)(image), expected)
    blob_path.write_bytes(content[:1_000_000] + bytes(1000) + content[1_001_000:])
    np.testing.assert_array_equal(OpenVinoBackbone(default_bundle, None)(image), expected)
    assert strip_checksum(blob_path.read_bytes())


def test_openvino_mismatch_falls_back_to_onnx_runtime(select_engine, corrupt_int8, default_bundle, caplog):
    select_engine("OpenVINO")
    corrupt_int8(OpenVinoBackbone)
    backend = open_cpu_backend(default_bundle)
    assert "ONNX Runtime" in backend.device_name
    assert backend.precision == "int8"
    assert "Not using OpenVINO" in caplog.text


def test_default_int8_mismatch_falls_back_to_fp32(select_engine, corrupt_int8, default_bundle):
    select_engine("ONNX Runtime")
    corrupt_int8(OnnxRuntimeBackbone)
    for _ in range(2):  # A failed self-check must not be cached as a pass.
        assert open_cpu_backend(default_bundle).precision == "fp32"


def test_requested_int8_mismatch_raises(select_engine, corrupt_int8, default_bundle):
    select_engine("ONNX Runtime")
    corrupt_int8(OnnxRuntimeBackbone)
    with pytest.raises(MismatchError):
        open_cpu_backend(default_bundle, "int8")


def test_int8_self_check_runs_once(select_engine, empty_cache, default_bundle, monkeypatch):
    select_engine("ONNX Runtime")
    open_cpu_backend(default_bundle)
    monkeypatch.delattr(OnnxRuntimeBackbone, "__call__")
    assert open_cpu_backend(default_bundle).precision == "int8"


def test_openvino_telemetry_is_not_imported(select_engine, tmp_path):
    select_engine("OpenVINO")
    script = (
        "import sys, tclds_rt.backends.openvino.backbone as backbone; backbone.has_avx512_vnni = lambda: True; "
        "import tclds_rt; print(tclds_rt.Classifier(sys.argv[1], backend='cpu').summary); "
        "print([name for name in sys.modules if name.startswith('openvino_telemetry')])"
    )
    output = subprocess.check_output([sys.executable, "-c", script, tmp_path / "gallery"], text=True)
    summary, telemetry_modules = output.splitlines()
    assert "OpenVINO" in summary
    assert telemetry_modules == "[]"
