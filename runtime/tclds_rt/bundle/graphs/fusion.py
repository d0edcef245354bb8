"""Replaces decomposed attention with ONNX Runtime's fused operator. TensorRT fuses the decomposed form itself."""

from onnx import ModelProto, NodeProto

from tclds_rt.bundle.graphs.editing import CONTRIB_DOMAIN, GraphEditor

QKV_INPUT_COUNT = 3  # The leading inputs of MultiHeadAttention: query, key and value.
ATTENTION_BIAS_INDEX = 5  # The optional input that is added to the attention logits.


def fuse_attention(model: ModelProto) -> ModelProto:
    """Return `model` with a MultiHeadAttention node in place of each attention subgraph."""
    editor = GraphEditor(model)
    for node in editor.nodes:
        if node.op_type == "Softmax":
            _fuse_around_softmax(editor, node)
    return editor.build_model()


def _fuse_around_softmax(editor: GraphEditor, softmax: NodeProto) -> None:
    mask_add = editor.match_backward(softmax.input[0], "Add")
    logits_matmul = editor.match_backward((mask_add or softmax).input[0], "MatMul")
    values_matmul = editor.match_forward(softmax.output[0], "MatMul")
    output_reshape = editor.match_forward(softmax.output[0], "MatMul", "Transpose", "Reshape")
    if not (logits_matmul and values_matmul and output_reshape):
        return
    head_reshapes = [
        reshape
        for name in (*logits_matmul.input, values_matmul.input[1])
        if (reshape := editor.match_backward(name, "Transpose", "Reshape"))
    ]
    if len(head_reshapes) != QKV_INPUT_COUNT:
        return
    inputs = [reshape.input[0] for reshape in head_reshapes]
    if mask_add:
        bias = editor.constants[mask_add.input[1]]
        inputs += ["", "", editor.add_constant(f"{mask_add.input[1]}/4d", bias.reshape(1, 1, *bias.shape[-2:]))]
    _, _, head_count, *_ = editor.constants[head_reshapes[0].input[1]]
    output = output_reshape.output[0]
    editor.add_node("MultiHeadAttention", inputs, output, domain=CONTRIB_DOMAIN, num_heads=int(head_count), scale=1.0)
