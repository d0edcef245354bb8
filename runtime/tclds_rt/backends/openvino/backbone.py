"""Runs a backbone with OpenVINO."""

import importlib.util

import numpy as np

from tclds_rt.backends.openvino.compiling import create_request, load_library
from tclds_rt.bundle.reading import STATIC_INT8_FILE, Network
from tclds_rt.images.frames import Pixels, cv2

_AVX512_VNNI = 23  # OpenCV's feature id, which its Python module does not export.


def is_openvino_preferred(network: Network) -> bool:
    """Return whether OpenVINO is installed, and runs `network` faster than ONNX Runtime does on this CPU."""
    return STATIC_INT8_FILE in network and has_avx512_vnni() and importlib.util.find_spec("openvino") is not None


def has_avx512_vnni() -> bool:
    return cv2.checkHardwareSupport(_AVX512_VNNI)


class OpenVinoBackbone:
    """Implements `CpuBackbone` with the statically quantized INT8 graph."""

    graph = STATIC_INT8_FILE

    def __init__(self, network: Network, threads: int | None) -> None:
        self.engine = f"OpenVINO {load_library().__version__.partition('-')[0]}"
        self._request = create_request(
            network.directory / self.graph,
            network.get_sha256(self.graph),
            lambda core: core.read_model(network.read(self.graph)),
            threads,
            {},
        )
        self._pixels = self._request.get_input_tensor().data

    def __call__(self, image: Pixels) -> np.ndarray:
        self._pixels[0] = image
        return self._request.infer()[0]
