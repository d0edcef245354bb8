"""Runs calls from any thread on one dedicated thread, with the GPU's context current."""

import threading
import weakref
from collections.abc import Callable
from concurrent.futures import Future
from queue import SimpleQueue
from typing import Any, TypeVar

from tclds_rt.backends.gpu.device import ContextGuard, Driver
from tclds_rt.errors import TcldsError

ResultT = TypeVar("ResultT")
_CallQueue = SimpleQueue[tuple[Callable[[], Any], Future[Any]] | None]


class Worker:
    """A thread that exits when this object is garbage collected.

    A `ThreadPoolExecutor` would shut down with the main thread, while other threads may still run inference.
    """

    def __init__(self, driver: Driver) -> None:
        self._calls: _CallQueue = SimpleQueue()
        self._thread = threading.Thread(
            target=_process_calls, args=(self._calls, driver), name="tclds-cuda", daemon=True
        )
        self._thread.start()
        weakref.finalize(self, self._calls.put, None).atexit = False

    def call(self, function: Callable[[], ResultT]) -> ResultT:
        """Run `function` on the worker thread, and return its result or raise its exception."""
        if not self._thread.is_alive():
            raise TcldsError(
                "CUDA cannot be used after a fork: start the process with spawn, and open a classifier there"
            )
        future: Future[ResultT] = Future()
        self._calls.put((function, future))
        return future.result()


def _process_calls(calls: _CallQueue, driver: Driver) -> None:
    while call := calls.get():
        _run_call(driver, *call)
        del call  # Its function may reference the worker, which could then never be collected.


def _run_call(driver: Driver, function: Callable[[], ResultT], future: Future[ResultT]) -> None:
    try:
        with ContextGuard(driver):
            result = function()
    except BaseException as error:
        future.set_exception(error)
    else:
        future.set_result(result)
