"""Checks the machine's drivers and packages for `tclds-rt doctor`, and gives the fix for each error."""

import importlib.metadata
import platform
import re
from collections.abc import Iterator
from dataclasses import dataclass

from tclds_rt.backends.gpu.device import NoGpuError, get_driver_version, has_nvidia_driver, open_driver
from tclds_rt.backends.gpu.jetson import is_jetson, read_jetpack_version
from tclds_rt.backends.onnx_runtime.library import OfflineCoresError, load_onnx_runtime
from tclds_rt.backends.tensorrt.library import TensorRTImportError, load_library
from tclds_rt.errors import REINSTALL_GPU_COMMAND, TcldsError, require_module

# In order of descending functionality.
_OPENCV_PACKAGES = (
    "opencv-contrib-python",
    "opencv-python",
    "opencv-contrib-python-headless",
    "opencv-python-headless",
)
_GPU_PACKAGE_PATTERN = re.compile(
    r"tensorrt(-rtx)?(-cu1\d(-bindings|-libs)?)?|onnxruntime(-gpu)?|cuda-bindings|nvidia-cudnn-cu1\d"
)
_JETPACK_OPENCV_FIX = (
    "pip uninstall opencv-python opencv-python-headless; pip install 'numpy<2'; use --system-site-packages"
)
_INSTALL_CPU_COMMAND = 'pip install ".[cpu]"'
_MIN_JETSON_LINUX_RELEASE = (36, 4)  # JetPack 6.1.
_MIN_COMPUTE_CAPABILITY = (7, 5)  # Turing.
_CUDA_13_DRIVER_VERSION = 13000  # The driver encodes its CUDA version as 1000 * major + 10 * minor.
# The first releases that are built for CUDA 13.
_CUDA_13_BINDINGS_RELEASE = (13,)
_CUDA_13_ONNX_RUNTIME_RELEASE = (1, 27)


@dataclass(frozen=True)
class Diagnostic:
    """The state of one component. The field names are JSON keys."""

    subject: str
    state: str
    fix: str | None = None
    """How to fix the component, or None if it has no error."""


def run_diagnostics(device: int = 0) -> list[Diagnostic]:
    """Return the diagnostics of this machine and the GPU `device`. Without a GPU, missing GPU software is no error."""
    return [
        Diagnostic("Python", f"{platform.python_version()} on {platform.system()} {platform.machine()}"),
        *_check_jetpack(),
        _check_gpu(device),
        *_check_driver(),
        _check_tensorrt(),
        *_check_onnx_runtime(),
        _check_cpu_engine(),
        *_check_opencv_conflict(),
        *_check_opencv(),
    ]


def _get_version(package: str) -> str | None:
    return next((distribution.version for distribution in importlib.metadata.distributions(name=package)), None)


def _get_release(package: str) -> tuple[int, ...]:
    """Return the major and minor version of `package`, or an empty tuple if it is not installed."""
    return tuple(map(int, re.findall(r"\d+", _get_version(package) or "")[:2]))


def _list_installed_packages() -> set[str]:
    names = (distribution.name or "" for distribution in importlib.metadata.distributions())
    return {re.sub(r"[-_.]+", "-", name).lower() for name in names}


def _check_jetpack() -> Iterator[Diagnostic]:
    if not (version := read_jetpack_version()):
        yield Diagnostic("JetPack", "none: this is not a Jetson")
        return
    major, linux_release = version
    fix = "flash JetPack 6.1 or later, which has TensorRT 10.3" if linux_release < _MIN_JETSON_LINUX_RELEASE else None
    yield Diagnostic("JetPack", f"{major} (Jetson Linux {linux_release[0]}.{linux_release[1]})", fix)
    if major == "6" and _get_release("cuda-bindings") >= _CUDA_13_BINDINGS_RELEASE:
        state = "built for CUDA 13, but JetPack 6 has CUDA 12"
        yield Diagnostic("CUDA bindings", state, "pip install 'cuda-bindings<13'")


def _check_gpu(device: int) -> Diagnostic:
    try:
        driver = open_driver(device)
    except TcldsError as error:
        hint = "check that nvidia-smi works, that you are in the video group, and that cuda-bindings matches the driver"
        return Diagnostic("GPU", str(error), hint if has_nvidia_driver() else None)
    driver.release()
    major, minor = driver.capability
    state = (
        f"{driver.name}, compute capability {major}.{minor}, {driver.multiprocessors} multiprocessors, "
        f"through {driver.library}"
    )
    is_supported = driver.capability >= _MIN_COMPUTE_CAPABILITY
    return Diagnostic("GPU", state, None if is_supported else "use --backend cpu: TensorRT requires Turing or newer")


