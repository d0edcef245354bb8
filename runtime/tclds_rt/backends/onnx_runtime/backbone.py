"""Runs a backbone on the CPU with ONNX Runtime."""

import numpy as np

from tclds_rt.backends.onnx_runtime.sessions import create_bundle_session, ort, run_backbone
from tclds_rt.bundle.reading import Network
from tclds_rt.images.frames import Pixels


class OnnxRuntimeBackbone:
    """Implements `CpuBackbone` with the file `graph` of `network`."""

    def __init__(self, network: Network, graph: str, threads: int | None) -> None:
        self.graph = graph
        self.engine = f"ONNX Runtime {ort.__version__}"
        self._session = create_bundle_session(network, graph, threads)

    def __call__(self, image: Pixels) -> np.ndarray:
        return run_backbone(self._session, [image])
