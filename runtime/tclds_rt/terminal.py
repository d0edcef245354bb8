"""Runs a command-line program: messages and progress bars on standard error, signals and exit statuses."""

import logging
import os
import signal
import sys
import threading
import traceback
import warnings
from collections.abc import Iterable, Iterator
from types import FrameType
from typing import TypeVar

import typer

from tclds_rt.errors import TcldsError, escape_unprintable

Item = TypeVar("Item")
_SIGNAL_EXIT_BASE = 128  # A shell reports termination by a signal as 128 plus the signal number.
_SIGINT_EXIT_STATUS = 130
_SIGPIPE_EXIT_STATUS = 141
_SIGNAL_RETRY_SECONDS = 0.02


def print_message(message: object) -> None:
    """Print `message` on standard error, with control characters escaped."""
    print(escape_unprintable(message), file=sys.stderr)


def track_progress(items: Iterable[Item], description: str, total: int | None = None) -> Iterator[Item]:
    """Yield `items`. If standard error is a terminal, show a progress bar of `total` steps labeled `description`."""
    if not sys.stderr.isatty():
        yield from items
        return
    from rich.console import Console
    from rich.markup import escape
    from rich.progress import Progress

    # Results on a terminal are printed above the bar; piped results must stay on standard output.
    with Progress(console=Console(stderr=True), transient=True, redirect_stdout=sys.stdout.isatty()) as progress_bar:
        yield from progress_bar.track(items, total=total, description=escape(escape_unprintable(description)))


class _StderrHandler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        print_message(record.getMessage())


def set_log_handler(handler: logging.Handler) -> None:
    """Make `handler` the only destination of the library's log records, from level INFO."""
    logger = logging.getLogger("tclds_rt")
    logger.handlers = [handler]
    logger.propagate = False
    logger.setLevel(logging.INFO)


def run_app(app: typer.Typer) -> None:
    """Run `app` and exit with status 0 on success, 1 after a one-line error message, or 2 for invalid usage."""
    set_log_handler(_StderrHandler())
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")  # The quantizer or the exporter may load ONNX Runtime first.
    os.environ.setdefault("OPENCV_LOG_LEVEL", "SILENT")  # The one-line error replaces the logs of OpenCV and FFmpeg.
    os.environ.setdefault("OPENCV_FFMPEG_LOGLEVEL", "-8")
    # The library's own limit on the image size is higher than Pillow's.
    warnings.filterwarnings("ignore", r"Image size .* exceeds limit", module="PIL")
    if sys.stdout:  # Every class name must be printable in every locale.
        sys.stdout.reconfigure(errors="backslashreplace")  # type: ignore[union-attr]
    app.pretty_exceptions_enable = False
    try:
        _install_signal_handlers()
        app()
    except KeyboardInterrupt:
        sys.exit(_SIGINT_EXIT_STATUS)
    except SystemExit as exit_request:
        if isinstance(exit_request.__context__, BrokenPipeError):  # Typer and Rich report it as a failure.
            sys.exit(_SIGPIPE_EXIT_STATUS)
        raise
    except TcldsError as error:
        print_message(f"error: {error}")
        sys.exit(1)
    except OSError as error:
        path_prefix = f"{error.filename}: " if error.filename else ""
        print_message(f"error: {path_prefix}{error.strerror or error}")
        sys.exit(1)


def _install_signal_handlers() -> None:
    """Make SIGINT and SIGTERM raise, so that cameras are released and video files are finalized."""
    for signal_number in (signal.SIGINT, signal.SIGTERM):
        if signal.getsignal(signal_number) != signal.SIG_IGN:  # A script's background jobs inherit SIG_IGN.
            signal.signal(signal_number, _handle_signal)


def _handle_signal(signal_number: int, stack_frame: FrameType | None) -> None:
    if stack_frame and _is_importing(stack_frame):
        # An extension module that is interrupted while it loads raises ImportError, or discards the signal.
        retry_timer = threading.Timer(_SIGNAL_RETRY_SECONDS, os.kill, (os.getpid(), signal_number))
        retry_timer.daemon = True
        retry_timer.start()
    elif signal_number == signal.SIGINT:
        raise KeyboardInterrupt
    else:
        sys.exit(_SIGNAL_EXIT_BASE + signal_number)


def _is_importing(stack_frame: FrameType) -> bool:
    callers = traceback.walk_stack(stack_frame)
    return any(caller.f_code.co_filename.startswith("<frozen importlib") for caller, _ in callers)
