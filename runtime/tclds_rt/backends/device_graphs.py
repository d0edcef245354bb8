"""Provides the graphs to compile for a network: its stored graphs, the GPU resize, and scoring with ranking."""

import functools
import hashlib
from typing import TYPE_CHECKING

import numpy as np

from tclds_rt.backends.gpu.resize_filters import CANVASES
from tclds_rt.bundle.ranking import RANKING_GRAPH
from tclds_rt.bundle.reading import SCORE_FILE, Bundle, Network

if TYPE_CHECKING:
    from onnx import ModelProto

RESIZE_GRAPHS = {canvas.graph_name: canvas for canvas in CANVASES}
_REWRITE_VERSION = 1  # Increment when the output of `read_device_graph` changes, to invalidate cached engines.


def read_device_graph(network: Network, name: str, batch_size: int) -> bytes:
    """Return the serialized ONNX graph `name`: a file of `network`, or one of `RESIZE_GRAPHS` for `batch_size`."""
    if name in RESIZE_GRAPHS:
        from tclds_rt.backends.gpu.resize_graph import build_resize_graph  # Imports onnx, which is slow.

        return build_resize_graph(network, RESIZE_GRAPHS[name], batch_size).SerializeToString()
    if name == SCORE_FILE and isinstance(network, Bundle):
        return _append_ranking(network).SerializeToString()
    return network.read(name)


def hash_device_graph(network: Network, name: str) -> str:
    """Return a digest that identifies `read_device_graph`'s result for `network` and `name`, without building it.

    A resize graph's digest covers the `repr` of its canvas and of the preprocessor. Renaming those classes or their
    fields therefore invalidates cached and shipped resize engines.
    """
    if name in RESIZE_GRAPHS:
        sources = [RESIZE_GRAPHS[name], network.preprocessor]
    elif name == SCORE_FILE and isinstance(network, Bundle):
        sources = [network.get_sha256(name), RANKING_GRAPH.read_bytes()]
    else:
        return network.get_sha256(name)
    return hashlib.sha256(ascii([_REWRITE_VERSION, *sources]).encode()).hexdigest()


def _append_ranking(bundle: Bundle) -> "ModelProto":
    """Return the score graph of `bundle` with one output, so that a frame needs one device-to-host copy.

    The output, `answers`, is the ranking followed by the scores. The added input `named` is 0 for background classes,
    and `prior` holds the calibration coefficients.
    """
    import onnx

    from tclds_rt.bundle.graphs.editing import GraphEditor

    model = onnx.load_from_string(bundle.read(SCORE_FILE))
    ranking = onnx.compose.add_prefix_graph(
        onnx.load(RANKING_GRAPH).graph, "ranking/", rename_inputs=False, rename_outputs=False
    )
    graph = model.graph
    manifest = bundle.manifest
    score_names = [output.name for output in graph.output[1:]]
    graph.node.extend(ranking.node)
    graph.initializer.extend(ranking.initializer)
    del graph.output[:]
    declare_tensor = functools.partial(onnx.helper.make_tensor_value_info, elem_type=onnx.TensorProto.FLOAT)
    graph.input.append(declare_tensor("named", shape=["classes"]))
    graph.input.append(declare_tensor("prior", shape=np.shape(manifest.prior)))
    graph.output.append(declare_tensor("answers", shape=["batch", *bundle.output_shape]))
    editor = GraphEditor(model)
    editor.add_constant("has_patches", np.array([manifest.patches is not None], np.float32))
    editor.add_node("Concat", ["ranking", *score_names], "answers", axis=1)
    return editor.build_model()
