"""The one polling loop of the tests. It needs only the standard library, so every test environment can import it."""

import time

DEFAULT_TIMEOUT_SECONDS = 120


class WaitTimeoutError(AssertionError):
    """The condition of `wait_until` was still false at its timeout."""


def wait_until(condition, timeout_seconds=DEFAULT_TIMEOUT_SECONDS, *, interval_seconds=0.02, sleep=None, message=None):
    """Call `condition` until it returns a truthy value, and return that value.

    Args:
        condition: A function without arguments. Its exceptions propagate.
        timeout_seconds: The time after which `WaitTimeoutError` is raised.
        interval_seconds: The delay between two calls of `condition`.
        sleep: Replaces `time.sleep`, for a caller that must run an event loop while it waits.
        message: A function that returns a description of the current state, for the error.
    """
    deadline = time.monotonic() + timeout_seconds
    while not (value := condition()):
        if time.monotonic() >= deadline:
            details = f": {message()}" if message else ""
            raise WaitTimeoutError(f"The condition is still false after {timeout_seconds} s{details}")
        (sleep or time.sleep)(interval_seconds)
    return value
