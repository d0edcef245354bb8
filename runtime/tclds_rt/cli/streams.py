"""Redirects the standard streams, so that standard output carries only results."""

import os
import sys

_STDOUT_DESCRIPTOR = 1
_STDERR_DESCRIPTOR = 2


def reserve_stdout_for_results() -> None:
    """Send native libraries' output, such as the Argus banner, to standard error. Open closed streams on /dev/null."""
    for name in ("stdin", "stdout", "stderr"):  # In this order, the lowest free descriptor is the stream's own.
        if getattr(sys, name) is None:
            setattr(sys, name, os.fdopen(os.open(os.devnull, os.O_RDWR), "r" if name == "stdin" else "w"))
    sys.stdout.flush()
    sys.stdout = os.fdopen(os.dup(_STDOUT_DESCRIPTOR), "w", buffering=1, encoding=sys.stdout.encoding)
    os.dup2(_STDERR_DESCRIPTOR, _STDOUT_DESCRIPTOR)
