"""Opens the heads' small graphs on the CPU: with ONNX Runtime, or in numpy where that cannot be loaded."""

import functools
from collections.abc import Callable
from types import ModuleType
from typing import TypeAlias

import numpy as np
from numpy.typing import ArrayLike

from tclds_rt.backends.base import Scores
from tclds_rt.backends.onnx_runtime.library import load_onnx_runtime
from tclds_rt.bundle.ranking import RANKING_GRAPH
from tclds_rt.bundle.reading import SCORE_OUTPUTS, GraphDirectory
from tclds_rt.errors import TcldsError

GraphRunner: TypeAlias = Callable[..., dict[str, np.ndarray]]
"""Maps named inputs to named outputs. It ignores inputs that the graph does not take."""


def open_graph(bundle: GraphDirectory, name: str, graph: bytes) -> GraphRunner:
    """Return a runner of `graph`, which is the content of `bundle`'s file `name`."""
    if sessions := _import_sessions():
        return functools.partial(
            sessions.run_session, sessions.create_bundle_session(bundle, name, threads=1, graph=graph)
        )
    from tclds_rt.backends.numpy_graphs import open_numpy_graph

    return open_numpy_graph(bundle.directory / name, graph)


def open_inverter() -> Callable[[np.ndarray], np.ndarray]:
    return sessions.create_matrix_inverter() if (sessions := _import_sessions()) else np.linalg.inv


@functools.cache
def open_ranking_graph() -> GraphRunner:
    if sessions := _import_sessions():
        return functools.partial(
            sessions.run_session, sessions.create_cpu_session(RANKING_GRAPH.read_bytes(), threads=1)
        )
    from tclds_rt.backends.numpy_graphs import open_numpy_graph

    return open_numpy_graph(RANKING_GRAPH, RANKING_GRAPH.read_bytes())


def rank_scores(scores: Scores, prior: ArrayLike, named: ArrayLike | None = None) -> np.ndarray:
    """Return (B, *Bundle.output_shape), as a back end does: the ranking of `scores`, then their other fields.

    `prior` holds the calibration coefficients. `named` (C,) is 0 for a background image, and is all 1 by default.
    """
    ranking = open_ranking_graph()(
        **dict(zip(SCORE_OUTPUTS, scores, strict=True)),
        prior=np.asarray(prior, np.float32),
        named=np.asarray(np.ones(scores.probabilities.shape[1]) if named is None else named, np.float32),
        has_patches=np.array([scores.object_map is not None], np.float32),
    )["ranking"]
    return np.concatenate([ranking, *(output for output in scores[1:] if output is not None)], 1)


def _import_sessions() -> ModuleType | None:
    """Return None where ONNX Runtime cannot be loaded, as on a Jetson with cores offline. TensorRT still works."""
    try:
        load_onnx_runtime()
    except TcldsError:
        return None
    from tclds_rt.backends.onnx_runtime import sessions

    return sessions
