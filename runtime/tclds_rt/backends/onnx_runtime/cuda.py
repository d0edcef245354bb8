"""Runs graphs with ONNX Runtime's CUDA provider, using IO binding and the provider's CUDA graph capture."""

from collections.abc import Callable, Mapping
from typing import Any

import onnx

from tclds_rt.backends.device_graphs import read_device_graph
from tclds_rt.backends.gpu.backend import GpuBackend
from tclds_rt.backends.gpu.device import Arena, Buffer, Driver, Step, UnavailableError
from tclds_rt.backends.gpu.worker import Worker
from tclds_rt.backends.onnx_runtime.sessions import create_session_options, ort
from tclds_rt.bundle.graphs.editing import with_batch_size
from tclds_rt.bundle.graphs.fp16 import convert_to_fp16
from tclds_rt.bundle.graphs.fusion import fuse_attention
from tclds_rt.bundle.reading import GPU_BACKBONE_FILES, Network
from tclds_rt.errors import REINSTALL_GPU_COMMAND, TcldsError

CUDA_PROVIDER = "CUDAExecutionProvider"
_LOG_SEVERITY_ERROR = 3


class _BoundSession:
    """A session whose tensors are bound to `buffers`. Its arena frees it before the driver's stream is destroyed."""

    def __init__(
        self, graph: bytes, buffers: Mapping[str, Buffer], driver: Driver, device_index: int, use_tf32: bool
    ) -> None:
        options = create_session_options(threads=1)
        for axis, name in (("batch", "descriptors"), ("classes", "present")):
            if name in buffers:  # Static shapes remove the CPU shape operators, which graph capture forbids.
                options.add_free_dimension_override_by_name(axis, len(buffers[name].host))
        provider_options = {
            "device_id": str(device_index),
            "user_compute_stream": str(driver.stream),
            "enable_cuda_graph": "1",
            "use_tf32": "1" if use_tf32 else "0",
        }
        self._session: Any = ort.InferenceSession(
            graph, options, providers=[(CUDA_PROVIDER, provider_options)], enable_fallback=0
        )
        if CUDA_PROVIDER not in self._session.get_providers():
            raise TcldsError(
                f"the CUDA provider did not load, which usually means that cuDNN is missing: {REINSTALL_GPU_COMMAND}"
            )
        self._session.disable_fallback()
        self._binding = self._session.io_binding()
        for tensors, bind_tensor in (
            (self._session.get_inputs(), self._binding.bind_input),
            (self._session.get_outputs(), self._binding.bind_output),
        ):
            for tensor in tensors:
                host, address = buffers[tensor.name]
                bind_tensor(tensor.name, "cuda", device_index, host.dtype.type, host.shape, address)
        self._run_options = ort.RunOptions()
        self._run_options.add_run_config_entry("disable_synchronize_execution_providers", "1")

    def enqueue(self) -> None:
        self._session.run_with_iobinding(self._binding, self._run_options)

    def free(self) -> None:
        self._binding = self._session = None


class _SessionProxy:
    """Makes all calls to a session on the thread of `worker`.

    ONNX Runtime captures a graph and creates handles for each thread that runs a session, and never releases them.
    """

    def __init__(self, worker: Worker, create_session: Callable[[], _BoundSession]) -> None:
        self._worker = worker
        self._session = worker.call(create_session)

    def enqueue(self) -> None:
        self._worker.call(self._session.enqueue)

    def free(self) -> None:
        self._worker.call(self._session.free)


class _OrtProgram:
    """Implements `Program` with one session for each binding."""

    manages_cuda_graph = True

    def __init__(self, graph: bytes, device_index: int, worker: Worker, use_tf32: bool) -> None:
        self._graph = graph
        self._device_index = device_index
        self._worker = worker
        self._use_tf32 = use_tf32

    def bind(self, buffers: Mapping[str, Buffer], arena: Arena) -> Step:
        try:
            session = _SessionProxy(
                self._worker,
                lambda: _BoundSession(self._graph, buffers, arena.driver, self._device_index, self._use_tf32),
            )
            arena.add_resource(session)
            session.enqueue()
        except Exception as error:  # ONNX Runtime's errors have no common base class.
            raise TcldsError(f"ONNX Runtime cannot run on this GPU: {' '.join(str(error).split())}") from error
        return session.enqueue


def is_cuda_provider_loadable() -> bool:
    """Return whether a session can load the CUDA provider. `get_available_providers` only lists what is compiled in."""
    ort.preload_dlls()
    model = onnx.parser.parse_model('<ir_version: 9, opset_import: ["": 18]> g (float x) => (float y) {y = Neg(x)}')
    session = ort.InferenceSession(model.SerializeToString(), create_session_options(), providers=[CUDA_PROVIDER])
    return CUDA_PROVIDER in session.get_providers()


def open_cuda(network: Network, driver: Driver, device_index: int, precision: str) -> GpuBackend:
    """Return an unverified back end that runs `network` in `precision`. `driver` must be that of GPU `device_index`."""
    if CUDA_PROVIDER not in ort.get_available_providers():
        raise UnavailableError(f"this ONNX Runtime has no CUDA provider: {REINSTALL_GPU_COMMAND}")
    ort.preload_dlls()
    ort.set_default_logger_severity(_LOG_SEVERITY_ERROR)  # Each session would warn that the provider is not a plug-in.
    # The bundle's FP16 graph is for TensorRT. This provider is faster with fused attention and no casts around norms.
    backbone = onnx.load_from_string(network.read(GPU_BACKBONE_FILES["fp32"]))
    if precision == "fp16":
        backbone = convert_to_fp16(backbone, network.manifest.beyond_fp16, cast_norms=False)
    if precision == "fp16" and not network.manifest.beyond_fp16:
        backbone = fuse_attention(backbone)
    worker = Worker(driver)

    def load_program(graph_name: str, batch_size: int) -> _OrtProgram:
        if graph_name != GPU_BACKBONE_FILES[precision]:
            return _OrtProgram(read_device_graph(network, graph_name, batch_size), device_index, worker, use_tf32=False)
        graph = with_batch_size(backbone, batch_size).SerializeToString()
        return _OrtProgram(graph, device_index, worker, use_tf32=precision != "fp32")

    return GpuBackend("cuda", precision, driver, network, GPU_BACKBONE_FILES[precision], load_program)
