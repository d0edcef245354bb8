"""Prepares a transformer for INT8: selects the layers to quantize, and equalizes the channels of their inputs."""

from collections.abc import Mapping
from typing import TypeAlias

import numpy as np
from onnx import ModelProto, NodeProto

from tclds_rt.bundle.graphs.editing import GraphEditor
from tclds_rt.bundle.graphs.fusion import fuse_attention

ActivationRanges: TypeAlias = Mapping[str, np.ndarray]
"""The maximum absolute value of each channel, keyed by tensor name."""

_MAX_OUTLIER_RATIO = 30  # Of the largest channel to the median. Above it, one scale rounds the other channels to zero.
_RANGE_FLOOR_FRACTION = 0.05  # Of the mean activation range. Limits the amplification of nearly silent channels.
_NORM_PARAMETER_INDICES = (1, 2)  # The scale and bias inputs of LayerNormalization.


def list_calibrated_tensors(model: ModelProto) -> list[str]:
    """Return the tensors of `model` whose ranges the INT8 rewrites need. A network without attention has none."""
    editor = GraphEditor(fuse_attention(model))
    queries_and_keys = [
        name for node in editor.nodes if node.op_type == "MultiHeadAttention" for name in node.input[:2]
    ]
    if not queries_and_keys:
        return []
    return sorted({*queries_and_keys, *(layer.input[0] for layer in list_inner_layers(editor))})


def list_inner_layers(editor: GraphEditor) -> list[NodeProto]:
    """Return the convolutions and linear layers in `editor`, except the first and the last.

    Those two are cheap, and nothing attenuates their quantization error.
    """
    return [node for node in editor.nodes if node.op_type == "Conv" or _is_linear(editor, node)][1:-1]


def list_quantizable_layers(editor: GraphEditor, ranges: ActivationRanges) -> list[NodeProto]:
    """Return the inner layers in `editor`, except any with massive activations in `ranges`, as DINOv2-B has one."""

    def has_outliers(name: str) -> bool:
        return is_gelu_output(editor, name) and ranges[name].max() > _MAX_OUTLIER_RATIO * np.median(ranges[name])

    return [layer for layer in list_inner_layers(editor) if not has_outliers(layer.input[0])]


def is_gelu_output(editor: GraphEditor, name: str) -> bool:
    """Return whether the layer input `name` in `editor` comes from a GELU, whose last node is a multiplication."""
    return bool(editor.match_backward(name, "Mul"))


def smooth_activations(model: ModelProto, ranges: ActivationRanges) -> tuple[ModelProto, ActivationRanges]:
    """Return a model equivalent to `model` with more uniform channels after its layer norms, and updated `ranges`."""
    editor = GraphEditor(model)
    smoothed_ranges = dict(ranges)
    for node in editor.nodes:
        if layers := _list_layers_after_norm(editor, node):
            factors = _smooth_norm_output(editor, node, layers, ranges[node.output[0]])
            smoothed_ranges |= {layer.input[0]: ranges[layer.input[0]] / factors for layer in layers}
    return editor.build_model(), smoothed_ranges


def _is_linear(editor: GraphEditor, node: NodeProto) -> bool:
    return node.op_type == "MatMul" and node.input[1] in editor.constants


def _list_layers_after_norm(editor: GraphEditor, node: NodeProto) -> list[NodeProto]:
    """Return the consumers of `node`, through any Gather, if it is a layer norm and all of them are linear layers."""
    if node.op_type != "LayerNormalization":
        return []
    layers = [
        layer
        for consumer in editor.consumers[node.output[0]]
        for layer in (editor.consumers[consumer.output[0]] if consumer.op_type == "Gather" else [consumer])
    ]
    return layers if all(_is_linear(editor, layer) for layer in layers) else []


def _smooth_norm_output(
    editor: GraphEditor, norm: NodeProto, layers: list[NodeProto], activation_range: np.ndarray
) -> np.ndarray:
    """Move half of each channel's excess `activation_range` from `norm` into the weights of `layers` (SmoothQuant).

    Return the factor by which each channel of the activations is divided.
    """
    weights = [np.abs(editor.constants[layer.input[1]]) for layer in layers]
    weight_range = np.max([(weight / (weight.max(0) + 1e-12)).max(1) for weight in weights], 0) + 1e-6
    floored_range = activation_range + _RANGE_FLOOR_FRACTION * activation_range.mean()
    factors = np.sqrt(floored_range / weight_range).astype(np.float32)
    for index in _NORM_PARAMETER_INDICES:
        norm.input[index] = editor.add_constant(f"{norm.name}/{index}", editor.constants[norm.input[index]] / factors)
    for layer in layers:
        scaled_weight = editor.constants[layer.input[1]] * factors[:, None]
        layer.input[1] = editor.add_constant(f"{layer.name}/smooth", scaled_weight)
    return factors
