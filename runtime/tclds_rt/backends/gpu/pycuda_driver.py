"""Implements `Driver` with pycuda, which does not support CUDA graph capture."""

import functools
import threading
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

import numpy as np
import pycuda.driver as cu

from tclds_rt.backends.gpu.device import NoGpuError, Resource, Step
from tclds_rt.errors import TcldsError

Arguments = ParamSpec("Arguments")
ResultT = TypeVar("ResultT")

_STREAM_NON_BLOCKING = 1  # CU_STREAM_NON_BLOCKING, which pycuda does not export.
_contexts: dict[int, Any] = {}  # Keyed by device index.
_contexts_lock = threading.Lock()


def _translate_errors(function: Callable[Arguments, ResultT]) -> Callable[Arguments, ResultT]:
    @functools.wraps(function)
    def wrapper(*arguments: Arguments.args, **keywords: Arguments.kwargs) -> ResultT:
        try:
            return function(*arguments, **keywords)
        except cu.Error as error:
            raise TcldsError(f"CUDA: {error}. Run `tclds-rt doctor`") from error

    return wrapper


def _get_primary_context(device_index: int) -> Any:
    """Return the primary context of GPU `device_index`, retained for the life of the process.

    pycuda detaches a context when it is garbage collected, which leaves a primary context pushed.
    """
    with _contexts_lock:
        if device_index not in _contexts:
            _contexts[device_index] = cu.Device(device_index).retain_primary_context()
        return _contexts[device_index]


class PycudaDriver:
    library = "pycuda"

    @_translate_errors
    def __init__(self, device_index: int) -> None:
        device = cu.Device(device_index)
        self.name = device.name()
        self.capability = device.compute_capability()
        self.integrated = bool(device.get_attribute(cu.device_attribute.INTEGRATED))
        self.multiprocessors = device.get_attribute(cu.device_attribute.MULTIPROCESSOR_COUNT)
        # `pycuda.autoinit` would create a context that torch cannot share.
        self._context = _get_primary_context(device_index)
        self.push()
        try:
            self._stream = cu.Stream(_STREAM_NON_BLOCKING)
            self._prefetch_stream = cu.Stream(_STREAM_NON_BLOCKING)
            self._event = cu.Event(cu.event_flags.DISABLE_TIMING)
        finally:
            self.pop()
        self.stream = self._stream.handle

    def push(self) -> None:
        self._context.push()

    def pop(self) -> None:
        self._context.pop()

    @_translate_errors
    def allocate(self, size: int) -> tuple[int, Resource]:
        allocation = cu.mem_alloc(size)
        return int(allocation), allocation

    @_translate_errors
    def allocate_pinned(self, size: int) -> tuple[np.ndarray, Resource]:
        array = cu.pagelocked_empty(size, np.uint8)
        return array, array.base

    @_translate_errors
    def upload(self, address: int, host: np.ndarray) -> None:
        cu.memcpy_htod_async(address, host, self._stream)

    @_translate_errors
    def download(self, host: np.ndarray, address: int) -> None:
        cu.memcpy_dtoh_async(host, address, self._stream)

    @_translate_errors
    def synchronize(self) -> None:
        self._stream.synchronize()

    @_translate_errors
    def prefetch(self, address: int, host: np.ndarray) -> None:
        cu.memcpy_htod_async(address, host, self._prefetch_stream)

    @_translate_errors
    def synchronize_prefetch(self) -> None:
        self._prefetch_stream.synchronize()

    @_translate_errors
    def record_event(self) -> None:
        self._event.record(self._stream)

    @_translate_errors
    def synchronize_event(self) -> None:
        self._event.synchronize()

    def get_used_memory(self) -> int:
        free_bytes, total_bytes = cu.mem_get_info()
        return total_bytes - free_bytes

    def capture_graph(self, enqueue: Step) -> None:
        return None

    def release(self) -> None:
        self.push()
        del self._event, self._prefetch_stream, self._stream
        self.pop()


def open_device(device_index: int) -> PycudaDriver:
    try:
        cu.init()
    except cu.Error as error:
        raise NoGpuError(f"no NVIDIA GPU can be used ({error})") from error
    if not 0 <= device_index < (device_count := cu.Device.count()):
        raise TcldsError(f"there is no GPU {device_index}: this machine has {device_count}, indexed from 0")
    return PycudaDriver(device_index)
