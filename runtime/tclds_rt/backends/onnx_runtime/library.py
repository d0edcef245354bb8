"""Imports ONNX Runtime with telemetry disabled, unless the import could abort the process."""

import os
import platform
from typing import Any

from tclds_rt.backends.cpu_info import count_offline_cores
from tclds_rt.backends.gpu.device import UnavailableError
from tclds_rt.backends.gpu.jetson import is_jetson
from tclds_rt.errors import require_module

_DISABLE_TELEMETRY_VARIABLE = "ORT_DISABLE_TELEMETRY"
_MIN_VERSION_FOR_OFFLINE_CORES = (1, 32)  # The earliest release that is known to support them.


class OfflineCoresError(UnavailableError):
    """The installed ONNX Runtime does not support offline CPU cores. `reason` gives details, and `fix` the remedy."""

    def __init__(self, version: str, offline_count: int) -> None:
        self.reason = f"{version} can abort the process, because {offline_count} of this CPU's cores are offline"
        self.fix = (
            "choose a power mode with every core on (sudo nvpmodel -m 0, then reboot). TensorRT works in any mode"
            if is_jetson()
            else "bring every core online (on a Jetson: sudo nvpmodel -m 0), or upgrade onnxruntime"
        )
        super().__init__(f"ONNX Runtime {self.reason}: {self.fix}")


def load_onnx_runtime() -> Any:
    """Return the `onnxruntime` module. It reads the telemetry variable on import, so the environment is restored."""
    _check_offline_cores()
    if _DISABLE_TELEMETRY_VARIABLE in os.environ:
        return require_module("onnxruntime")
    os.environ[_DISABLE_TELEMETRY_VARIABLE] = "1"
    try:
        return require_module("onnxruntime")
    finally:
        os.environ.pop(_DISABLE_TELEMETRY_VARIABLE, None)


def _check_offline_cores() -> None:
    """Raise OfflineCoresError if the import is unsafe: on Arm, older releases index past their table of cores."""
    if platform.machine() != "aarch64" or not (offline_count := count_offline_cores()):
        return
    from importlib.metadata import distributions

    for name in ("onnxruntime", "onnxruntime-gpu"):
        for distribution in distributions(name=name):
            if tuple(map(int, distribution.version.split(".")[:2])) < _MIN_VERSION_FOR_OFFLINE_CORES:
                raise OfflineCoresError(distribution.version, offline_count)
            break  # The first on the import path shadows any others.
