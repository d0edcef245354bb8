"""The diagnostics of `doctor`, with simulated drivers and packages."""

import subprocess
import sys

import pytest

from tclds_rt.backends.gpu import jetson
from tclds_rt.cli import diagnosis

CUDA_13_PACKAGES = {
    **dict.fromkeys(["tensorrt-cu13", "tensorrt-cu13-libs", "tensorrt-cu13-bindings"], "11.4"),
    "onnxruntime-gpu": "1.32.0",
    "cuda-bindings": "13.5.1",
    "nvidia-cudnn-cu13": "9.1",
}


@pytest.fixture
def get_diagnostics(monkeypatch):
    """A function that returns the diagnostics of some subjects on a machine with the given package versions."""

    def get_subject_diagnostics(package_versions, *subjects):
        monkeypatch.setattr(diagnosis, "_get_version", package_versions.get)
        monkeypatch.setattr(diagnosis, "_list_installed_packages", lambda: {*package_versions, "numpy"})
        return [diagnostic for diagnostic in diagnosis.run_diagnostics() if diagnostic.subject in subjects]

    return get_subject_diagnostics


@pytest.mark.parametrize(
    ("release", "bindings_version", "expected_fixes"),
    [
        ("R36 (release), REVISION: 4.3", "12.9.10", []),
        ("R36 (release), REVISION: 4.3", "13.4.4", ["pip install 'cuda-bindings<13'"]),
        ("R39 (release), REVISION: 2.1", "13.5.1", []),
        ("R35 (release), REVISION: 4.1", None, ["flash JetPack 6.1 or later, which has TensorRT 10.3"]),
    ],
)
def test_jetson_errors_have_fixes(get_diagnostics, tmp_path, monkeypatch, release, bindings_version, expected_fixes):
    (tmp_path / "release").write_text(f"# {release}, GCID: 1, BOARD: generic, EABI: aarch64\n")
    monkeypatch.setattr(jetson, "RELEASE_FILE", tmp_path / "release")
    package_versions = {"cuda-bindings": bindings_version}
    *diagnostics, gstreamer = get_diagnostics(package_versions, "JetPack", "CUDA bindings", "GStreamer")
    assert [diagnostic.fix for diagnostic in diagnostics if diagnostic.fix] == expected_fixes
    assert gstreamer.subject == "GStreamer"
    assert bool(gstreamer.fix) == ("not available" in gstreamer.state)


def test_conflicting_onnx_runtime_packages_are_reported(get_diagnostics):
    diagnostics = get_diagnostics({"onnxruntime": "1.32", "onnxruntime-gpu": "1.32"}, "ONNX Runtime")
    assert any("both installed" in diagnostic.state and "uninstall" in diagnostic.fix for diagnostic in diagnostics)


def test_single_opencv_package_needs_no_fix(get_diagnostics):
    assert not any(diagnostic.fix for diagnostic in get_diagnostics({"opencv-python-headless": "5.1.0.95"}, "OpenCV"))


def test_opencv_conflict_fix_reinstalls_gui_package(get_diagnostics):
    package_versions = {"opencv-python-headless": "5.1.0.95", "opencv-python": "4.11.0.86"}
    assert get_diagnostics(package_versions, "OpenCV")[0].fix == (
        "pip uninstall -y opencv-python opencv-python-headless, then pip install opencv-python==4.11.0.86"
    )


def test_old_driver_fix_uninstalls_all_cuda_13_packages(get_diagnostics, monkeypatch):
    monkeypatch.setattr(diagnosis, "get_driver_version", lambda: 12080)
    fix = get_diagnostics(CUDA_13_PACKAGES, "Driver")[0].fix
    assert fix.endswith(f'pip uninstall -y {" ".join(sorted(CUDA_13_PACKAGES))}, then pip install ".[gpu-cuda12]"')


@pytest.mark.parametrize(
    ("driver_version", "package_versions", "needs_fix"),
    [
        (12080, {"tensorrt-cu12": "11.4", "onnxruntime-gpu": "1.32.0"}, True),
        (12080, {"tensorrt-cu12": "11.4", "onnxruntime-gpu": "1.26.0"}, False),
        (13000, CUDA_13_PACKAGES, False),
    ],
)
def test_driver_must_support_packages(get_diagnostics, monkeypatch, driver_version, package_versions, needs_fix):
    monkeypatch.setattr(diagnosis, "get_driver_version", lambda: driver_version)
    assert bool(get_diagnostics(package_versions, "Driver")[0].fix) == needs_fix


@pytest.mark.parametrize(
    ("has_vnni", "package_versions", "expected_engine"),
    [(True, {"openvino": "2026.5"}, "OpenVINO"), (False, {"openvino": "2026.5"}, "ONNX"), (True, {}, "ONNX")],
)
def test_cpu_engine_is_reported(get_diagnostics, monkeypatch, has_vnni, package_versions, expected_engine):
    monkeypatch.setattr("tclds_rt.backends.openvino.backbone.has_avx512_vnni", lambda: has_vnni)
    assert get_diagnostics(package_versions, "CPU engine")[0].state.startswith(expected_engine)


@pytest.mark.slow
def test_diagnostics_do_not_import_openvino():
    script = "import sys; from tclds_rt.cli.diagnosis import run_diagnostics; run_diagnostics(); print(*sys.modules)"
    module_names = subprocess.check_output([sys.executable, "-c", script], text=True).split()
    assert [name for name in module_names if name.startswith("openvino")] == []
