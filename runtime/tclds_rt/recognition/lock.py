"""The lock that serializes threads' use of a back end."""

import os
import threading

from tclds_rt.errors import TcldsError


class InferenceLock:
    """A reentrant lock that is fair to a waiting thread, and that raises once it is closed or after a fork."""

    def __init__(self) -> None:
        self.mutex = threading.RLock()
        """The underlying lock, which can still be acquired after `close`."""
        self._queue_lock = threading.Lock()  # Held while waiting, so that the owner cannot reacquire `mutex` first.
        self._owner_id: int | None = None
        self._depth = 0
        self._process_id = os.getpid()
        self._is_closed = False

    @property
    def is_inherited(self) -> bool:
        """Whether this process is a fork of the one that created the lock, and so lacks its threads and its GPU."""
        return os.getpid() != self._process_id

    def require_open(self) -> None:
        """Raise a `TcldsError` if the lock is closed or inherited."""
        if self._is_closed:
            raise TcldsError("the classifier is closed")
        if self.is_inherited:
            raise TcldsError("a classifier cannot be used across a fork: open a new classifier in this process")

    def close(self) -> None:
        """Wait for the current owner, and make every later acquisition raise."""
        with self.mutex:
            self._is_closed = True

    def __enter__(self) -> None:
        self.require_open()
        thread_id = threading.get_ident()
        if self._owner_id != thread_id:
            with self._queue_lock:
                self.mutex.acquire()
            if self._is_closed:  # Closed while this thread waited.
                self.mutex.release()
                self.require_open()
            self._owner_id = thread_id
        self._depth += 1

    def __exit__(self, *exception: object) -> None:
        self._depth -= 1
        if not self._depth:
            self._owner_id = None
            self.mutex.release()
