"""Builds the ONNX graph that crops and resizes frames on a GPU.

TensorRT's own Resize has no antialiasing, so each axis is a matrix product. The filters are inputs, so one engine
serves every frame size and crop.
"""

import numpy as np
from onnx import ModelProto, TensorProto, helper

from tclds_rt.backends.gpu.resize_filters import CHANNEL_COUNT, Canvas, get_input_shapes
from tclds_rt.bundle.graphs.editing import OPSET, GraphBuilder
from tclds_rt.bundle.reading import Network
from tclds_rt.images.patches import PatchPreprocessor


def build_resize_graph(network: Network, canvas: Canvas, batch_size: int) -> ModelProto:
    """Return the graph from `batch_size` frames on `canvas` to `pixels`, the input of `network`'s backbone."""
    inputs = [
        helper.make_tensor_value_info(name, TensorProto.UINT8 if name == "frames" else TensorProto.FLOAT, shape)
        for name, shape in get_input_shapes(network, canvas, batch_size).items()
    ]
    output = helper.make_tensor_value_info("pixels", TensorProto.UINT8, (batch_size, *network.input_shape))
    signature = helper.make_graph([], canvas.graph_name, inputs, [output])
    graph = GraphBuilder(helper.make_model(signature, opset_imports=[helper.make_opsetid("", OPSET)]), "resize")
    op = graph.add_op
    preprocessor = network.preprocessor
    size = preprocessor.side
    crop_count = preprocessor.crop_count

    # FP16 represents each 8-bit level exactly, and their weighted mean to within a fraction of a level.
    frames = op("Reshape", op("Cast", "frames", to=TensorProto.FLOAT16), [batch_size, canvas.height, -1])
    row_weights = _expand_filters(graph, 1, canvas.height, canvas.tap_count)
    rows = op("MatMul", op("Reshape", row_weights, [batch_size, crop_count * size, canvas.height]), frames)
    planes = op("Transpose", op("Reshape", rows, [-1, size, canvas.width, CHANNEL_COUNT]), perm=[0, 1, 3, 2])
    column_weights = op("Reshape", _expand_filters(graph, 0, canvas.width, canvas.tap_count), [-1, size, canvas.width])
    planes = op("Reshape", planes, [-1, size * CHANNEL_COUNT, canvas.width])
    resized = op("MatMul", planes, op("Transpose", column_weights, perm=[0, 2, 1]))
    resized = op("Reshape", resized, [batch_size, -1, CHANNEL_COUNT, size])

    is_bgr = op("Greater", op("Reshape", "is_bgr", [batch_size, 1, 1, 1]), np.float32(0))
    rgb = op("Transpose", op("Where", is_bgr, op("Gather", resized, [2, 1, 0], axis=2), resized), perm=[0, 1, 3, 2])
    levels = op("Round", op("Clip", rgb, np.float16(0), np.float16(255)))
    if isinstance(preprocessor, PatchPreprocessor):
        levels = _pack_patches(graph, levels, preprocessor)
    graph.add_node("Cast", [levels], "pixels", to=TensorProto.UINT8)
    return graph.build_model()


def _expand_filters(graph: GraphBuilder, axis: int, length: int, tap_count: int) -> str:
    """Return the dense weights (n, length / tap_count, tap_count) of the filters for `axis`, 0 for x or 1 for y."""
    op = graph.add_op
    filters = op("Reshape", op("Gather", "filters", [axis], axis=2), [-1, 1, tap_count + 1])
    weights = op("Cast", op("Slice", filters, [0], [tap_count], [2]), to=TensorProto.FLOAT16)
    positions = np.arange(length, dtype=np.float32).reshape(1, -1, tap_count)
    distances = op("Abs", op("Sub", positions, op("Slice", filters, [tap_count], [tap_count + 1], [2])))
    return op("Mul", weights, op("Cast", op("Less", distances, np.float32(tap_count / 2)), to=TensorProto.FLOAT16))


def _pack_patches(graph: GraphBuilder, crops: str, preprocessor: PatchPreprocessor) -> str:
    """Return the resized `crops` in the packed patch layout of `preprocessor`."""
    op = graph.add_op
    patch_size = preprocessor.packer.patch
    crop_count = preprocessor.crop_count
    grid_size = preprocessor.side // patch_size
    patches = op(
        "Transpose", op("Reshape", crops, [-1, patch_size, grid_size, patch_size * CHANNEL_COUNT]), perm=[0, 2, 1, 3]
    )
    indices = op("Cast", op("Gather", "patch_table", 0, axis=1), to=TensorProto.INT32)
    patches = op("Gather", op("Reshape", patches, [1, crop_count, grid_size**2, -1]), indices, axis=2)
    positions = op("Cast", op("Gather", "patch_table", [1, 2, 3, 4], axis=1), to=TensorProto.FLOAT16)
    return op("Concat", patches, op("Expand", positions, [1, crop_count, 1, 1]), axis=3)
