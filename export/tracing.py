"""Traces PyTorch functions and backbones as ONNX graphs."""

import logging
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from onnx import ModelProto, helper, numpy_helper
from onnxscript import optimizer
from torch import Tensor, nn

from tclds_rt.bundle.graphs.editing import OPSET, GraphEditor, with_batch_size
from training.checkpoint import PRETRAINED_PREFIX
from training.model import TCDSNet

# Special sizes in the shape of an ONNX Reshape.
_INFERRED_SIZE = -1
_COPIED_SIZE = 0


class _FunctionModule(nn.Module):
    """Wraps `function` for the exporter. The attribute name `owner` is the prefix of the graph's initializer names."""

    def __init__(self, owner: nn.Module, function: Callable[..., Any]) -> None:
        super().__init__()
        self.owner = owner
        self.function = function

    def forward(self, *inputs: Tensor) -> Any:
        return self.function(*inputs)


def trace_function(
    owner: nn.Module,
    function: Callable[..., Any],
    inputs: Mapping[str, Tensor],
    output_names: Sequence[str],
    dynamic_axes: Mapping[str, Sequence[str | None]] | None = None,
    optimize: bool = True,
) -> ModelProto:
    """Return `function` as an ONNX model.

    Args:
        owner: The module that contains the weights that `function` uses.
        function: The function to trace.
        inputs: An example of each positional argument, keyed by its name in the graph.
        output_names: The names of the graph's outputs.
        dynamic_axes: The names of the leading axes of each input. None marks a static axis.
        optimize: Whether to fold constants and simplify the graph.
    """
    for logger_name in ("torch.onnx", "onnx_ir"):
        logging.getLogger(logger_name).setLevel(logging.ERROR)
    dynamic_shapes = (tuple(_index_axes(dynamic_axes.get(name, ())) for name in inputs),) if dynamic_axes else None
    with warnings.catch_warnings(), torch.no_grad():
        warnings.simplefilter("ignore")
        program = torch.onnx.export(
            _FunctionModule(owner, function).eval(),
            tuple(inputs.values()),
            input_names=list(inputs),
            output_names=list(output_names),
            dynamic_shapes=dynamic_shapes,
            opset_version=OPSET,
            dynamo=True,
            optimize=optimize,
            verbose=False,
        )
    assert program is not None
    return program.model_proto


def trace_backbone(model: TCDSNet, published_weights: Mapping[str, np.ndarray]) -> ModelProto:
    """Return the graph of `model` from uint8 pixels to descriptors, at batch size 1.

    Each weight that equals its entry in `published_weights` becomes an input of that name.
    """
    size = model.config.image_size
    pixels = torch.zeros(2, size, size, 3, dtype=torch.uint8)  # At batch size 1, the exporter drops the batch axis.
    traced = _trace_with_weight_inputs(model, pixels, published_weights)
    return with_batch_size(_generalize_reshapes(traced, [_INFERRED_SIZE]), 1)


def trace_patch_backbone(model: nn.Module, pixels: Tensor, published_weights: Mapping[str, np.ndarray]) -> ModelProto:
    """Return the detector backbone `model`, traced on `pixels`, with `published_weights` as inputs.

    No constant depends on the number of windows or patches.
    """
    traced = _trace_with_weight_inputs(model, pixels, published_weights)
    return _generalize_reshapes(traced, [_COPIED_SIZE, _COPIED_SIZE])


def _index_axes(axis_names: Sequence[str | None]) -> dict[int, str] | None:
    return {index: name for index, name in enumerate(axis_names) if name} or None


def _trace_with_weight_inputs(model: nn.Module, pixels: Tensor, weights: Mapping[str, np.ndarray]) -> ModelProto:
    # The optimizer runs last, because it renames weights.
    traced = trace_function(model, model.forward, {"pixels": pixels}, ["descriptors"], optimize=False)
    for tensor in list(traced.graph.initializer):
        name = tensor.name.removeprefix(f"owner.{PRETRAINED_PREFIX}")
        if name in weights and np.array_equal(weights[name], numpy_helper.to_array(tensor)):
            for node in traced.graph.node:
                node.input[:] = [name if input_name == tensor.name else input_name for input_name in node.input]
            traced.graph.input.append(helper.make_tensor_value_info(name, tensor.data_type, list(tensor.dims)))
            traced.graph.initializer.remove(tensor)
    return optimizer.optimize(traced)


def _generalize_reshapes(model: ModelProto, leading_sizes: list[int]) -> ModelProto:
    """Return `model` with `leading_sizes` at the start of the shape of every Reshape that depends on the pixels."""
    editor = GraphEditor(model)
    shapes = {
        tensor.name: [axis.dim_value for axis in tensor.type.tensor_type.shape.dim] for tensor in model.graph.value_info
    }
    dependent_names = {"pixels"}
    for node in editor.nodes:
        if not dependent_names.isdisjoint(node.input):
            dependent_names.update(node.output)
            if node.op_type == "Reshape":
                shape = np.array([*leading_sizes, *shapes[node.output[0]][len(leading_sizes) :]])
                node.input[1] = editor.add_constant(f"{node.name}/shape", shape)
                del node.attribute[:]  # `allowzero` would make `_COPIED_SIZE` a literal size.
    return editor.build_model()
