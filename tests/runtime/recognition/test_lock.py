from concurrent.futures import ThreadPoolExecutor

import pytest

from tclds_rt import TcldsError
from tclds_rt.recognition.lock import InferenceLock
from tests.polling import wait_until


def append_under_lock(lock, events, event):
    with lock:
        events.append(event)


def test_waiting_thread_precedes_owners_next_acquisition():
    lock = InferenceLock()
    events = []
    with ThreadPoolExecutor(1) as pool:
        with lock:
            pool.submit(append_under_lock, lock, events, "waiter")
            wait_until(lock._queue_lock.locked)
            append_under_lock(lock, events, "nested")
            assert events == ["nested"]
        append_under_lock(lock, events, "owner")
    assert events == ["nested", "waiter", "owner"]


def test_close_makes_waiting_thread_raise():
    lock = InferenceLock()
    with ThreadPoolExecutor(1) as pool:
        with lock:
            waiter = pool.submit(append_under_lock, lock, [], "waiter")
            wait_until(lock._queue_lock.locked)
            lock.close()
        with pytest.raises(TcldsError, match="closed"):
            waiter.result()
    assert lock.mutex.acquire(blocking=False)
