"""Imports TensorRT, and owns the single logger that must outlive all TensorRT objects."""

import functools
import logging
from typing import Any

from tclds_rt.backends.gpu.device import UnavailableError
from tclds_rt.errors import INSTALL_GPU_COMMAND, TcldsError, import_native_module

MIN_VERSION = (10, 3)
INSTALL_HINT = (
    f"{INSTALL_GPU_COMMAND}. On a Jetson: sudo apt install nvidia-jetpack, and use a venv with --system-site-packages"
)
_MAX_REPORTED_ERRORS = 3

log = logging.getLogger(__name__)


class BuildError(TcldsError):
    """TensorRT could not build an engine from a graph."""


class TensorRTImportError(UnavailableError):
    """No supported TensorRT release can be imported. `reason` says why, and `fix` how to install one."""

    def __init__(self, detail: str) -> None:
        self.reason = f"TensorRT cannot be used ({detail})"
        self.fix = INSTALL_HINT
        super().__init__(f"{self.reason}: {self.fix}")


class Library:
    """The module `trt`, which is `tensorrt` or `tensorrt_rtx`, with its logger and its capabilities."""

    def __init__(self, trt: Any) -> None:
        self.trt = trt
        self.is_rtx = trt.__name__ == "tensorrt_rtx"
        self.title = f"TensorRT{'-RTX' if self.is_rtx else ''} {trt.__version__}"  # Part of the engine cache key.
        self.has_weak_typing = not self.is_rtx and trt.__version__.startswith("10.")
        self._errors: list[str] = []
        errors = self._errors

        class Logger(trt.ILogger):
            def log(self, severity: Any, message: str) -> None:
                log.debug("%s", message)
                if int(severity) <= int(trt.ILogger.Severity.ERROR):
                    errors.append(" ".join(message.split()))

        self.logger = Logger()

    def create_error(self, action: str, error_type: type[TcldsError] = TcldsError) -> TcldsError:
        """Return an `error_type` for the failed `action`, consuming the logged errors.

        TensorRT signals a failure by returning None or False, and reports the reason only to its logger.
        """
        reason = "; ".join(self._errors[-_MAX_REPORTED_ERRORS:]) or "no error was logged"
        self._errors.clear()
        return error_type(f"{self.title} could not {action}: {reason}")


@functools.cache
def load_library() -> Library:
    """Return TensorRT, or TensorRT-RTX as a fallback. Raise TensorRTImportError if neither is usable."""
    reasons = []
    for module_name in ("tensorrt", "tensorrt_rtx"):
        try:
            library = Library(import_native_module(module_name))
        except (ImportError, OSError) as error:
            reasons.append(str(error))
            continue
        if library.is_rtx or tuple(map(int, library.trt.__version__.split(".")[:2])) >= MIN_VERSION:
            return library
        reasons.append(f"{library.title} is older than 10.3, which came with JetPack 6.1")
    raise TensorRTImportError(reasons[0])
