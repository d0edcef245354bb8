"""Merges the most similar patch tokens between a transformer's blocks, as in ToMe (Bolya et al. 2023).

The input is the region backbone's graph for one image, with fused attention. Its last two blocks are masked: they add
a copy of the CLS token for each window of the frame.
"""

from typing import Any

import numpy as np
from onnx import ModelProto, NodeProto, TensorProto

from tclds_rt.bundle.catalogue import MergeSchedule
from tclds_rt.bundle.graphs.editing import GraphBuilder
from tclds_rt.bundle.graphs.fusion import ATTENTION_BIAS_INDEX

_MIN_TOKEN_SIZE = np.float32(1e-20)  # Keeps the logarithm of a masked token's size finite.
_LAYER_NORM_EPSILON = 1e-6


def merge_tokens(model: ModelProto, schedule: MergeSchedule) -> ModelProto:
    """Return `model` with patch tokens merged after the blocks in `schedule`. The output shape is unchanged."""
    if not schedule:
        return model
    builder = _MergeBuilder(model, "merge")
    *unmasked, first_masked, last_masked = [node for node in builder.nodes if node.op_type == "MultiHeadAttention"]
    visibility = (builder.constants[last_masked.input[ATTENTION_BIAS_INDEX]][0, 0] == 0).astype(np.float32)
    window_count = len(visibility) - 1
    token_count = original_count = visibility.shape[1] - window_count
    # (1 + windows, tokens): the number of each token's patches that lie in the full frame, and in each window.
    sizes = builder.add_constant("merge/counts", visibility[:, :original_count])
    patch_to_token: Any = np.arange(1, original_count)
    for block_index, attention in enumerate(unmasked):
        _unmerge_patches(builder, attention, patch_to_token)
        if token_count < original_count:
            attention.input.extend(["", "", _add_size_bias(builder, sizes, [0] * token_count)])
        if block_index in schedule:
            merge_count = round(schedule[block_index] * (original_count - 1))
            sizes, new_indices = _merge_after_attention(builder, attention, sizes, token_count, merge_count)
            patch_to_token = builder.add_op("Gather", new_indices, patch_to_token)
            token_count -= merge_count
    _unmerge_patches(builder, last_masked, patch_to_token)

    sizes = builder.add_op("Concat", sizes, visibility[:, original_count:], axis=1)
    window_rows = list(range(1, 1 + window_count))
    first_masked.input[ATTENTION_BIAS_INDEX] = _add_size_bias(builder, sizes, [0] * token_count + window_rows)
    last_masked.input[ATTENTION_BIAS_INDEX] = _add_size_bias(builder, sizes, [0, *window_rows])
    for node in builder.nodes:
        # Renumber the gathers that copy the CLS token for the windows, and that select the outputs.
        if node.op_type == "Gather" and not builder.match_backward(node.input[0], "MatMul"):
            indices = builder.constants[node.input[1]]
            indices = indices[(indices < token_count) | (indices >= original_count)]
            indices = np.where(indices < token_count, indices, indices - original_count + token_count)
            node.input[1] = builder.add_constant(f"{node.name}/merged", indices)
    return builder.build_model()


class _MergeBuilder(GraphBuilder):
    def add_top_k(self, values: str, count: int) -> tuple[str, str]:
        """Return the tensors of the `count` largest `values` along the last axis, and of their indices."""
        top_values = next(self._names)
        top_indices = next(self._names)
        self.add_node("TopK", [values, self.as_tensor([count])], top_values, top_indices)
        return top_values, top_indices

    def normalize_rows(self, rows: str, reduction: str) -> str:
        """Divide `rows` by their `reduction`. OpenVINO's LpNormalization takes as long as a transformer block."""
        return self.add_op("Div", rows, self.add_op(reduction, rows, [-1]))


def _add_size_bias(builder: _MergeBuilder, sizes: str, rows: list[int]) -> str:
    """Return the bias that makes attention proportional to token size. `rows` selects each query's row of `sizes`."""
    return builder.add_op("Gather", builder.add_op("Log", builder.add_op("Max", sizes, _MIN_TOKEN_SIZE)), [[rows]])


def _unmerge_patches(builder: _MergeBuilder, attention: NodeProto, patch_to_token: Any) -> None:
    """Gather by `patch_to_token` wherever patch descriptors are projected from the input of `attention`."""
    key_projection = builder.match_backward(attention.input[1], "Add", "MatMul")
    assert key_projection is not None
    for layer in builder.consumers[key_projection.input[0]]:
        if layer.op_type == "MatMul" and (gather := builder.match_forward(layer.output[0], "Gather")):
            gather.input[1] = builder.as_tensor(patch_to_token)


def _merge_after_attention(
    builder: _MergeBuilder, attention: NodeProto, sizes: str, token_count: int, merge_count: int
) -> tuple[str, str]:
    """Merge `merge_count` of the `token_count` tokens after the residual connection of `attention`.

    Return the tensors of the new `sizes`, and of each previous token's new index.
    """
    op = builder.add_op
    residual_add = builder.match_forward(attention.output[0], "MatMul", "Add", "Add")
    assert residual_add is not None
    tokens = residual_add.output[0]
    norm = next(consumer for consumer in builder.consumers[tokens] if consumer.op_type == "LayerNormalization")
    normalized = op("LayerNormalization", op("Squeeze", tokens, [0]), *norm.input[1:], epsilon=_LAYER_NORM_EPSILON)
    new_indices = _match_tokens(builder, builder.normalize_rows(normalized, "ReduceL2"), token_count, merge_count)
    is_member = op("Equal", new_indices, np.arange(token_count - merge_count)[:, None])
    membership = op("Cast", is_member, to=TensorProto.FLOAT)
    weights = builder.normalize_rows(op("Mul", membership, op("Gather", sizes, 0)), "ReduceSum")
    merged_tokens = op("MatMul", weights, tokens)
    for consumer in builder.consumers[tokens]:
        consumer.input[:] = [merged_tokens if name == tokens else name for name in consumer.input]
    return op("Gemm", sizes, membership, transB=1), new_indices


def _match_tokens(builder: _MergeBuilder, features: str, token_count: int, merge_count: int) -> str:
    """Return the tensor of each token's new index, by bipartite matching of the unit vectors `features`.

    Every second patch is a destination, in a checkerboard pattern if the patches form a square. Of the other patches,
    the `merge_count` with the highest similarity to a destination are merged into it. Token 0 is the CLS token.
    """
    op = builder.add_op
    patches = np.arange(token_count - 1)
    grid_size = round(len(patches) ** 0.5)
    is_destination = (patches + patches // grid_size) % 2 == 1 if grid_size**2 == len(patches) else patches % 2 == 0
    destinations = 1 + patches[is_destination]
    sources = 1 + patches[~is_destination]
    similarity = op("Gemm", op("Gather", features, sources), op("Gather", features, destinations), transB=1)
    best_similarity, best_destination = builder.add_top_k(similarity, 1)
    _, order = builder.add_top_k(op("Squeeze", best_similarity, [1]), len(sources))
    matches = op("Gather", op("Squeeze", best_destination, [1]), op("Slice", order, [0], [merge_count]))
    merged_indices = op("Add", matches, 1)
    new_indices = np.zeros(token_count, np.int64)
    new_indices[destinations] = 1 + np.arange(len(destinations))
    source_indices = op("Concat", merged_indices, np.arange(1 + len(destinations), token_count - merge_count), axis=0)
    return op("ScatterElements", new_indices, op("Gather", sources, order), source_indices)
