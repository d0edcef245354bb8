"""A pytest plugin that ends the hangs that the timeouts in pyproject.toml do not cover.

pytest-timeout fails a test with a signal, which native code can ignore, so pytest's faulthandler timeout then ends the
process. Neither covers a forked child, the teardown of a failed test, or the interpreter's exit.
"""

import faulthandler
import os
import signal
import sys

import pytest

_EXIT_TIMEOUT_SECONDS = 120
_STDERR_DESCRIPTOR = pytest.StashKey[int]()


def pytest_configure(config):
    config.stash[_STDERR_DESCRIPTOR] = os.dup(sys.__stderr__.fileno())  # Capture redirects the original during tests.

    def set_child_alarm():
        signal.signal(signal.SIGALRM, signal.SIG_DFL)  # The kernel ends the child, even inside native code.
        signal.alarm(_get_timeout_seconds(config))

    os.register_at_fork(after_in_child=set_child_alarm)


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_teardown(item):
    """Restart the timer, which pytest cancels when a test fails."""
    _start_exit_timer(item.config, _get_timeout_seconds(item.config))


@pytest.hookimpl(trylast=True)
def pytest_unconfigure(config):
    """Limit the wait for non-daemon threads and child processes at exit."""
    _start_exit_timer(config, min(_EXIT_TIMEOUT_SECONDS, _get_timeout_seconds(config)))


def _get_timeout_seconds(config):
    return int(float(config.getini("faulthandler_timeout")))


def _start_exit_timer(config, timeout_seconds):
    if timeout_seconds:
        faulthandler.dump_traceback_later(timeout_seconds, exit=True, file=config.stash[_STDERR_DESCRIPTOR])
