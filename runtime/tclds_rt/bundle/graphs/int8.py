"""Dynamic INT8 quantization of a transformer's matrix products, for ONNX Runtime.

Activation scales are computed on each run, so the graph must process one image at a time.
"""

import numpy as np
from onnx import ModelProto, NodeProto, helper

from tclds_rt.bundle.catalogue import MergeSchedule
from tclds_rt.bundle.graphs.editing import CONTRIB_DOMAIN, GraphEditor
from tclds_rt.bundle.graphs.fusion import QKV_INPUT_COUNT, fuse_attention
from tclds_rt.bundle.graphs.merging import merge_tokens
from tclds_rt.bundle.graphs.smoothing import ActivationRanges, list_quantizable_layers, smooth_activations

INT8_MAX = 127
_MIN_SCALE = np.float32(1e-12)  # Prevents a division by zero in a channel whose weights are all zero.
_WEIGHT_SCALE_BIAS_INDICES = (1, 2, 4)  # Inputs of DynamicQuantizeMatMul.


def convert_to_dynamic_int8(model: ModelProto, ranges: ActivationRanges, merge_schedule: MergeSchedule) -> ModelProto:
    """Return `model` in INT8, after merging tokens by `merge_schedule` and smoothing activations with `ranges`."""
    smoothed_model, _ = smooth_activations(merge_tokens(fuse_attention(model), merge_schedule), ranges)
    editor = GraphEditor(smoothed_model)
    for layer in list_quantizable_layers(editor, ranges):
        _quantize_layer(editor, layer)
    for node in editor.nodes:
        if node.op_type == "Erf":
            _approximate_gelu(editor, node)
        elif node.op_type == "MultiHeadAttention" and len(node.input) == QKV_INPUT_COUNT:
            _fuse_projections(editor, node)
    return editor.build_model()


def add_quantized_weight(editor: GraphEditor, layer: NodeProto, weight: np.ndarray, bounds: np.ndarray) -> list[str]:
    """Add the INT8 `weight` of `layer` and its scales to `editor`, and return the names of these two constants.

    `bounds` is the magnitude that maps to `INT8_MAX` in each output channel.
    """
    scale = bounds / INT8_MAX + _MIN_SCALE
    return [
        editor.add_constant(f"{layer.name}/int8", np.rint(weight / scale).astype(np.int8)),
        editor.add_constant(f"{layer.name}/scale", scale),
    ]


def _quantize_layer(editor: GraphEditor, layer: NodeProto) -> None:
    weight = editor.constants[layer.input[1]]
    # x86 without VNNI adds adjacent products in 16 bits. Bounding each pair of weights, instead of halving the range
    # of all weights, prevents saturation and preserves most of the eighth bit.
    pair_bounds = np.abs(weight).reshape(-1, 2, weight.shape[1]).sum(1).max(0)
    inputs = [layer.input[0], *add_quantized_weight(editor, layer, weight, pair_bounds)]
    output = layer.output[0]
    if (bias_add := editor.match_forward(output, "Add")) and bias_add.input[1] in editor.constants:
        inputs += ["", bias_add.input[1]]
        output = bias_add.output[0]
    editor.add_node("DynamicQuantizeMatMul", inputs, output, domain=CONTRIB_DOMAIN)


def _approximate_gelu(editor: GraphEditor, erf: NodeProto) -> None:
    """Replace the GELU around `erf` with the tanh approximation, whose error is far below one INT8 step."""
    first_node = editor.match_backward(erf.input[0], "Div")
    last_node = editor.match_forward(erf.output[0], "Add", "Mul", "Mul")
    if first_node and last_node:
        editor.add_node("FastGelu", first_node.input[:1], last_node.output[0], domain=CONTRIB_DOMAIN)


def _fuse_projections(editor: GraphEditor, attention: NodeProto) -> None:
    """Fuse an unmasked self-`attention` with its three quantized projections, so that the input is quantized once."""
    projections = [editor.producers[name] for name in attention.input]
    if len({projection.input[0] for projection in projections}) != 1:
        return
    weight, weight_scale, bias = (
        editor.add_constant(
            f"{attention.name}/{index}",
            np.concatenate([editor.constants[projection.input[index]] for projection in projections], -1),
        )
        for index in _WEIGHT_SCALE_BIAS_INDICES
    )
    tokens, token_scale, zero_point = (f"{attention.name}/{suffix}" for suffix in ("tokens", "step", "zero"))
    editor.add_node("DynamicQuantizeLinear", projections[0].input[:1], tokens, token_scale, zero_point)
    inputs = [tokens, weight, bias, token_scale, weight_scale, "", zero_point]
    attributes = {attribute.name: helper.get_attribute_value(attribute) for attribute in attention.attribute}
    editor.add_node("QAttention", inputs, *attention.output, domain=CONTRIB_DOMAIN, **attributes)
