"""Creates and runs ONNX Runtime sessions with this project's settings."""

from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import numpy as np

from tclds_rt.backends.cpu_info import count_usable_cores
from tclds_rt.backends.onnx_runtime.library import load_onnx_runtime
from tclds_rt.bundle.reading import DamagedBundleError, GraphDirectory, Network
from tclds_rt.errors import TcldsError

ort = load_onnx_runtime()

_VERSION = tuple(map(int, ort.__version__.split(".")[:2]))
_MIN_VERSION_WITH_SPIN_LIMIT = (1, 26)
_MAX_THREADS_WITHOUT_SPINNING = 4  # Applies only to releases without the spin limit.
_SPIN_DURATION_US = 10  # A longer spin gains 2% on an idle CPU, and loses 10% while a stream is being decoded.
_LOG_SEVERITY_FATAL = 4


def create_session_options(threads: int | None = None) -> Any:
    """Return `SessionOptions` for `threads` intra-op threads, by default one per usable core."""
    options = ort.SessionOptions()
    options.log_severity_level = _LOG_SEVERITY_FATAL  # Errors are raised as exceptions.
    # Without an explicit count, ONNX Runtime pins its threads, and one may then share a core with the caller.
    options.intra_op_num_threads = threads or count_usable_cores()
    options.add_session_config_entry("session.intra_op.spin_duration_us", str(_SPIN_DURATION_US))
    if _VERSION < _MIN_VERSION_WITH_SPIN_LIMIT and options.intra_op_num_threads <= _MAX_THREADS_WITHOUT_SPINNING:
        options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    options.add_session_config_entry("session.force_spinning_stop", "1")  # Use no CPU time between frames.
    options.add_session_config_entry("session.load_model_format", "ONNX")  # The only format that a bundle validates.
    return options


def create_cpu_session(graph: bytes, threads: int | None = None) -> Any:
    return ort.InferenceSession(graph, create_session_options(threads), providers=["CPUExecutionProvider"])


def create_bundle_session(
    bundle: GraphDirectory, name: str, threads: int | None = None, graph: bytes | None = None
) -> Any:
    """Return a CPU session for the file `name` of `bundle`, after checking its tensor shapes against the manifest.

    `graph` is the file's content, if the caller has already read it.
    """
    graph = graph or bundle.read(name)
    try:
        session = create_cpu_session(graph, threads)
    except Exception as error:  # ONNX Runtime's errors have no common base class.
        raise TcldsError(
            f"{bundle.directory / name}: ONNX Runtime {ort.__version__} cannot load it: {error}"
        ) from error
    expected_shapes = (
        {"pixels": bundle.input_shape, "descriptors": bundle.descriptor_shape} if isinstance(bundle, Network) else {}
    )
    for tensor in (*session.get_inputs(), *session.get_outputs()):
        if tensor.name in expected_shapes and (shape := tuple(tensor.shape[1:])) != expected_shapes[tensor.name]:
            raise DamagedBundleError(
                bundle.directory,
                f"tensor {tensor.name!r} of {name} has shape {shape}, "
                f"but the manifest specifies {expected_shapes[tensor.name]}",
            )
    return session


def create_matrix_inverter() -> Callable[[np.ndarray], np.ndarray]:
    """Return a function that inverts a matrix on the calling thread.

    numpy's BLAS threads would spin, and their number can only be limited for the whole process.
    """
    session = create_cpu_session((Path(__file__).parent / "inverse.onnx").read_bytes(), threads=1)  # y = Inverse(x)
    return lambda matrix: session.run(None, {"x": matrix})[0]


def run_backbone(session: Any, images: Iterable[np.ndarray]) -> np.ndarray:
    """Run the backbone `session` on `images`, one at a time, and return their descriptors (B, m, d)."""
    return np.concatenate([session.run(None, {"pixels": image[None]})[0] for image in images])


def run_session(session: Any, **inputs: Any) -> dict[str, Any]:
    """Return the outputs of `session` by name. Extra `inputs` are ignored, since heads differ in those they declare."""
    outputs = session.run(None, {tensor.name: inputs[tensor.name] for tensor in session.get_inputs()})
    return {tensor.name: value for tensor, value in zip(session.get_outputs(), outputs, strict=True)}
