"""Converts a graph to FP16. A strongly typed TensorRT network takes its precision only from the graph's types."""

from collections.abc import Collection

import numpy as np
from onnx import ModelProto, TensorProto, shape_inference

from tclds_rt.bundle.graphs.editing import GraphEditor

FP16_MAX = float(np.finfo(np.float16).max)


def find_float_activations(model: ModelProto) -> set[str]:
    """Return the names of the FP32 tensors that the nodes of `model` produce."""
    graph = shape_inference.infer_shapes(model).graph
    node_outputs = {name for node in graph.node for name in node.output}
    tensors = (*graph.value_info, *graph.output)
    return node_outputs & {tensor.name for tensor in tensors if tensor.type.tensor_type.elem_type == TensorProto.FLOAT}


def convert_to_fp16(model: ModelProto, fp32_tensors: Collection[str] = (), cast_norms: bool = True) -> ModelProto:
    """Return `model` in FP16, except for its normalizations and the nodes that produce or consume `fp32_tensors`.

    If `cast_norms` is false, layer norms take FP16, and the runtime must accumulate in FP32, as ONNX Runtime does.
    """
    editor = GraphEditor(model)
    float_constants = {name for name, value in editor.constants.items() if value.dtype == np.float32}
    float_names = find_float_activations(model) | float_constants
    fp32_names = {*fp32_tensors, *(name for name in float_constants if _exceeds_fp16(editor.constants[name]))}
    fp16_names: set[str] = set()
    is_in_final_norm = False

    def cast_tensor(name: str, to_fp16: bool) -> str:
        if name not in float_names or (name in fp16_names) == to_fp16:
            return name
        if name in editor.constants:
            return editor.add_constant(f"{name}/fp16", editor.constants[name].astype(np.float16))
        suffix, element_type = ("fp16", TensorProto.FLOAT16) if to_fp16 else ("fp32", TensorProto.FLOAT)
        return editor.add_node("Cast", [name], f"{name}/{suffix}", to=element_type)

    for node in editor.nodes:
        is_in_final_norm |= node.op_type == "ReduceL2"  # The graph ends with the L2 normalization of the descriptors.
        is_norm = is_in_final_norm or (cast_norms and node.op_type == "LayerNormalization")
        is_fp16 = not is_norm and fp32_names.isdisjoint([*node.input, *node.output])
        node.input[:] = [cast_tensor(name, is_fp16) for name in node.input]
        if is_fp16 and node.output[0] in float_names:
            fp16_names.update(node.output)
            if node.op_type == "Cast":
                next(attribute for attribute in node.attribute if attribute.name == "to").i = TensorProto.FLOAT16
    return editor.build_model()


def _exceeds_fp16(value: np.ndarray) -> bool:
    return bool(np.abs(value).max(initial=0) > FP16_MAX)
