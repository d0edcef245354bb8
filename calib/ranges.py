"""Measures the ranges of a graph's activations on real images."""

from collections.abc import Iterable, Mapping, Sequence

import numpy as np
import onnx
from onnx import ModelProto

from tclds_rt.backends.onnx_runtime.sessions import create_cpu_session
from tclds_rt.bundle.graphs.fp16 import FP16_MAX, find_float_activations
from tclds_rt.images.frames import Pixels

FP16_HEADROOM = 4  # The factor by which activations on other images may exceed those on the samples.


def measure_channel_ranges(
    model: ModelProto, tensor_names: Sequence[str], images: Iterable[Pixels]
) -> dict[str, np.ndarray]:
    """Run `model` on `images`, and return the maximum absolute value per channel (last axis) of `tensor_names`."""
    instrumented = onnx.ModelProto()
    instrumented.CopyFrom(model)
    del instrumented.graph.output[:]
    instrumented.graph.output.extend(map(onnx.helper.make_empty_tensor_value_info, tensor_names))
    session = create_cpu_session(instrumented.SerializeToString())
    ranges: dict[str, np.ndarray] = {}
    for image in images:
        for name, value in zip(tensor_names, session.run(None, {"pixels": image[None]}), strict=True):
            ranges[name] = np.maximum(ranges.get(name, 0), np.abs(value).reshape(-1, value.shape[-1]).max(0))
    return ranges


def measure_layer_peaks(model: ModelProto, images: Iterable[Pixels]) -> dict[str, float]:
    """Run `model` on `images`, and return the maximum absolute value of each FP32 activation, keyed by tensor name."""
    ranges = measure_channel_ranges(model, sorted(find_float_activations(model)), images)
    return {name: float(channel_ranges.max()) for name, channel_ranges in ranges.items()}


def find_fp16_overflows(peaks: Mapping[str, float]) -> list[str]:
    """Return the tensor names whose value in `peaks` is NaN or leaves less than `FP16_HEADROOM` in FP16."""
    return [name for name, peak in peaks.items() if not peak < FP16_MAX / FP16_HEADROOM]
