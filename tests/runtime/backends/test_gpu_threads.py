"""Threads and CUDA contexts, with mocks of ONNX Runtime's CUDA sessions and of pycuda. No CUDA code runs."""

import gc
import importlib
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from unittest.mock import MagicMock

import pytest

from tclds_rt.backends.gpu.worker import Worker
from tclds_rt.backends.onnx_runtime import cuda
from tclds_rt.bundle.reading import REFERENCE_FILE
from tclds_rt.tasks.classification.head import ClassifierHead
from tests.runtime.backends.fake_gpu import FakeDriver


@pytest.mark.slow
def test_cuda_provider_is_called_from_one_thread(default_bundle, monkeypatch):
    driver = FakeDriver()
    calling_threads = set()

    class FakeSession:
        def __init__(self, *arguments):
            self.enqueue()

        def enqueue(self):
            assert driver.context_depth > 0
            calling_threads.add(threading.current_thread())

        free = enqueue

    monkeypatch.setattr(cuda, "_BoundSession", FakeSession)
    monkeypatch.setattr(cuda, "ort", MagicMock(get_available_providers=lambda: [cuda.CUDA_PROVIDER]))
    monkeypatch.setattr(cuda, "with_batch_size", MagicMock())
    reference = default_bundle.read_arrays(REFERENCE_FILE)
    backend = cuda.open_cuda(default_bundle, driver, 0, "fp32")
    backend.set_score_inputs(ClassifierHead(default_bundle).fit(list(reference["descriptors"][:, None])))
    for _ in range(3):
        with ThreadPoolExecutor(1) as pool:
            pool.submit(list, backend.compute_scores(reference["pixels"])).result()
    backend.close()
    assert len(calling_threads) == 1


def test_worker_propagates_errors_and_exits_when_collected():
    worker = Worker(FakeDriver())
    with pytest.raises(ZeroDivisionError):
        worker.call(lambda: 1 / 0)
    thread = worker.call(threading.current_thread)
    del worker
    gc.collect()
    thread.join(timeout=60)
    assert not thread.is_alive()


def test_pycuda_context_is_retained_once_and_never_detached(monkeypatch):
    events = []

    class FakeContext:
        push = pop = lambda self: None

        def __init__(self):
            events.append("retained")

        def __del__(self):
            events.append("detached")

    pycuda = MagicMock()
    pycuda.driver.Device.return_value.retain_primary_context = FakeContext
    monkeypatch.setitem(sys.modules, "pycuda", pycuda)
    monkeypatch.setitem(sys.modules, "pycuda.driver", pycuda.driver)
    spec = importlib.util.find_spec("tclds_rt.backends.gpu.pycuda_driver")
    spec.loader.exec_module(module := importlib.util.module_from_spec(spec))  # A copy, isolated from other tests.
    for _ in range(2):
        module.PycudaDriver(0).release()
    assert events == ["retained"]
