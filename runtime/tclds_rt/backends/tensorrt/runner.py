"""Runs a TensorRT engine on fixed buffers."""

from collections.abc import Mapping
from typing import Any

from tclds_rt.backends.gpu.device import Arena, Buffer, Step
from tclds_rt.backends.tensorrt import rtx
from tclds_rt.backends.tensorrt.library import Library


class Engine:
    """Implements `Program` with the serialized engine `plan`."""

    manages_cuda_graph = False

    def __init__(self, library: Library, plan: bytes) -> None:
        self._library = library
        self._runtime = library.trt.Runtime(library.logger)
        self._engine = self._runtime.deserialize_cuda_engine(plan)
        if self._engine is None:
            raise library.create_error("load the engine")

    def bind(self, buffers: Mapping[str, Buffer], arena: Arena) -> Step:
        context = _ExecutionContext(self._library, self, self._engine, buffers, arena)
        arena.add_resource(context)
        return context.enqueue


class _ExecutionContext:
    """An engine bound to buffers. A CUDA graph fixes shapes and addresses, so each binding needs its own context."""

    def __init__(
        self, library: Library, owner: Engine, engine: Any, buffers: Mapping[str, Buffer], arena: Arena
    ) -> None:
        trt = library.trt
        self._library = library
        self._stream = arena.driver.stream
        self._keep_alive: Any = [owner]  # TensorRT crashes if a context outlives its engine or its configuration.
        # Size scratch memory for the shapes in use. TensorRT would size it for the maximum class count.
        strategy = trt.ExecutionContextAllocationStrategy.USER_MANAGED
        if library.is_rtx:
            self._keep_alive.append(rtx.create_runtime_config(trt, engine, strategy))
        self._context = engine.create_execution_context(self._keep_alive[-1] if library.is_rtx else strategy)
        if self._context is None:
            raise library.create_error("create an execution context")
        tensor_names = [engine.get_tensor_name(index) for index in range(engine.num_io_tensors)]
        for name in tensor_names:
            is_input = engine.get_tensor_mode(name) == trt.TensorIOMode.INPUT
            if is_input and not self._context.set_input_shape(name, buffers[name].host.shape):
                raise library.create_error(f"set the shape of {name}")
        for name in tensor_names:
            host, address = buffers[name]
            has_same_shape = tuple(self._context.get_tensor_shape(name)) == host.shape
            if not (has_same_shape and trt.nptype(engine.get_tensor_dtype(name)) == host.dtype.type):
                raise library.create_error(f"bind {name} to a {host.dtype} buffer of shape {host.shape}")
            if not self._context.set_tensor_address(name, address):
                raise library.create_error(f"set the address of {name}")
        scratch_bytes = self._context.update_device_memory_size_for_shapes()
        self._context.set_device_memory(arena.allocate_scratch(scratch_bytes), scratch_bytes)

    def enqueue(self) -> None:
        if not self._context.execute_async_v3(self._stream):
            raise self._library.create_error("run the engine")

    def free(self) -> None:
        self._context = None
        self._keep_alive = None
