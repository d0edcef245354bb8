"""When TensorRT engines are built, cached, rebuilt and rejected. The GPU is a fake: no CUDA or TensorRT code runs."""

import logging
import shutil
from contextlib import closing
from dataclasses import dataclass, field
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import onnx
import pytest
from typer.testing import CliRunner

from tclds_rt import Classifier, TcldsError
from tclds_rt.backends.base import ScoreInputs
from tclds_rt.backends.device_graphs import read_device_graph
from tclds_rt.backends.factory import BackendOptions
from tclds_rt.backends.tensorrt.library import BuildError
from tclds_rt.bundle.catalogue import DEFAULT
from tclds_rt.bundle.graphs.editing import with_batch_size
from tclds_rt.bundle.loading import open_pretrained_detector
from tclds_rt.cli import make_app
from tclds_rt.images.frames import Frame
from tclds_rt.tasks.detection.networks import DetectorNetworks
from tests.runtime.backends.fake_gpu import FakeDriver, FakeEngine, build_fake_engine

pytestmark = pytest.mark.slow

GRAPH_FILES = {"fp16": "backbone.fp16.onnx", "fp32": "backbone.onnx", "score": "score.onnx"}
OUT_OF_MEMORY = BuildError("out of memory")


@dataclass
class FakeTensorRT:
    """The faults to inject, and a record of the builds. A graph's kind is "resize", "weak" or in `GRAPH_FILES`."""

    directory: Path
    model_directory: Path
    version: str = "10.3"
    has_weak_typing: bool = False
    build_errors: dict = field(default_factory=dict)
    """Exceptions to raise, keyed by graph kind and batch size."""
    unloadable_plans: set = field(default_factory=set)
    """Build numbers, counted from 1, or "resize" for all resize plans."""
    corrupts_fp16: bool = False
    corrupts_resize: bool = False
    outputs_nan: bool = False
    score_offset: float = 0
    attempted_builds: list = field(default_factory=list)
    """The graph kinds, except "resize"."""
    build_count: int = 0
    """The number of successful builds, except those of resize graphs."""
    resize_build_count: int = 0

    def open_classifier(self, model=None, backend="tensorrt", **options):
        return Classifier(self.directory / "gallery", model or self.model_directory, backend=backend, **options)

    def resolve_backend(self, model=None, **options):
        """Open and close a classifier, and return the back end and precision that it selected."""
        with self.open_classifier(model, **options) as classifier:
            return classifier.backend, classifier.precision

    def list_model_engines(self):
        return sorted(path for path in (self.directory / "cache/engines").glob("*.engine") if "resize" not in path.name)

    def corrupt_output(self, name, value, is_fp16):
        if name == "pixels":
            return ~value if self.corrupts_resize else value
        factor = np.nan if self.outputs_nan else -1 if is_fp16 and self.corrupts_fp16 else 1
        return factor * value + self.score_offset * (name == "answers")


