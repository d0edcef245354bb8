"""Wraps the calls that exist only in TensorRT-RTX."""

from typing import Any


def set_target_architecture(trt: Any, config: Any, architecture: str | None) -> None:
    """Make the builder `config` target `architecture`, such as "SM86", which needs no GPU, or else the current GPU."""
    config.num_compute_capabilities = 1
    config.set_compute_capability(getattr(trt.ComputeCapability, architecture or "CURRENT"), 0)


def create_runtime_config(trt: Any, engine: Any, allocation_strategy: Any) -> Any:
    """Return a runtime configuration for `engine` that uses `allocation_strategy` and specializes kernels eagerly.

    By default, faster kernels are compiled in the background, too late for a captured CUDA graph.
    """
    config = engine.create_runtime_config()
    config.dynamic_shapes_kernel_specialization_strategy = trt.DynamicShapesKernelSpecializationStrategy.EAGER
    config.set_execution_context_allocation_strategy(allocation_strategy)
    return config
