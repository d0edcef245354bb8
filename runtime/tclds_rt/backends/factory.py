"""Opens the requested back end, or the fastest one that passes its self-check."""

import logging
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from tclds_rt.backends.base import Backend, PrecisionError, Scorer
from tclds_rt.backends.cpu import CpuBackend
from tclds_rt.backends.gpu.device import Driver, NoGpuError, has_nvidia_driver, open_driver
from tclds_rt.backends.openvino.backbone import is_openvino_preferred
from tclds_rt.backends.openvino.backend import open_openvino
from tclds_rt.backends.self_check import MismatchError, verify_backend, verify_backend_once
from tclds_rt.bundle.reading import (
    CPU_BACKBONE_FILES,
    GPU_BACKBONE_FILES,
    STATIC_INT8_FILE,
    DamagedBundleError,
    Network,
)
from tclds_rt.errors import TcldsError

if TYPE_CHECKING:
    from tclds_rt.backends.gpu.backend import GpuBackend

_GPU_BACKENDS = ("tensorrt", "cuda")  # Fastest first.
BACKENDS = ("auto", *_GPU_BACKENDS, "cpu")
PRECISIONS = ("int8", "fp16", "fp32")  # In fallback order.
_MAX_THREAD_COUNT = 1024

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class BackendOptions:
    backend: str = "auto"
    """One of `BACKENDS`. Only "auto" falls back to another back end."""
    device: int = 0
    """The GPU index."""
    precision: str | None = None
    """One of `PRECISIONS`. None starts from the manifest's default, and falls back if that fails."""
    threads: int | None = None
    """The number of CPU inference threads. None uses one per physical core."""
    build_engines: bool = True
    """Whether missing TensorRT engines may be built."""
    ship_engines_to: Path | None = None
    """A bundle directory that receives a copy of the TensorRT engines."""
    retry_builds: bool = False
    """Whether to retry TensorRT builds that have a recorded failure."""

    def __post_init__(self) -> None:
        if self.backend not in BACKENDS:
            raise TcldsError(f"unknown back end {self.backend!r}: use one of {', '.join(BACKENDS)}")
        if self.precision not in (None, *PRECISIONS):
            raise TcldsError(f"unknown precision {self.precision!r}: use one of {', '.join(PRECISIONS)}")
        if not isinstance(self.device, int) or self.device < 0:
            raise TcldsError(f"device must be a GPU index of 0 or more, not {self.device!r}")
        if self.threads is not None and not (isinstance(self.threads, int) and 1 <= self.threads <= _MAX_THREAD_COUNT):
            raise TcldsError(f"threads must be from 1 to {_MAX_THREAD_COUNT}, not {self.threads!r}")


def open_backend(network: Network, options: BackendOptions, scorer: Scorer) -> Backend:
    """Return a back end for `network`, as `options` selects. `scorer` runs the score graph on the CPU."""
    if options.backend in _GPU_BACKENDS:
        return _open_gpu_backend(options.backend, network, options, scorer)
    if options.backend == "auto" and network.manifest.target != "cpu":
        for backend_name in _GPU_BACKENDS:
            try:
                return _open_gpu_backend(backend_name, network, options, scorer)
            except DamagedBundleError:
                raise
            except NoGpuError as error:
                log.log(logging.WARNING if has_nvidia_driver() else logging.DEBUG, "Not using the GPU: %s", error)
                break
            except TcldsError as error:
                log.warning("Not using %s: %s", backend_name, error)
    return _open_cpu_backend(network, options, scorer)


def _open_cpu_backend(network: Network, options: BackendOptions, scorer: Scorer) -> CpuBackend:
    """Use OpenVINO where it is faster, else ONNX Runtime. Fall back to FP32 if the default INT8 is wrong here."""
    from tclds_rt.backends.onnx_runtime.backbone import OnnxRuntimeBackbone  # Loads ONNX Runtime.

    precision = options.precision or network.manifest.cpu_precision
    available = [name for name, file_name in CPU_BACKBONE_FILES.items() if file_name in network]
    if precision not in available:
        raise TcldsError(f"{network.directory} has no {precision} graph for the CPU: use {' or '.join(available)}")

    def open_onnx_runtime(precision: str) -> CpuBackend:
        backbone = OnnxRuntimeBackbone(network, CPU_BACKBONE_FILES[precision], options.threads)
        return CpuBackend(backbone, precision, scorer, network.preprocessor)

    if precision == "int8":
        if is_openvino_preferred(network):
            try:
                backend = open_openvino(network, scorer, options.threads)
                return verify_backend_once(backend, network, scorer, STATIC_INT8_FILE)
            except DamagedBundleError:
                raise
            except TcldsError as error:
                log.warning("Not using OpenVINO: %s", error)
        try:
            return verify_backend_once(open_onnx_runtime("int8"), network, scorer, CPU_BACKBONE_FILES["int8"])
        except MismatchError as error:
            if options.precision:
                raise
            log.warning("%s; falling back to fp32", error)
    return open_onnx_runtime("fp32")


def _open_gpu_backend(backend_name: str, network: Network, options: BackendOptions, scorer: Scorer) -> "GpuBackend":
    if network.manifest.target == "cpu":
        raise TcldsError(
            f"{network.directory} was exported for the CPU only: export it with --target jetson or datacenter"
        )
    available = [
        precision
        for precision in PRECISIONS
        if GPU_BACKBONE_FILES[precision] in network and (backend_name, precision) != ("cuda", "int8")
    ]
    if options.precision and options.precision not in available:
        raise TcldsError(
            f"{network.directory} has no {options.precision} graph for {backend_name}: use {' or '.join(available)}"
        )
    fallback_order = PRECISIONS[PRECISIONS.index(network.manifest.gpu_precision) :]
    precisions = [options.precision] if options.precision else [name for name in fallback_order if name in available]

    driver = open_driver(options.device)
    try:
        backend = _open_with_fallback(backend_name, network, driver, options, scorer, precisions)
    except BaseException:
        driver.release()
        raise
    backend.owns_driver = True
    return backend


def _open_with_fallback(
    backend_name: str, network: Network, driver: Driver, options: BackendOptions, scorer: Scorer, precisions: list[str]
) -> "GpuBackend":
    """Return the back end in the first of `precisions` that passes the self-check."""
    precision, *fallbacks = precisions
    try:
        if backend_name == "tensorrt":
            from tclds_rt.backends.tensorrt.engines import BuildPolicy, open_tensorrt

            policy = BuildPolicy(options.build_engines, options.retry_builds, options.ship_engines_to)
            return open_tensorrt(network, scorer, driver, precision, policy)
        from tclds_rt.backends.onnx_runtime.cuda import open_cuda

        return verify_backend(open_cuda(network, driver, options.device, precision), network, scorer)
    except PrecisionError as error:
        if not fallbacks:
            raise
        log.warning("%s; falling back to %s", error, fallbacks[0])
    return _open_with_fallback(backend_name, network, driver, options, scorer, fallbacks)
