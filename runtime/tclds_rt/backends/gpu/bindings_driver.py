"""Implements `Driver` with NVIDIA's `cuda.bindings`, whose calls return a status instead of raising."""

import ctypes
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from cuda.bindings import driver as cu

from tclds_rt.backends.gpu.device import NoGpuError, Resource, Step
from tclds_rt.errors import TcldsError

_MAX_DEVICE_NAME_BYTES = 256


class CudaCallError(TcldsError):
    """A CUDA driver call failed. `reason` names the function and its status."""

    def __init__(self, function_name: str, status_name: str) -> None:
        self.reason = f"CUDA: {function_name} failed with {status_name}"
        super().__init__(f"{self.reason}. Run `tclds-rt doctor`")


def _call_cuda(function: Callable[..., tuple[Any, ...]], *arguments: Any) -> Any:
    """Call `function` with `arguments`, and return its results without the status, or raise CudaCallError."""
    status, *values = function(*arguments)
    if status != cu.CUresult.CUDA_SUCCESS:
        raise CudaCallError(function.__name__, status.name)
    return values[0] if len(values) == 1 else values


class _Handle(NamedTuple):
    destroy: Callable[[Any], object]
    handle: Any

    def free(self) -> None:
        self.destroy(self.handle)  # The status is ignored, since no recovery is possible.


class BindingsDriver:
    library = "cuda-bindings"

    def __init__(self, device_index: int) -> None:
        self._device = _call_cuda(cu.cuDeviceGet, device_index)
        major, minor, self.multiprocessors, integrated = (
            _call_cuda(
                cu.cuDeviceGetAttribute, getattr(cu.CUdevice_attribute, f"CU_DEVICE_ATTRIBUTE_{name}"), self._device
            )
            for name in ("COMPUTE_CAPABILITY_MAJOR", "COMPUTE_CAPABILITY_MINOR", "MULTIPROCESSOR_COUNT", "INTEGRATED")
        )
        self.name = _call_cuda(cu.cuDeviceGetName, _MAX_DEVICE_NAME_BYTES, self._device).split(b"\0")[0].decode()
        self.capability = (major, minor)
        self.integrated = bool(integrated)
        self._context = _call_cuda(cu.cuDevicePrimaryCtxRetain, self._device)
        self.push()
        try:
            self._stream = _call_cuda(cu.cuStreamCreate, cu.CUstream_flags.CU_STREAM_NON_BLOCKING.value)
            self._prefetch_stream = _call_cuda(cu.cuStreamCreate, cu.CUstream_flags.CU_STREAM_NON_BLOCKING.value)
            self._event = _call_cuda(cu.cuEventCreate, cu.CUevent_flags.CU_EVENT_DISABLE_TIMING.value)
        finally:
            self.pop()
        self.stream = int(self._stream)

    def push(self) -> None:
        _call_cuda(cu.cuCtxPushCurrent, self._context)

    def pop(self) -> None:
        _call_cuda(cu.cuCtxPopCurrent)

    def allocate(self, size: int) -> tuple[int, Resource]:
        pointer = _call_cuda(cu.cuMemAlloc, size)
        return int(pointer), _Handle(cu.cuMemFree, pointer)

    def allocate_pinned(self, size: int) -> tuple[np.ndarray, Resource]:
        pointer = _call_cuda(cu.cuMemHostAlloc, size, 0)
        array = np.ctypeslib.as_array((ctypes.c_uint8 * size).from_address(pointer))
        return array, _Handle(cu.cuMemFreeHost, pointer)

    def upload(self, address: int, host: np.ndarray) -> None:
        _call_cuda(cu.cuMemcpyHtoDAsync, address, host.ctypes.data, host.nbytes, self._stream)

    def download(self, host: np.ndarray, address: int) -> None:
        _call_cuda(cu.cuMemcpyDtoHAsync, host.ctypes.data, address, host.nbytes, self._stream)

    def synchronize(self) -> None:
        _call_cuda(cu.cuStreamSynchronize, self._stream)

    def prefetch(self, address: int, host: np.ndarray) -> None:
        _call_cuda(cu.cuMemcpyHtoDAsync, address, host.ctypes.data, host.nbytes, self._prefetch_stream)

    def synchronize_prefetch(self) -> None:
        _call_cuda(cu.cuStreamSynchronize, self._prefetch_stream)

    def record_event(self) -> None:
        _call_cuda(cu.cuEventRecord, self._event, self._stream)

    def synchronize_event(self) -> None:
        _call_cuda(cu.cuEventSynchronize, self._event)

    def get_used_memory(self) -> int:
        free_bytes, total_bytes = _call_cuda(cu.cuMemGetInfo)
        return total_bytes - free_bytes

    def capture_graph(self, enqueue: Step) -> tuple[Step, Resource] | None:
        # The thread-local mode lets other threads use CUDA during the capture.
        _call_cuda(cu.cuStreamBeginCapture, self._stream, cu.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_THREAD_LOCAL)
        try:
            enqueue()
        except TcldsError:
            return None
        finally:
            status, graph = cu.cuStreamEndCapture(self._stream)
            if status == cu.CUresult.CUDA_SUCCESS:
                status, executable = cu.cuGraphInstantiate(graph, 0)
                cu.cuGraphDestroy(graph)
        if status != cu.CUresult.CUDA_SUCCESS:
            return None
        graph_handle = _Handle(cu.cuGraphExecDestroy, executable)
        return lambda: _call_cuda(cu.cuGraphLaunch, executable, self._stream), graph_handle

    def release(self) -> None:
        self.push()
        cu.cuEventDestroy(self._event)
        cu.cuStreamDestroy(self._prefetch_stream)
        cu.cuStreamDestroy(self._stream)
        self.pop()
        cu.cuDevicePrimaryCtxRelease(self._device)


def open_device(device_index: int) -> BindingsDriver:
    try:
        _call_cuda(cu.cuInit, 0)
    except CudaCallError as error:
        raise NoGpuError(f"no NVIDIA GPU can be used ({error.reason})") from error
    except RuntimeError as error:  # The driver library is missing or too old. Later lines list search paths.
        raise NoGpuError(f"no NVIDIA GPU can be used ({str(error).splitlines()[0]})") from error
    if not 0 <= device_index < (device_count := _call_cuda(cu.cuDeviceGetCount)):
        raise TcldsError(f"there is no GPU {device_index}: this machine has {device_count}, indexed from 0")
    return BindingsDriver(device_index)
