"""Static INT8 quantization of a transformer, for OpenVINO, which fuses each quantization into the preceding node.

Weights use all eight bits, so the graph requires a CPU with VNNI, whose accumulators cannot saturate.
"""

import numpy as np
from onnx import ModelProto, NodeProto

from tclds_rt.bundle.catalogue import MergeSchedule
from tclds_rt.bundle.graphs.editing import GraphEditor
from tclds_rt.bundle.graphs.fusion import fuse_attention
from tclds_rt.bundle.graphs.int8 import INT8_MAX, add_quantized_weight
from tclds_rt.bundle.graphs.merging import merge_tokens
from tclds_rt.bundle.graphs.smoothing import (
    ActivationRanges,
    is_gelu_output,
    list_quantizable_layers,
    smooth_activations,
)

_MIN_GELU_OUTPUT = -0.17
_UINT8_MAX = 255


def convert_to_static_int8(model: ModelProto, ranges: ActivationRanges, merge_schedule: MergeSchedule) -> ModelProto:
    """Return `model` in INT8 with activation scales from `ranges`, after merging tokens by `merge_schedule`."""
    smoothed_model, ranges = smooth_activations(merge_tokens(fuse_attention(model), merge_schedule), ranges)
    editor = GraphEditor(smoothed_model)
    for layer in list_quantizable_layers(editor, ranges):
        _quantize_layer(editor, layer, ranges[layer.input[0]])
    for node in editor.nodes:
        if node.op_type == "MultiHeadAttention":
            for index, name in enumerate(node.input[:2]):  # The query and the key.
                node.input[index] = _add_qdq_pair(editor, name, ranges[name].max() / INT8_MAX, np.int8(0))
    return editor.build_model()


def _quantize_layer(editor: GraphEditor, layer: NodeProto, channel_ranges: np.ndarray) -> None:
    name = layer.input[0]
    weight = editor.constants[layer.input[1]]
    if is_gelu_output(editor, name):
        # Equalizing the channels costs nothing once OpenVINO has fused the multiplication.
        factors = np.sqrt(np.maximum(channel_ranges / np.median(channel_ranges), 1))
        low = _MIN_GELU_OUTPUT
        high = (channel_ranges / factors).max()
        weight = weight * factors[:, None]
        name = editor.add_node("Mul", [name, editor.add_constant(f"{name}/shift", 1 / factors)], f"{name}/even")
    else:
        high = channel_ranges.max()
        low = -high
    scale = (high - low) / _UINT8_MAX
    weight_and_scale = add_quantized_weight(editor, layer, weight, np.abs(weight).max(0))
    layer.input[0] = _add_qdq_pair(editor, name, scale, np.uint8(np.ceil(-low / scale)))
    layer.input[1] = editor.add_node("DequantizeLinear", weight_and_scale, f"{layer.name}/weight", axis=1)


def _add_qdq_pair(editor: GraphEditor, name: str, scale: float, zero_point: np.integer) -> str:
    """Quantize and dequantize the tensor `name` with `scale` and `zero_point`, and return the result's name."""
    parameters = [
        editor.add_constant(f"{name}/step", np.array(scale, np.float32)),
        editor.add_constant(f"{name}/zero", np.array(zero_point)),
    ]
    quantized = editor.add_node("QuantizeLinear", [name, *parameters], f"{name}/quantised")
    return editor.add_node("DequantizeLinear", [quantized, *parameters], f"{name}/rounded")
