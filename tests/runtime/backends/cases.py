"""The back ends that tests run on. An unavailable one is skipped, unless $TCLDS_REQUIRE lists it."""

import os
from contextlib import contextmanager

import pytest

from tclds_rt.backends.factory import BackendOptions, open_backend
from tclds_rt.backends.gpu.device import UnavailableError
from tclds_rt.tasks.classification.head import ClassifierHead

CPU_ENGINES = ["ONNX Runtime", "OpenVINO"]
GPU_CASES = ["tensorrt/cuda-bindings", "tensorrt/pycuda", "cuda/cuda-bindings", "cuda/pycuda"]


@contextmanager
def select_backend(case):
    """Yield the options for `case`, with its CUDA library selected."""
    backend_name, _, library = case.partition("/")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TCLDS_CUDA_LIBRARY", library)
        try:
            yield BackendOptions(backend_name)
        except UnavailableError as error:
            if case in os.environ.get("TCLDS_REQUIRE", "").split():
                raise
            pytest.skip(str(error))


def open_classifier_backend(bundle, options):
    return open_backend(bundle, options, ClassifierHead(bundle))
