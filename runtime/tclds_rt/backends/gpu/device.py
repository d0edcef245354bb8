"""Abstracts one GPU: its primary context, streams and buffers. Two `Driver` implementations make the CUDA calls."""

import ctypes
import os
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import NamedTuple, Protocol, TypeAlias

import numpy as np

from tclds_rt.backends.gpu.jetson import is_jetson
from tclds_rt.errors import INSTALL_GPU_COMMAND, TcldsError, import_native_module

Step: TypeAlias = Callable[[], None]
"""Enqueues work on the driver's stream."""
Upload: TypeAlias = Callable[[int, np.ndarray], None]
"""`Driver.upload` or `Driver.prefetch`."""
_DRIVER_MODULES = {
    "cuda-bindings": "tclds_rt.backends.gpu.bindings_driver",
    "pycuda": "tclds_rt.backends.gpu.pycuda_driver",
}


class UnavailableError(TcldsError):
    """Hardware or software that a back end requires is missing, as opposed to present but failing."""


class NoGpuError(UnavailableError):
    """No usable GPU is available."""


class Resource(Protocol):
    """An allocation, CUDA graph or execution context that must be freed explicitly."""

    def free(self) -> None: ...


class Driver(Protocol):
    """The CUDA driver calls for one GPU. Sizes are in bytes, and copies are asynchronous on `stream`.

    Every method except `push` and `release` requires the context to be current.
    """

    library: str
    name: str
    capability: tuple[int, int]
    multiprocessors: int
    integrated: bool
    stream: int

    def push(self) -> None: ...
    def pop(self) -> None: ...
    def allocate(self, size: int) -> tuple[int, Resource]: ...
    def allocate_pinned(self, size: int) -> tuple[np.ndarray, Resource]: ...
    def upload(self, address: int, host: np.ndarray) -> None: ...
    def download(self, host: np.ndarray, address: int) -> None: ...
    def synchronize(self) -> None: ...
    def get_used_memory(self) -> int: ...
    def release(self) -> None: ...

    def prefetch(self, address: int, host: np.ndarray) -> None:
        """Upload `host` to `address` on a second stream, concurrently with the work on `stream`."""

    def synchronize_prefetch(self) -> None: ...

    def record_event(self) -> None:
        """Mark the work enqueued on `stream` so far, for `synchronize_event` to wait for."""

    def synchronize_event(self) -> None: ...

    def capture_graph(self, enqueue: Step) -> tuple[Step, Resource] | None:
        """Capture the work of `enqueue` as a CUDA graph. Return its launch function and its handle, or None."""


class Buffer(NamedTuple):
    """Device memory at `address`, and a pinned `host` array of the same size."""

    host: np.ndarray
    address: int


class Arena:
    """Owns resources, and frees them together in reverse order."""

    def __init__(self, driver: Driver) -> None:
        self.driver = driver
        self._resources: list[Resource] = []

    def add_resource(self, resource: Resource) -> None:
        self._resources.append(resource)

    def allocate_scratch(self, size: int) -> int:
        """Return the address of `size` bytes of uninitialized device memory."""
        address, allocation = self.driver.allocate(max(size, 1))
        self.add_resource(allocation)
        return address

    def allocate_buffer(self, shape: tuple[int, ...], dtype: type = np.float32) -> Buffer:
        """Return a zero-filled buffer of `shape` and `dtype`."""
        size = int(np.prod(shape)) * np.dtype(dtype).itemsize
        pinned, allocation = self.driver.allocate_pinned(size)
        self.add_resource(allocation)
        pinned[:] = 0
        buffer = Buffer(pinned.view(dtype).reshape(shape), self.allocate_scratch(size))
        self.driver.upload(buffer.address, buffer.host)  # Otherwise a warm-up run could read uninitialized NaNs.
        self.driver.synchronize()
        return buffer

    def free(self) -> None:
        while self._resources:
            self._resources.pop().free()


class Program(Protocol):
    """A graph that TensorRT or ONNX Runtime has compiled for the GPU."""

    manages_cuda_graph: bool
    """Whether the library captures and replays its own CUDA graph."""

    def bind(self, buffers: Mapping[str, Buffer], arena: Arena) -> Step:
        """Return a step that runs the graph on `buffers`, keyed by tensor name. It is valid until `arena` is freed."""


def capture_step(enqueue: Step, program: Program, arena: Arena) -> Step:
    """Run `enqueue` once, and return a step that replays it as a CUDA graph owned by `arena`.

    Return `enqueue` itself if `program` manages its own CUDA graph, or if the capture fails.
    """
    enqueue()  # The first run allocates and compiles, which a capture forbids.
    arena.driver.synchronize()
    if program.manages_cuda_graph or not (captured := arena.driver.capture_graph(enqueue)):
        return enqueue
    launch_graph, graph_handle = captured
    arena.add_resource(graph_handle)
    return launch_graph


class ContextGuard:
    """Makes the primary context, which torch and the CUDA runtime share, current on this thread in a `with` block.

    It is a class because `contextlib.contextmanager` would add microseconds to every frame.
    """

    __slots__ = ("_driver",)

    def __init__(self, driver: Driver) -> None:
        self._driver = driver

    def __enter__(self) -> None:
        self._driver.push()

    def __exit__(self, *exception: object) -> None:
        self._driver.pop()


def has_nvidia_driver() -> bool:
    return Path("/dev/nvidiactl").exists() or is_jetson()


def get_driver_version() -> int:
    """Return the latest CUDA version that the driver supports, such as 12060 for 12.6, or raise NoGpuError.

    It uses ctypes, so it works even if the installed CUDA packages do not match the driver.
    """
    try:
        library = ctypes.CDLL("nvcuda.dll" if os.name == "nt" else "libcuda.so.1")
    except OSError as error:
        raise NoGpuError(f"there is no NVIDIA driver, so no CUDA GPU ({error})") from error
    library.cuDriverGetVersion(ctypes.byref(version := ctypes.c_int()))
    return version.value


def open_driver(device_index: int = 0) -> Driver:
    """Return the driver of GPU `device_index`, using $TCLDS_CUDA_LIBRARY or else the first installed library."""
    requested_library = os.environ.get("TCLDS_CUDA_LIBRARY")
    if requested_library and requested_library not in _DRIVER_MODULES:
        raise TcldsError(f"TCLDS_CUDA_LIBRARY is {requested_library!r}: use {' or '.join(_DRIVER_MODULES)}")
    get_driver_version()  # Without a driver, this fails much faster than importing a library does.
    import_errors = []
    for library in [requested_library] if requested_library else _DRIVER_MODULES:
        try:
            return import_native_module(_DRIVER_MODULES[library]).open_device(device_index)
        except ImportError as error:
            import_errors.append(f"{library}: {error}")
    raise NoGpuError(f'no CUDA library for Python ({"; ".join(import_errors)}): {INSTALL_GPU_COMMAND}, or ".[jetson]"')
