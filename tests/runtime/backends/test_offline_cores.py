"""Operation without ONNX Runtime where offline cores make it unsafe. scripts/check-arm runs the real one in qemu."""

import importlib.metadata
import os
import platform
import subprocess
import sys
import tarfile
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import psutil
import pytest

from tclds_rt import TcldsError
from tclds_rt.backends import cpu_info
from tclds_rt.backends.head_graphs import open_ranking_graph
from tclds_rt.backends.onnx_runtime.library import load_onnx_runtime
from tclds_rt.bundle.reading import REFERENCE_FILE
from tclds_rt.cli.diagnosis import run_diagnostics
from tclds_rt.tasks.classification.head import ClassifierHead

REPOSITORY_ROOT = Path(__file__).parents[3]


@pytest.fixture
def simulate_machine(tmp_path, monkeypatch):
    """A function that simulates a 12-core CPU and an installed ONNX Runtime version."""

    def patch_machine(online_cores, version="1.23.2", architecture="aarch64"):
        (tmp_path / "present").write_text("0-11\n")
        (tmp_path / "online").write_text(f"{online_cores}\n")
        distributions = {"onnxruntime": [SimpleNamespace(version=version)]}
        monkeypatch.setattr(cpu_info, "CPU_SYSFS_DIRECTORY", tmp_path)
        monkeypatch.setattr(platform, "machine", lambda: architecture)
        monkeypatch.setattr(importlib.metadata, "distributions", lambda name=None: distributions.get(name, []))

    return patch_machine


@pytest.mark.parametrize(("online_cores", "offline_count"), [("0-7", 4), ("0,3-11", 2)])
def test_offline_cores_error_states_cause_and_fix(simulate_machine, online_cores, offline_count):
    simulate_machine(online_cores)
    with pytest.raises(TcldsError, match=rf"{offline_count} of this CPU's cores are offline.*nvpmodel"):
        load_onnx_runtime()


@pytest.mark.parametrize("online_cores", ["0-7", "0,3-11"])
def test_diagnostics_report_offline_cores(simulate_machine, online_cores):
    simulate_machine(online_cores)
    (diagnostic,) = (diagnostic for diagnostic in run_diagnostics() if diagnostic.subject == "ONNX Runtime")
    assert "offline" in diagnostic.state
    assert "nvpmodel" in diagnostic.fix


@pytest.mark.parametrize(
    ("online_cores", "version", "architecture"),
    [("0-11", "1.23.2", "aarch64"), ("0-7", "1.32.0", "aarch64"), ("0-7", "1.23.2", "x86_64")],
)
def test_onnx_runtime_loads_where_safe(simulate_machine, online_cores, version, architecture):
    simulate_machine(online_cores, version, architecture)
    assert load_onnx_runtime().__name__ == "onnxruntime"


def test_core_count_matches_psutil():
    assert cpu_info.count_usable_cores() == min(len(os.sched_getaffinity(0)), psutil.cpu_count(logical=False))


@pytest.mark.slow
def test_numpy_graphs_match_onnx_runtime_across_threads(default_bundle, monkeypatch):
    descriptors = default_bundle.read_arrays(REFERENCE_FILE)["descriptors"]
    classes = [descriptors[:1], descriptors[1:], np.roll(descriptors, 1, -1)]

    def compute_outputs(head):
        support = head.select_support([(images, False) for images in classes], head.compute_contrast(classes), 2)
        score_inputs = head.build_score_inputs([support])
        probabilities = head.score(descriptors, score_inputs).probabilities
        return np.hstack([probabilities, head.score_descriptors(descriptors, score_inputs.to_graph_inputs())])

    expected = compute_outputs(ClassifierHead(default_bundle))
    monkeypatch.setattr("tclds_rt.backends.head_graphs._import_sessions", lambda: None)
    monkeypatch.setattr("tclds_rt.backends.head_graphs.open_ranking_graph", cache(open_ranking_graph.__wrapped__))
    with ThreadPoolExecutor(3) as pool:
        for outputs in pool.map(compute_outputs, [ClassifierHead(default_bundle)] * 3):
            assert outputs.dtype == np.float32
            np.testing.assert_allclose(outputs, expected, rtol=1e-3, atol=1e-3)


@pytest.mark.slow
def test_tensorrt_backend_works_without_onnx_runtime(default_bundle, tmp_path):
    with tarfile.open(REPOSITORY_ROOT / "tests/formats/version-1.tar.xz") as archive:
        archive.extractall(tmp_path, filter="data")
    script = (
        "import runpy, sys; sys.modules['onnxruntime'] = None; "
        "runpy.run_module('tests.runtime.backends.without_onnx_runtime', run_name='__main__')"
    )
    subprocess.run([sys.executable, "-c", script, tmp_path], cwd=REPOSITORY_ROOT, check=True)
