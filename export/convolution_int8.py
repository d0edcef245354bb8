"""Quantizes a convolutional network to INT8 for the CPU, without the user's images.

Batch normalization makes activation ranges similar across image domains, so generic photographs are sufficient.
`python -m calib` fits the ranges to the user's images.
"""

import numpy as np
import onnx

from calib.quantization import quantize_convnet_for_cpu
from export.reference_images import load_calibration_images
from tclds_rt.backends.onnx_runtime.sessions import create_cpu_session, run_backbone
from tclds_rt.backends.self_check import compute_min_cosine
from tclds_rt.bundle.reading import CPU_BACKBONE_FILES, REFERENCE_FILE, Bundle

_MIN_CENTERED_COSINE = 0.98


def quantize_if_accurate(bundle: Bundle) -> bytes | None:
    """Return the INT8 backbone of `bundle`, or None if its error is large relative to the descriptors' variation."""
    reference = bundle.read_arrays(REFERENCE_FILE)
    backbone = onnx.load_from_string(bundle.read(CPU_BACKBONE_FILES["fp32"]))
    graph = quantize_convnet_for_cpu(backbone, load_calibration_images(bundle.manifest.image_size)).SerializeToString()
    centered = np.stack([run_backbone(create_cpu_session(graph), reference["pixels"]), reference["descriptors"]])
    centered -= reference["descriptors"].mean((0, 1))
    actual, expected = centered / np.linalg.norm(centered, axis=-1, keepdims=True)
    return graph if compute_min_cosine(actual, expected) >= _MIN_CENTERED_COSINE else None
