"""Exports a model as a bundle that is verified against PyTorch."""

from pathlib import Path

import numpy as np
from safetensors.numpy import load_file

from export.convolution_int8 import quantize_if_accurate
from export.graphs import build_template
from export.parity import compare_with_pytorch
from tclds_rt.bundle.assembly import assemble_bundle
from tclds_rt.bundle.manifest import Target
from tclds_rt.bundle.reading import CPU_BACKBONE_FILES, Bundle, InMemoryBundle
from tclds_rt.bundle.weights import fetch_weights
from tclds_rt.bundle.writing import list_replaceable_files, write_bundle
from tclds_rt.terminal import print_message
from training.model import TCDSNet
from training.seen_classes import SEEN_CLASSES_FILE


def load_published_weights(model: TCDSNet) -> dict[str, np.ndarray]:
    """Return the published weights of the backbone of `model`, or an empty dictionary if it is not pretrained."""
    return load_file(fetch_weights(model.config.pretrained)) if model.config.pretrained else {}


def export_bundle(model: TCDSNet, output_directory: Path, target: Target, template_only: bool = False) -> Bundle:
    """Write `model` to `output_directory` as a bundle for `target`, and return the opened bundle.

    Nothing is written unless every graph agrees with PyTorch. With `template_only`, the published weights and the
    lower precisions are verified, but not written.
    """
    list_replaceable_files(output_directory)  # Fail before the slow steps if the directory cannot be overwritten.
    weights = load_published_weights(model)
    manifest, template_files = build_template(model.eval(), target, weights)
    files = assemble_bundle(InMemoryBundle(output_directory, manifest, template_files), weights)
    if CPU_BACKBONE_FILES["int8"] not in files:
        int8_graph = quantize_if_accurate(InMemoryBundle(output_directory, manifest, files))
        if int8_graph:
            files[CPU_BACKBONE_FILES["int8"]] = int8_graph
            manifest = manifest.model_copy(update={"cpu_precision": "int8"})
    for name, cosine in compare_with_pytorch(InMemoryBundle(output_directory, manifest, files), model).items():
        print_message(f"{name} agrees with PyTorch (cosine {cosine:.5f})")
    if model.seen_classes.root:
        files[SEEN_CLASSES_FILE] = model.seen_classes.model_dump_json().encode()
    return write_bundle(output_directory, manifest, template_files if template_only else files)
