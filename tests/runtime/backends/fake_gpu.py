"""A fake GPU, whose memory is numpy arrays and whose engines are ONNX graphs on the CPU. It runs no CUDA code."""

import ctypes
import threading
from collections import deque
from contextlib import contextmanager
from functools import partial
from types import SimpleNamespace
from unittest.mock import patch

import numpy as np


class FakeDriver:
    library = "fake"
    name = "Fake GPU"
    capability = (8, 7)
    multiprocessors = 16
    integrated = True
    stream = 0

    def __init__(self):
        self._allocations = {}
        self._context_thread_ids = []

    @property
    def context_depth(self):
        """The depth of this thread's context stack. As in CUDA, each thread has its own."""
        return self._context_thread_ids.count(threading.get_ident())

    def push(self):
        self._context_thread_ids.append(threading.get_ident())

    def pop(self):
        self._context_thread_ids.remove(threading.get_ident())

    def allocate(self, size):
        assert self.context_depth > 0
        block = np.zeros(size, np.uint8)
        address = block.ctypes.data
        self._allocations[address] = block
        return address, SimpleNamespace(free=lambda: self._allocations.pop(address))

    def allocate_pinned(self, size):
        return np.zeros(size, np.uint8), SimpleNamespace(free=lambda: None)

    def get_device_view(self, host, address):
        """Return the device memory at `address` as an array with the shape and dtype of `host`."""
        assert host.flags.c_contiguous
        assert any(start <= address <= start + block.size - host.nbytes for start, block in self._allocations.items())
        return np.frombuffer((ctypes.c_uint8 * host.nbytes).from_address(address), host.dtype).reshape(host.shape)

    def upload(self, address, host):
        self.get_device_view(host, address)[...] = host

    prefetch = upload

    def download(self, host, address):
        host[...] = self.get_device_view(host, address)

    def capture_graph(self, enqueue):
        return None

    def synchronize(self):
        assert self.context_depth > 0

    synchronize_prefetch = record_event = synchronize_event = synchronize

    def enqueue(self, operation):
        """Simulate a kernel launch that runs `operation`."""
        operation()

    def release(self):
        assert self._context_thread_ids == []
        assert self._allocations == {}


class DeferringDriver(FakeDriver):
    """Runs a stream's operations only when the host waits for them, which exposes a buffer that is reused too early.

    With `eager_prefetch`, the second stream runs as early as CUDA allows, instead of as late.
    """

    def __init__(self, eager_prefetch):
        super().__init__()
        self._eager_prefetch = eager_prefetch
        self._queue = deque()
        self._prefetch_queue = deque()
        self._event_position = 0

    def enqueue(self, operation):
        self._queue.append(operation)

    def upload(self, address, host):
        self.enqueue(partial(super().upload, address, host))

    def download(self, host, address):
        self.enqueue(partial(super().download, host, address))

    def prefetch(self, address, host):
        self._prefetch_queue.append(partial(super().upload, address, host))
        if self._eager_prefetch:
            self.synchronize_prefetch()

    def record_event(self):
        self._event_position = len(self._queue)

    def synchronize_event(self):
        for _ in range(self._event_position):
            self._queue.popleft()()
        self._event_position = 0

    def synchronize(self):
        self.record_event()
        self.synchronize_event()

    def synchronize_prefetch(self):
        while self._prefetch_queue:
            self._prefetch_queue.popleft()()


class FakeEngine:
    """Runs a plan that is a serialized ONNX graph."""

    manages_cuda_graph = False

    def __init__(self, library, plan):
        self._run_graph = self.open_graph(plan)

    def open_graph(self, plan):
        from tclds_rt.backends.onnx_runtime.sessions import create_cpu_session, run_session

        return partial(run_session, create_cpu_session(plan))

    def bind(self, buffers, arena):
        def run_on_buffers():
            views = {name: arena.driver.get_device_view(*buffer) for name, buffer in buffers.items()}
            for name, value in self._run_graph(**views).items():
                views[name][...] = value

        return lambda: arena.driver.enqueue(run_on_buffers)


def build_fake_engine(library, graph, batch_size, *settings, **options):
    import onnx

    from tclds_rt.bundle.graphs.editing import with_batch_size

    return with_batch_size(onnx.load_from_string(graph), batch_size).SerializeToString()


@contextmanager
def fake_tensorrt(open_driver=FakeDriver, engine_type=FakeEngine):
    """Patch the TensorRT back end to use the fakes. Plans are saved in $TCLDS_CACHE, which should be temporary."""
    library = SimpleNamespace(title="fake TensorRT", has_weak_typing=False)
    with (
        patch("tclds_rt.backends.factory.open_driver", lambda device_index: open_driver()),
        patch("tclds_rt.backends.tensorrt.engines.load_library", lambda: library),
        patch("tclds_rt.backends.tensorrt.engines.Engine", engine_type),
        patch("tclds_rt.backends.tensorrt.builder.build_engine", build_fake_engine),
    ):
        yield
