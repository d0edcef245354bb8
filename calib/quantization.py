"""Builds static INT8 Q/DQ graphs with ONNX Runtime's quantizer."""

import logging
import tempfile
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import Any

import onnx
from onnx import ModelProto

from tclds_rt.backends.onnx_runtime.library import load_onnx_runtime
from tclds_rt.bundle.graphs.editing import GraphEditor
from tclds_rt.bundle.graphs.fp16 import convert_to_fp16
from tclds_rt.bundle.graphs.smoothing import is_gelu_output, list_inner_layers
from tclds_rt.images.frames import Pixels

load_onnx_runtime()  # Must precede the import below: it disables telemetry and checks the CPU's cores.
from onnxruntime.quantization import CalibrationDataReader, QuantFormat, QuantType, quantize_static  # noqa: E402

_FP16_QDQ_OPSET = 19


class _ImageReader(CalibrationDataReader):
    def __init__(self, images: Sequence[Pixels]) -> None:
        self._images = iter(images)

    def get_next(self) -> dict[str, Pixels] | None:
        return next(({"pixels": image[None]} for image in self._images), None)


def quantize_for_tensorrt(model: ModelProto, images: Sequence[Pixels], fp32_tensors: Collection[str]) -> ModelProto:
    """Return `model` in INT8 with scales from `images`. The other layers are in FP16, except those on `fp32_tensors`.

    TensorRT accepts only signed, symmetric quantization with floating-point biases.
    """
    editor = GraphEditor(model)
    # GELU's output has a long tail on one side, which one symmetric scale cannot represent.
    layer_names = [layer.name for layer in list_inner_layers(editor) if not is_gelu_output(editor, layer.input[0])]
    quantized = _run_quantizer(
        model,
        images,
        activation_type=QuantType.QInt8,
        op_types_to_quantize=["Conv", "MatMul"],
        nodes_to_quantize=layer_names,
        extra_options={
            "ActivationSymmetric": True,
            "QuantizeBias": False,
            "AddQDQPairToWeight": True,
            "OpTypesToExcludeOutputQuantization": ["Conv", "MatMul"],
            "MinimumRealRange": 1e-3,  # Prevents a scale from underflowing in FP16.
        },
    )
    return convert_to_fp16(GraphEditor(quantized).build_model(_FP16_QDQ_OPSET), fp32_tensors)


def quantize_convnet_for_cpu(model: ModelProto, images: Sequence[Pixels]) -> ModelProto:
    """Return `model` in INT8 with scales from `images`. Its 7-bit weights cannot saturate on x86 without VNNI."""
    return _run_quantizer(
        model,
        images,
        activation_type=QuantType.QUInt8,
        reduce_range=True,
        op_types_to_quantize=["Conv", "MaxPool", "LeakyRelu", "Add"],
    )


def _run_quantizer(model: ModelProto, images: Sequence[Pixels], **options: Any) -> ModelProto:
    logging.disable(logging.WARNING)  # It recommends, on the root logger, preprocessing that the exporter has done.
    try:
        with tempfile.TemporaryDirectory() as directory:
            input_path = Path(directory, "input.onnx")
            output_path = Path(directory, "output.onnx")
            onnx.save(model, input_path)
            quantize_static(input_path, output_path, _ImageReader(images), QuantFormat.QDQ, per_channel=True, **options)
            return onnx.load(output_path)
    finally:
        logging.disable(logging.NOTSET)