def _check_driver() -> Iterator[Diagnostic]:
    try:
        version = get_driver_version()
    except NoGpuError:
        return
    state = f"CUDA {version // 1000}.{version % 1000 // 10}"
    packages = sorted(filter(_GPU_PACKAGE_PATTERN.fullmatch, _list_installed_packages()))
    has_cuda_13_packages = (
        any("-cu13" in name for name in packages if name.startswith("tensorrt"))
        or _get_release("onnxruntime-gpu") >= _CUDA_13_ONNX_RUNTIME_RELEASE
        or _get_release("cuda-bindings") >= _CUDA_13_BINDINGS_RELEASE
    )
    if version >= _CUDA_13_DRIVER_VERSION or is_jetson() or not has_cuda_13_packages:
        yield Diagnostic("Driver", state)
        return
    # The CUDA 12 and 13 builds of a package share files, so all must be uninstalled before any is installed.
    fix = (
        f'update the driver to 580 or later; or pip uninstall -y {" ".join(packages)}, then pip install ".[gpu-cuda12]"'
    )
    yield Diagnostic("Driver", f"{state}, but packages for CUDA 13 are installed", fix)


def _check_tensorrt() -> Diagnostic:
    try:
        return Diagnostic("TensorRT", load_library().title)
    except TensorRTImportError as error:
        return Diagnostic("TensorRT", error.reason, error.fix if has_nvidia_driver() else None)


def _check_onnx_runtime() -> Iterator[Diagnostic]:
    try:
        ort = load_onnx_runtime()
    except OfflineCoresError as error:
        yield Diagnostic("ONNX Runtime", error.reason, error.fix)
        return
    except TcldsError as error:
        yield Diagnostic("ONNX Runtime", f"cannot be imported ({error.__cause__})", _INSTALL_CPU_COMMAND)
        return
    providers = [name.removesuffix("ExecutionProvider") for name in ort.get_available_providers()]
    yield Diagnostic("ONNX Runtime", f"{ort.__version__}, built with the providers {', '.join(providers)}")
    if _get_version("onnxruntime") and _get_version("onnxruntime-gpu"):
        state = "the CPU and GPU packages are both installed, and overwrite each other"
        yield Diagnostic("ONNX Runtime", state, REINSTALL_GPU_COMMAND)
    if "CUDA" in providers and has_nvidia_driver():
        from tclds_rt.backends.onnx_runtime.cuda import is_cuda_provider_loadable

        if is_cuda_provider_loadable():
            yield Diagnostic("CUDA provider", "loads")
        else:
            yield Diagnostic("CUDA provider", "does not load", REINSTALL_GPU_COMMAND)


def _check_cpu_engine() -> Diagnostic:
    """Return the engine of the CPU back end without importing OpenVINO, which would load its telemetry."""
    try:
        load_onnx_runtime()
        from tclds_rt.backends.openvino.backbone import has_avx512_vnni
    except TcldsError:
        return Diagnostic("CPU engine", "none until ONNX Runtime and OpenCV both load")
    if not has_avx512_vnni():
        state = "ONNX Runtime"
    elif version := _get_version("openvino"):
        state = f"OpenVINO {version} for INT8 transformers; ONNX Runtime for other models"
    else:
        state = "ONNX Runtime. This CPU has AVX-512 VNNI, so pip install openvino makes it faster"
    return Diagnostic("CPU engine", state)


def _check_opencv_conflict() -> Iterator[Diagnostic]:
    if len(packages := [name for name in _OPENCV_PACKAGES if _get_version(name)]) > 1:
        # The packages share one directory, so uninstalling one breaks the others.
        fix = f"pip uninstall -y {' '.join(packages)}, then pip install {packages[0]}=={_get_version(packages[0])}"
        state = f"{' and '.join(packages)} overwrite each other, which can break cv2.imshow"
        yield Diagnostic("OpenCV", state, _JETPACK_OPENCV_FIX if is_jetson() else fix)


def _check_opencv() -> Iterator[Diagnostic]:
    try:
        cv2 = require_module("cv2")
    except TcldsError as error:
        fix = _JETPACK_OPENCV_FIX if is_jetson() else _INSTALL_CPU_COMMAND
        yield Diagnostic("OpenCV", f"cannot be imported ({error.__cause__})", fix)
        return
    yield Diagnostic("OpenCV", f"{cv2.__version__}, with numpy {_get_version('numpy')}")
    from tclds_rt.video.sources import has_gstreamer

    if has_gstreamer():
        yield Diagnostic("GStreamer", "available in OpenCV")
    else:
        state = "not available in OpenCV; only CSI cameras and pipelines require it"
        yield Diagnostic("GStreamer", state, _JETPACK_OPENCV_FIX if is_jetson() else None)
