"""Lazy imports and lazy sessions at start-up on the CPU."""

import subprocess
import sys

import pytest

from tclds_rt.backends.onnx_runtime import sessions
from tclds_rt.backends.openvino.backbone import is_openvino_preferred
from tclds_rt.tasks.classification.head import ClassifierHead

pytestmark = pytest.mark.slow

_CLASSIFY_SCRIPT = """
import sys
from tclds_rt import Classifier
Classifier(sys.argv[1], backend="cpu", quick_start=True).classify(sys.argv[2])
print(*sys.modules)
"""
GPU_MODULES = {f"tclds_rt.backends.{name}" for name in ("gpu.backend", "gpu.pipeline", "tensorrt", "onnx_runtime.cuda")}
DETECTOR_MODULES = {f"tclds_rt.tasks.detection.{name}" for name in ("networks", "head")}


def test_cpu_classification_imports_no_unused_modules(gallery, sample_directory, default_bundle):
    command = [sys.executable, "-c", _CLASSIFY_SCRIPT, gallery, sample_directory / "cat.jpg"]
    imported_modules = set(subprocess.check_output(command, text=True).split())
    assert imported_modules & {"psutil", "onnx", "huggingface_hub", *GPU_MODULES, *DETECTOR_MODULES} == set()
    assert ("openvino" in imported_modules) == is_openvino_preferred(default_bundle)


def test_head_constructor_opens_no_session(default_bundle, monkeypatch):
    monkeypatch.delattr(sessions, "create_cpu_session")
    ClassifierHead(default_bundle)
