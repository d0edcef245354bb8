"""Runs a classifier's backbone and score graph on OpenVINO, so that a frame does not switch between libraries."""

import functools
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np

from tclds_rt.backends.base import ScoreInputs, Scorer
from tclds_rt.backends.cpu import CpuBackbone, CpuBackend
from tclds_rt.backends.device_graphs import hash_device_graph, read_device_graph
from tclds_rt.backends.openvino.backbone import OpenVinoBackbone
from tclds_rt.backends.openvino.compiling import create_request, load_library
from tclds_rt.bundle.reading import SCORE_FILE, Bundle, Network
from tclds_rt.images.crops import NetworkInput, Preprocessor

CLASS_CAPACITY = 64
"""OpenVINO is faster only with static shapes. A larger gallery uses the `Scorer`, so enrolling never compiles."""


def open_openvino(network: Network, scorer: Scorer, threads: int | None) -> CpuBackend:
    """Return an INT8 back end for `network`. A detector's score graphs take little time, so `scorer` runs them."""
    if not isinstance(network, Bundle):
        return CpuBackend(OpenVinoBackbone(network, threads), "int8", scorer, network.preprocessor)
    load_library()  # Before the second thread starts: the first call edits `sys.modules`, and handles signals.
    model_key = [hash_device_graph(network, SCORE_FILE), CLASS_CAPACITY]
    properties = {"INFERENCE_PRECISION_HINT": "f32"}  # The default is BF16 on CPUs that have it.
    with ThreadPoolExecutor(1, "tclds-compile") as pool:
        read_model = functools.partial(_read_score_model, network)
        score_request = pool.submit(
            create_request, network.directory / SCORE_FILE, model_key, read_model, threads, properties
        )
        return OpenVinoBackend(OpenVinoBackbone(network, threads), scorer, network.preprocessor, score_request.result())


class OpenVinoBackend(CpuBackend):
    """Scores galleries of up to `CLASS_CAPACITY` classes with the OpenVINO inference request `score_request`."""

    def __init__(self, backbone: CpuBackbone, scorer: Scorer, preprocessor: Preprocessor, score_request: Any) -> None:
        super().__init__(backbone, "int8", scorer, preprocessor)
        self._request = score_request
        self._descriptors = self._request.get_tensor("descriptors").data
        self._is_within_capacity = False

    def set_score_inputs(self, score_inputs: ScoreInputs) -> None:
        self._is_within_capacity = score_inputs.class_count <= CLASS_CAPACITY
        if not self._is_within_capacity:
            super().set_score_inputs(score_inputs)
            return
        graph_inputs = score_inputs.to_graph_inputs(CLASS_CAPACITY)
        for port in self._request.model_inputs:
            if port.any_name in graph_inputs:
                self._request.get_tensor(port).data[...] = graph_inputs[port.any_name]

    def compute_scores(self, inputs: Iterable[NetworkInput]) -> Iterator[np.ndarray]:
        return map(self._score_input, inputs) if self._is_within_capacity else super().compute_scores(inputs)

    def close(self) -> None:
        super().close()
        self._request = self._descriptors = None

    def _score_input(self, network_input: NetworkInput) -> np.ndarray:
        self._descriptors[...] = self.extract_descriptors([self._preprocessor.prepare_on_host(network_input)])
        return self._request.infer()[0]


def _read_score_model(bundle: Bundle, core: Any) -> Any:
    """Return the score graph of `bundle` for one image and `CLASS_CAPACITY` classes, with FP32 inputs."""
    openvino = load_library()
    model = core.read_model(read_device_graph(bundle, SCORE_FILE, 1))
    shapes = {}
    for port in model.inputs:
        dynamic_size = 1 if port.any_name == "descriptors" else CLASS_CAPACITY
        shapes[port.any_name] = [dynamic_size if axis.is_dynamic else axis.get_length() for axis in port.partial_shape]
    model.reshape(shapes)
    # An FP16 input would be converted in full for every frame.
    processor = openvino.preprocess.PrePostProcessor(model)
    for name in shapes:
        processor.input(name).tensor().set_element_type(openvino.Type.f32)
    return processor.build()
