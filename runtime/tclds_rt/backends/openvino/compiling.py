"""Compiles graphs with OpenVINO, and caches the result so that short commands start quickly."""

import functools
import hashlib
import io
import sys
from collections.abc import Callable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from tclds_rt.backends.cpu_info import list_cpu_features
from tclds_rt.bundle.cache import lock_cache_entry, remove_if_idle
from tclds_rt.errors import TcldsError, require_module
from tclds_rt.files import add_checksum, get_cache_directory, strip_checksum, write_atomically

_TELEMETRY_MODULE = "openvino_telemetry"
_BLOB_SUFFIX = ".blob"


@functools.cache
def load_library() -> Any:
    """Return the `openvino` module. Its optional telemetry package, which reports the import to Intel, is blocked."""
    if _TELEMETRY_MODULE in sys.modules:
        return require_module("openvino")
    sys.modules[_TELEMETRY_MODULE] = None  # type: ignore[assignment]
    try:
        return require_module("openvino")
    finally:
        del sys.modules[_TELEMETRY_MODULE]


def create_request(
    source_path: Path,
    model_key: object,
    read_model: Callable[[Any], Any],
    threads: int | None,
    properties: Mapping[str, str],
) -> Any:
    """Return an inference request, or raise TcldsError.

    Args:
        source_path: The graph's file, for error messages.
        model_key: A value whose `ascii` identifies what `read_model` returns.
        read_model: Takes an `openvino.Core` and returns the model. It is called only if the cache has none.
        threads: The maximum number of threads, or None for one per core.
        properties: Additional compilation properties.
    """
    openvino = load_library()
    core = openvino.Core()
    # Pinning would bind the caller's thread too, and could put an inference thread on the camera's core.
    settings = {"PERFORMANCE_HINT": "LATENCY", "ENABLE_CPU_PINNING": False, "INFERENCE_NUM_THREADS": threads or 0}
    settings |= properties
    key = ascii([model_key, properties, openvino.__version__, list_cpu_features()])
    blob_path = get_cache_directory() / "openvino" / f"{hashlib.sha256(key.encode()).hexdigest()[:32]}{_BLOB_SUFFIX}"
    with suppress(OSError, RuntimeError):
        if blob := strip_checksum(blob_path.read_bytes()):
            lock_cache_entry(blob_path)
            return core.import_model(blob, "CPU", settings).create_infer_request()
    try:
        compiled = core.compile_model(read_model(core), "CPU", settings)
    except RuntimeError as error:
        reason = str(error).strip().splitlines()[-1]
        raise TcldsError(f"{source_path}: OpenVINO {openvino.__version__} cannot load it: {reason}") from error
    with suppress(OSError, RuntimeError):  # A read-only cache only slows start-up.
        compiled.export_model(stream := io.BytesIO())
        write_atomically(blob_path, add_checksum(stream.getvalue()))
        for cached_path in blob_path.parent.glob(f"*{_BLOB_SUFFIX}"):
            remove_if_idle(cached_path, Path.unlink)
    return compiled.create_infer_request()
