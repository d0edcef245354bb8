"""Builds a TensorRT engine from an ONNX graph. By default it is strongly typed: the graph sets each precision."""

import contextlib
import sys
import threading
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import onnx

from tclds_rt.backends.gpu.profiles import MIN_CLASS_CAPACITY
from tclds_rt.backends.tensorrt import rtx
from tclds_rt.backends.tensorrt.library import BuildError, Library
from tclds_rt.bundle.graphs.editing import with_batch_size
from tclds_rt.files import write_atomically
from tclds_rt.limits import MAX_CLASSES

_PROFILE_CLASS_COUNTS = (1, MIN_CLASS_CAPACITY, MAX_CLASSES)  # The optimization profile's min, opt and max.


def build_engine(
    library: Library,
    graph: bytes,
    batch_size: int,
    workspace_bytes: int,
    timing_cache: Path | None = None,
    architecture: str | None = None,
    weak_fp16: bool = False,
    context: contextlib.AbstractContextManager[None] | None = None,
) -> bytes:
    """Return a serialized engine (a plan), or raise BuildError.

    TensorRT discards exceptions that signal handlers raise inside its callbacks. The build therefore runs on a worker
    thread, and the calling thread only waits.

    Args:
        library: The TensorRT release to build with.
        graph: A serialized ONNX model. Its `classes` axis, if it has one, stays dynamic.
        batch_size: The engine's static batch size.
        workspace_bytes: The workspace memory limit.
        timing_cache: A file in which to reuse kernel timings between builds.
        architecture: For TensorRT-RTX, a target such as "SM86". The default is the current GPU.
        weak_fp16: Whether to build a weakly typed network, in which TensorRT chooses the FP16 layers.
        context: A context manager that the worker thread enters for the build.
    """
    cancelled = threading.Event()

    def build_in_context() -> bytes:
        with context or contextlib.nullcontext():
            return _build_plan(
                library, graph, batch_size, workspace_bytes, timing_cache, architecture, weak_fp16, cancelled
            )

    with ThreadPoolExecutor(1, "tclds-build") as pool:
        pool.submit(lambda: None).result()  # Start the thread first: a signal during its start would leave it unjoined.
        try:
            return pool.submit(build_in_context).result()
        finally:
            cancelled.set()


def _build_plan(
    library: Library,
    graph: bytes,
    batch_size: int,
    workspace_bytes: int,
    timing_cache: Path | None,
    architecture: str | None,
    weak_fp16: bool,
    cancelled: threading.Event,
) -> bytes:
    trt = library.trt
    model = onnx.load_from_string(graph)
    try:
        builder = trt.Builder(library.logger)
    except TypeError as error:  # pybind11 raises this for a null pointer.
        raise library.create_error("create a builder", BuildError) from error
    strongly_typed = getattr(trt.NetworkDefinitionCreationFlag, "STRONGLY_TYPED", None)  # Its value varies by release.
    network = builder.create_network(0 if weak_fp16 or strongly_typed is None else 1 << int(strongly_typed))
    parser = trt.OnnxParser(network, library.logger)
    input_shapes = {
        tensor.name: [axis.dim_param or axis.dim_value for axis in tensor.type.tensor_type.shape.dim]
        for tensor in model.graph.input
    }
    # The parser's weights point into these bytes, so they must outlive the build.
    serialized_model = with_batch_size(model, batch_size).SerializeToString()
    if not parser.parse(serialized_model):
        reason = "; ".join(" ".join(str(parser.get_error(index)).split()) for index in range(parser.num_errors))
        raise BuildError(f"{library.title} could not parse the graph: {reason}")

    config = builder.create_builder_config()
    config.set_memory_pool_limit(trt.MemoryPoolType.WORKSPACE, workspace_bytes)
    config.clear_flag(trt.BuilderFlag.TF32)  # Layers that the graph keeps in FP32 need full precision.
    if weak_fp16:
        config.set_flag(trt.BuilderFlag.FP16)
    if library.is_rtx:
        rtx.set_target_architecture(trt, config, architecture)
    if dynamic_shapes := {name: shape for name, shape in input_shapes.items() if "classes" in shape}:
        profile = builder.create_optimization_profile()
        for name, shape in dynamic_shapes.items():
            bounds = ([count if axis == "classes" else axis for axis in shape] for count in _PROFILE_CLASS_COUNTS)
            profile.set_shape(name, *bounds)
        config.add_optimization_profile(profile)

    with (
        _use_timing_cache(config, None if library.is_rtx else timing_cache),  # TensorRT-RTX does not time kernels.
        _monitor_progress(trt, config, cancelled),
    ):
        plan = builder.build_serialized_network(network, config)
    if plan is None:
        raise library.create_error("build the engine", BuildError)
    return bytes(plan)


@contextlib.contextmanager
def _use_timing_cache(config: Any, path: Path | None) -> Iterator[None]:
    """Load the timing cache at `path` into `config`, and save it on exit."""
    if path is None:
        yield
        return
    cache = config.create_timing_cache(path.read_bytes() if path.is_file() else b"")
    if cache is None or not config.set_timing_cache(cache, False):  # It is corrupt, or from another GPU.
        cache = config.create_timing_cache(b"")
        config.set_timing_cache(cache, False)
    yield
    with contextlib.suppress(OSError):  # A read-only cache only slows later builds.
        write_atomically(path, bytes(cache.serialize()))


@contextlib.contextmanager
def _monitor_progress(trt: Any, config: Any, cancelled: threading.Event) -> Iterator[None]:
    """Show the build's progress, and abort it at the next step once `cancelled` is set."""
    from rich.console import Console
    from rich.markup import escape
    from rich.progress import Progress

    progress = Progress(
        console=Console(stderr=True), transient=True, redirect_stdout=False, disable=not sys.stderr.isatty()
    )
    task_ids = {}

    class Monitor(trt.IProgressMonitor):
        def phase_start(self, phase: str, parent: str | None, steps: int) -> None:
            task_ids[phase] = progress.add_task(escape(phase), total=steps)

        def step_complete(self, phase: str, step: int) -> bool:
            if phase in task_ids:
                progress.update(task_ids[phase], completed=step + 1)
            return not cancelled.is_set()

        def phase_finish(self, phase: str) -> None:
            if phase in task_ids:
                progress.remove_task(task_ids.pop(phase))

    config.progress_monitor = monitor = Monitor()
    with progress:
        yield
    del monitor  # TensorRT holds only a raw pointer, so this reference must outlive the build.