@pytest.fixture
def tensorrt(monkeypatch, tmp_path, conv4_bundle):
    fake = FakeTensorRT(tmp_path, conv4_bundle.directory)
    kinds_by_graph = {read_device_graph(conv4_bundle, file_name, 1): kind for kind, file_name in GRAPH_FILES.items()}

    def build_engine(library, graph, batch_size, *settings, weak_fp16, context):
        kind = "weak" if weak_fp16 else kinds_by_graph.get(graph, "resize")
        if kind != "resize":
            fake.attempted_builds.append(kind)
        if error := fake.build_errors.get((kind, batch_size)):
            raise error
        if kind == "resize":
            fake.resize_build_count += 1
        else:
            fake.build_count += 1
        model = with_batch_size(onnx.load_from_string(graph), batch_size)
        model.doc_string = "resize" if kind == "resize" else str(fake.build_count)
        return model.SerializeToString()

    class FaultyEngine(FakeEngine):
        def open_graph(self, plan):
            if onnx.load_from_string(plan).doc_string in map(str, fake.unloadable_plans):
                raise TcldsError("could not load the engine")
            run_graph = super().open_graph(plan)
            is_fp16 = b"/fp16" in plan
            return lambda **inputs: {
                name: fake.corrupt_output(name, value, is_fp16) for name, value in run_graph(**inputs).items()
            }

    monkeypatch.setenv("TCLDS_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr("tclds_rt.backends.factory.open_driver", lambda device_index: FakeDriver())
    monkeypatch.setattr(
        "tclds_rt.backends.tensorrt.engines.load_library",
        lambda: SimpleNamespace(title=fake.version, has_weak_typing=fake.has_weak_typing),
    )
    monkeypatch.setattr("tclds_rt.backends.tensorrt.engines.Engine", FaultyEngine)
    monkeypatch.setattr("tclds_rt.backends.tensorrt.builder.build_engine", build_engine)
    return fake


@pytest.fixture
def images(load_sample_image):
    return {name: load_sample_image(name) for name in ("chelsea", "coffee", "rocket")}


def test_engines_are_built_once_per_tensorrt_version(tensorrt):
    assert tensorrt.resolve_backend() == tensorrt.resolve_backend(backend="auto") == ("tensorrt", "fp16")
    assert tensorrt.build_count == len(tensorrt.list_model_engines()) == 4
    assert tensorrt.resize_build_count == 3
    tensorrt.version = "10.16"
    tensorrt.resolve_backend()
    assert tensorrt.build_count == 8


def test_truncated_engine_is_rebuilt(tensorrt):
    tensorrt.resolve_backend()
    engine_path = tensorrt.list_model_engines()[0]
    engine_path.write_bytes(engine_path.read_bytes()[:-100])
    tensorrt.resolve_backend()
    tensorrt.resolve_backend()
    assert tensorrt.build_count == 5


def test_unloadable_cached_engines_are_rebuilt(tensorrt):
    tensorrt.resolve_backend()
    tensorrt.unloadable_plans = {1}
    tensorrt.resolve_backend()
    tensorrt.resolve_backend()
    assert tensorrt.build_count == 8


def test_fp16_mismatch_falls_back_to_fp32_and_is_recorded(tensorrt, caplog):
    tensorrt.corrupts_fp16 = True
    with caplog.at_level(logging.WARNING):
        assert tensorrt.resolve_backend() == ("tensorrt", "fp32")
    assert "falling back to fp32" in caplog.text
    assert not any("fp16" in path.name for path in tensorrt.list_model_engines())
    initial_build_count = tensorrt.build_count
    assert tensorrt.resolve_backend() == ("tensorrt", "fp32")
    assert tensorrt.build_count == initial_build_count
    with pytest.raises(TcldsError, match="does not reproduce"):
        tensorrt.resolve_backend(precision="fp16")


def test_engines_are_not_reused_across_multiprocessor_counts(tensorrt, monkeypatch):
    tensorrt.resolve_backend()
    monkeypatch.setattr(FakeDriver, "multiprocessors", 8)
    with pytest.raises(TcldsError, match="engine builds are disabled"):
        tensorrt.resolve_backend(build_engines=False)


@pytest.mark.parametrize(
    ("has_weak_typing", "failing_kinds", "expected_precision", "expected_builds"),
    [
        (False, ["fp16"], "fp32", "score score fp16 fp32 fp32"),
        (True, ["fp16"], "fp16", "score score fp16 weak weak"),
        (True, ["fp16", "weak"], "fp32", "score score fp16 weak fp32 fp32"),
    ],
)
def test_build_failure_falls_back_and_is_recorded(
    tensorrt, has_weak_typing, failing_kinds, expected_precision, expected_builds
):
    tensorrt.has_weak_typing = has_weak_typing
    tensorrt.build_errors = {(kind, 1): OUT_OF_MEMORY for kind in failing_kinds}
    for build_engines in (True, True, False):
        assert tensorrt.resolve_backend(build_engines=build_engines) == ("tensorrt", expected_precision)
    assert tensorrt.attempted_builds == expected_builds.split()


def test_score_build_failure_skips_backbone_builds(tensorrt):
    tensorrt.build_errors = {("score", 1): OUT_OF_MEMORY}
    for _ in range(2):
        with pytest.raises(TcldsError, match=r"out of memory.*tclds-rt build"):
            tensorrt.resolve_backend()
    assert tensorrt.attempted_builds == ["score"]


def test_unloadable_new_engine_falls_back_and_is_recorded(tensorrt):
    tensorrt.unloadable_plans = {3}
    assert tensorrt.resolve_backend() == tensorrt.resolve_backend() == ("tensorrt", "fp32")
    assert tensorrt.build_count == 6


def test_build_command_retries_only_failed_builds(tensorrt, conv4_bundle, tmp_path):
    tensorrt.build_errors = {("fp16", 8): OUT_OF_MEMORY}
    assert tensorrt.resolve_backend() == ("tensorrt", "fp32")
    tensorrt.build_errors.clear()
    tensorrt.attempted_builds.clear()
    assert CliRunner().invoke(make_app(), ["build", "--model", str(conv4_bundle.directory)]).exit_code == 0
    assert tensorrt.resolve_backend() == ("tensorrt", "fp16")
    assert tensorrt.attempted_builds == ["fp16"]
    assert list(tmp_path.rglob("*.refused")) == []


def test_interrupted_build_keeps_engines_and_records_no_failure(tensorrt):
    tensorrt.build_errors = {("fp16", 8): KeyboardInterrupt()}
    with pytest.raises(KeyboardInterrupt):
        tensorrt.resolve_backend()
    tensorrt.build_errors.clear()
    assert tensorrt.resolve_backend() == ("tensorrt", "fp16")
    assert tensorrt.build_count == 4


def test_score_mismatch_is_rejected(tensorrt):
    tensorrt.score_offset = 0.1
    with pytest.raises(TcldsError, match="reference scores"):
        tensorrt.resolve_backend()
    assert tensorrt.list_model_engines() == []


@pytest.mark.parametrize("failure", ["build", "load", "pixels"])
def test_resize_failure_falls_back_to_host(tensorrt, images, caplog, failure):
    if failure == "build":
        tensorrt.build_errors = {("resize", batch_size): OUT_OF_MEMORY for batch_size in (1, 8)}
    elif failure == "load":
        tensorrt.unloadable_plans = {"resize"}
    else:
        tensorrt.corrupts_resize = True
    labels = {}
    for backend in ("tensorrt", "cpu"):
        with tensorrt.open_classifier(backend=backend) as classifier:
            classifier.enroll_classes(images)
            labels[backend] = [result.candidates[0].label for result in classifier.classify_batch(images.values())]
    assert labels["tensorrt"] == labels["cpu"]
    assert caplog.text.count("the host may resize") == 3
    assert tensorrt.attempted_builds == ["score", "score", "fp16", "fp16"]


def test_new_frame_size_builds_no_engine(tensorrt, images):
    with tensorrt.open_classifier() as classifier:
        classifier.enroll("cat", images["chelsea"])
        for size in ((320, 240), (1920, 1080), (1080, 1920), (4000, 3000), (3000, 50)):
            assert classifier.classify(images["chelsea"].resize(size)).candidates[0].label == "cat"
    assert (tensorrt.build_count, tensorrt.resize_build_count) == (4, 3)


def test_only_auto_backend_falls_back_to_cpu(tensorrt, caplog):
    with pytest.raises(TcldsError, match="engine builds are disabled"):
        tensorrt.resolve_backend(build_engines=False)
    assert tensorrt.resolve_backend(backend="auto", build_engines=False)[0] == "cpu"
    assert "Not using tensorrt" in caplog.text
    assert tensorrt.build_count == 0


@pytest.mark.parametrize(("corrupts_fp16", "expected_precision"), [(False, "fp16"), (True, "fp32")])
def test_shipped_engines_need_no_build(tensorrt, conv4_bundle, tmp_path, corrupts_fp16, expected_precision):
    tensorrt.corrupts_fp16 = corrupts_fp16
    output_directory = tmp_path / "shipped"
    command = ["build", "--model", str(conv4_bundle.directory), "--out", str(output_directory)]
    assert CliRunner().invoke(make_app(), command).exit_code == 0
    shutil.rmtree(tmp_path / "cache")
    assert tensorrt.resolve_backend(output_directory, build_engines=False) == ("tensorrt", expected_precision)
    assert len(list((output_directory / "engines").glob("resize-*.engine"))) == 3


def test_enrollment_builds_no_engine(tensorrt, images):
    with tensorrt.open_classifier() as classifier:
        classifier.enroll_classes(images)
        results = classifier.classify_batch(list(images.values()) * 3)  # One full batch and one more image.
        with tensorrt.open_classifier(backend="cpu") as cpu_classifier:
            expected = [cpu_classifier.classify(image).candidates[0].label for image in images.values()]
    assert [result.candidates[0].label for result in results] == expected * 3
    assert tensorrt.build_count == 4


def test_nan_outputs_are_neither_returned_nor_enrolled(tensorrt, images, load_sample_image):
    with tensorrt.open_classifier() as classifier:
        classifier.enroll_classes(images)
        tensorrt.outputs_nan = True
        with pytest.raises(TcldsError, match="not finite"):
            classifier.classify(images["coffee"])
        with pytest.raises(TcldsError, match="not finite"):
            classifier.enroll("brick", load_sample_image("brick"))
        assert "brick" not in classifier.classes


def test_detector_builds_eight_engines_regardless_of_classes(tensorrt, compose_scene, monkeypatch):
    built_batch_sizes = []

    def build_engine(library, graph, batch_size, *settings, **options):
        built_batch_sizes.append(batch_size)
        return build_fake_engine(library, graph, batch_size)

    monkeypatch.setattr("tclds_rt.backends.tensorrt.builder.build_engine", build_engine)
    options = BackendOptions("tensorrt", precision="fp32")
    with closing(DetectorNetworks(open_pretrained_detector(DEFAULT), options)) as networks:
        assert len(built_batch_sizes) == 8
        assert {session.backend.name for session in networks.sessions.values()} == {"tensorrt"}
        scene = compose_scene([("chelsea", 0, (320, 240, 480, 360))])
        patches, (column_count, _) = networks.extract_scene_descriptors(scene)
        mean_patch = patches.mean(0)
        cat_direction = patches[19 * column_count + 25] - mean_patch  # Row 19, column 25 is on the cat.
        prototypes = (cat_direction / (cat_direction @ cat_direction))[None]
        per_class = {"vectors": prototypes, "offsets": prototypes @ mean_patch, "aspects": np.ones((1, 2), np.float32)}
        proposals = networks.propose_boxes(networks.crop_scene(Frame(scene, "rgb")), ScoreInputs(per_class, {}))
    left, top, right, bottom = proposals[proposals[:, 0].argmax(), 1:]
    assert 0.45 < left < right < 0.8
    assert 0.45 < top < bottom < 0.8
    assert len(built_batch_sizes) == 8
