"""Delays `fork` while another thread is in an SQLite call, whose lock the child would inherit and never release."""

import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager

_blocking_thread_ids: list[int] = []
_condition = threading.Condition()


@contextmanager
def block_forks() -> Iterator[None]:
    """Make a `fork` on any other thread wait until the block ends."""
    thread_id = threading.get_ident()
    with _condition:
        _blocking_thread_ids.append(thread_id)
    try:
        yield
    finally:
        with _condition:
            _blocking_thread_ids.remove(thread_id)
            _condition.notify_all()


def _wait_for_other_threads() -> None:
    _condition.acquire()
    _condition.wait_for(lambda: set(_blocking_thread_ids) <= {threading.get_ident()})


if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=_wait_for_other_threads, after_in_parent=_condition.release, after_in_child=_condition.release
    )
