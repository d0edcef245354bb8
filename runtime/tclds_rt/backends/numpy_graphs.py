"""Runs the heads' small graphs in numpy, where ONNX Runtime cannot be loaded."""

from collections.abc import Callable
from pathlib import Path

import numpy as np
import onnx
from onnx.reference import ReferenceEvaluator
from onnx.reference.op_run import OpRun

from tclds_rt.errors import TcldsError


class GatherElements(OpRun):
    """Replaces onnx's reference operator, whose `np.choose` is limited to 32 or 64 rows."""

    def _run(self, data: np.ndarray, indices: np.ndarray, axis: int = 0) -> tuple[np.ndarray]:
        return (np.take_along_axis(data, indices, axis),)


def open_numpy_graph(path: Path, graph: bytes) -> Callable[..., dict[str, np.ndarray]]:
    """Return a function that maps the named inputs of the serialized `graph` to its named outputs.

    The function ignores inputs that the graph does not declare. `path` is only for error messages.
    """
    try:
        evaluator = ReferenceEvaluator(onnx.load_from_string(graph), new_ops=[GatherElements])
    except Exception as error:  # The errors of protobuf and onnx have no common base class.
        raise TcldsError(f"{path}: onnx {onnx.__version__} cannot load it: {error}") from error

    def run_graph(**inputs: np.ndarray) -> dict[str, np.ndarray]:
        with np.errstate(all="ignore"):  # As in ONNX Runtime, an overflow gives inf without a warning.
            outputs = evaluator.run(None, {name: inputs[name] for name in evaluator.input_names})
        return dict(zip(evaluator.output_names, outputs, strict=True))

    return run_graph
