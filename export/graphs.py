"""Builds a classifier's template: its graphs and PyTorch's reference outputs, without the published weights."""

import hashlib
from collections.abc import Mapping

import numpy as np
import torch

from calib.ranges import measure_channel_ranges
from export.head_graphs import trace_head_graphs
from export.reference_images import REFERENCE_IMAGE_DIRECTORY, load_calibration_images
from export.tracing import trace_backbone
from tclds_rt.bundle.catalogue import DEFAULT
from tclds_rt.bundle.graphs.editing import bind_weights
from tclds_rt.bundle.graphs.smoothing import list_calibrated_tensors
from tclds_rt.bundle.manifest import Manifest, Target
from tclds_rt.bundle.reading import ACTIVATION_RANGES_FILE, CPU_BACKBONE_FILES, REFERENCE_FILE, pack_arrays
from tclds_rt.images.directories import list_files
from tclds_rt.images.reading import load_image
from tclds_rt.images.views import FULL_VIEW, PATCH_MODEL_VIEWS, REGION_MODEL_VIEWS, View
from training.checkpoint import PRETRAINED_PREFIX
from training.model import TCDSNet

_FINGERPRINT_LENGTH = 32


def build_template(
    model: TCDSNet, target: Target, published_weights: Mapping[str, np.ndarray]
) -> tuple[Manifest, dict[str, bytes]]:
    """Return the manifest and files of `model` for `target`. The backbone takes `published_weights` as inputs."""
    backbone = trace_backbone(model, published_weights)
    files = {f"{name}.onnx": graph.SerializeToString() for name, graph in trace_head_graphs(model).items()}
    files[CPU_BACKBONE_FILES["fp32"]] = backbone.SerializeToString()

    pixels = np.stack([load_image(path, model.config.image_size) for path in list_files(REFERENCE_IMAGE_DIRECTORY)])
    with torch.no_grad():
        files[REFERENCE_FILE] = pack_arrays({"pixels": pixels, "descriptors": model(torch.from_numpy(pixels)).numpy()})
    bound_backbone = bind_weights(backbone, published_weights)
    if calibrated_tensors := list_calibrated_tensors(bound_backbone):
        images = [*pixels, *load_calibration_images(model.config.image_size)]
        files[ACTIVATION_RANGES_FILE] = pack_arrays(measure_channel_ranges(bound_backbone, calibrated_tensors, images))

    manifest = Manifest(
        version=2 if model.config.patches else 1,
        backbone=model.config.backbone,
        fingerprint=compute_fingerprint(model),
        target=target,
        image_size=model.config.image_size,
        descriptor_width=model.backbone.width,
        regions=model.backbone.regions,
        views=list(get_enrolled_views(model)),
        second_look=model.config.gate == "best_regions",
        prior=model.head.prior.tolist(),
        patches=model.backbone.patches,
        cpu_precision="int8" if calibrated_tensors else "fp32",
    )
    return manifest, files


def get_enrolled_views(model: TCDSNet) -> tuple[View, ...]:
    """Return the views of each image that `model` enrolls. Only per-image selection can choose among several views."""
    if model.config.patches:
        return PATCH_MODEL_VIEWS
    return REGION_MODEL_VIEWS if model.config.pool == "each_photo" else (FULL_VIEW,)


def compute_fingerprint(model: TCDSNet) -> str:
    """Return a hash of everything that determines the descriptors of `model`.

    The head is excluded, so that changing it does not require embedding a gallery again.
    """
    # Galleries store this hash, so the hashed text must never change. That includes the format of the views, and the
    # default model's digest for a backbone that is not pretrained.
    weights_sha256 = (model.config.pretrained or DEFAULT).sha256
    views = [
        f"View(size={size}, mirrored={mirrored}, x={x}, y={y})" for size, mirrored, x, y in get_enrolled_views(model)
    ]
    views_text = f"({', '.join(views)}{',' * (len(views) == 1)})"
    digest = hashlib.sha256(f"{model.config.backbone} {model.config.image_size} {weights_sha256} {views_text}".encode())
    if model.backbone.patches:
        digest.update(model.backbone.patches.model_dump_json().encode())
    for name, tensor in sorted([*model.backbone.named_parameters(), *model.backbone.named_buffers()]):
        if not f"backbone.{name}".startswith(PRETRAINED_PREFIX):
            digest.update(name.encode() + tensor.detach().numpy().tobytes())
    return digest.hexdigest()[:_FINGERPRINT_LENGTH]
