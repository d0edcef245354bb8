"""Assembles a bundle from a template, which is a bundle whose backbone takes the published weights as inputs."""

from collections.abc import Mapping

import numpy as np
import onnx

from tclds_rt.bundle.catalogue import MODELS_BY_BACKBONE, MergeSchedule
from tclds_rt.bundle.graphs.editing import bind_weights
from tclds_rt.bundle.graphs.fp16 import convert_to_fp16
from tclds_rt.bundle.graphs.int8 import convert_to_dynamic_int8
from tclds_rt.bundle.graphs.smoothing import ActivationRanges
from tclds_rt.bundle.graphs.static_int8 import convert_to_static_int8
from tclds_rt.bundle.reading import (
    ACTIVATION_RANGES_FILE,
    CPU_BACKBONE_FILES,
    GPU_BACKBONE_FILES,
    STATIC_INT8_FILE,
    Bundle,
    GraphDirectory,
)


def assemble_bundle(template: GraphDirectory, weights: Mapping[str, np.ndarray]) -> dict[str, bytes]:
    """Return the files of `template`, with `weights` bound into its backbone in each precision of its target."""
    files = template.read_all()
    backbone = bind_weights(onnx.load_from_string(files[CPU_BACKBONE_FILES["fp32"]]), weights)
    files[CPU_BACKBONE_FILES["fp32"]] = backbone.SerializeToString()
    if template.manifest.target != "cpu":
        files[GPU_BACKBONE_FILES["fp16"]] = convert_to_fp16(backbone).SerializeToString()
    if ACTIVATION_RANGES_FILE in template:
        # A detector needs a separate descriptor for each patch, so it merges no tokens.
        schedule = MODELS_BY_BACKBONE[template.manifest.backbone].merge_schedule if isinstance(template, Bundle) else {}
        files |= build_int8_graphs(backbone, template.read_arrays(ACTIVATION_RANGES_FILE), schedule)
    return files


def build_int8_graphs(
    backbone: onnx.ModelProto, ranges: ActivationRanges, merge_schedule: MergeSchedule
) -> dict[str, bytes]:
    """Return the INT8 graphs of the transformer `backbone` for ONNX Runtime and OpenVINO, keyed by file name.

    Both smooth the activations with `ranges`, and merge tokens according to `merge_schedule`.
    """
    converters = {CPU_BACKBONE_FILES["int8"]: convert_to_dynamic_int8, STATIC_INT8_FILE: convert_to_static_int8}
    return {name: convert(backbone, ranges, merge_schedule).SerializeToString() for name, convert in converters.items()}
