"""Exports a pretrained model's detector as a template: graphs and reference outputs, without the published weights."""

import hashlib
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np
import onnx
import torch
from safetensors.numpy import load_file

from calib.ranges import measure_channel_ranges
from export.reference_images import REFERENCE_IMAGE_DIRECTORY, load_calibration_images
from export.tracing import trace_function, trace_patch_backbone
from tclds_rt.bundle.detector import CROPS_STAGE, SCENE_STAGE, DetectorBundle, DetectorStage, build_reference_input
from tclds_rt.bundle.graphs.editing import GraphEditor, bind_weights
from tclds_rt.bundle.graphs.smoothing import list_calibrated_tensors
from tclds_rt.bundle.manifest import DetectorManifest
from tclds_rt.bundle.reading import ACTIVATION_RANGES_FILE, CPU_BACKBONE_FILES, REFERENCE_FILE, pack_arrays
from tclds_rt.bundle.token_shape import set_token_shape
from tclds_rt.bundle.weights import fetch_weights
from tclds_rt.bundle.writing import write_graph_directory
from tclds_rt.images.directories import list_files
from tclds_rt.images.patches import CROP_GRID_SIZE, Packer
from tclds_rt.images.reading import load_downscaled_image, load_image
from tclds_rt.iterators import batched
from tclds_rt.tasks.detection.examples import RECIPE, ROWS
from tclds_rt.tasks.detection.head import GRAPH_OUTPUTS
from training.finding.crops import PARTS, pool_parts
from training.finding.model import DetectorNet

_REFERENCE_PATCH_COUNT = 16  # The number of descriptors stored for each stage.
_FINGERPRINT_DIGEST_LENGTH = 25
_MOSAIC_COLUMN_COUNT = 8
_MAX_CALIBRATION_SCENE_SIZE = 1024

# Sizes of the example inputs. They differ from each other and from 1, so that the tracer keeps each axis dynamic.
_EXAMPLE_CLASS_COUNT = 7
_EXAMPLE_IMAGE_COUNT = 3
_EXAMPLE_SCATTER_ROW_COUNTS = {"spread": 5, "part_spread": 6, "scene": 7, "outside": 8}
_EXAMPLE_GRID = (41.0, 31.0)


def export_detector(model: DetectorNet) -> DetectorBundle:
    """Write `model` to the package's templates, and return the opened template."""
    pretrained = model.pretrained_model
    weights = load_file(fetch_weights(pretrained))
    digest = hashlib.sha256(f"{pretrained.sha256} {RECIPE}".encode()).hexdigest()
    manifest = DetectorManifest(
        backbone=pretrained.backbone,
        fingerprint=f"finder-{digest[:_FINGERPRINT_DIGEST_LENGTH]}",
        target="datacenter",
        descriptor_width=model.backbone.width,
        cpu_precision="int8",
        patch=pretrained.patch_size,
        position_grid=model.backbone.position_grid,
        prior=model.prior.tolist(),
    )
    packer = Packer(manifest.patch, manifest.position_grid)
    image = load_image(REFERENCE_IMAGE_DIRECTORY / "astronaut.jpg", 2 * CROP_GRID_SIZE * pretrained.patch_size)
    inputs = {
        stage: torch.from_numpy(build_reference_input(image, packer, stage))[None]
        for stage in (SCENE_STAGE, CROPS_STAGE)
    }
    backbone = trace_patch_backbone(model, inputs[CROPS_STAGE], weights)
    files = trace_detector_head(model) | {CPU_BACKBONE_FILES["fp32"]: backbone.SerializeToString()}

    bound_backbone = bind_weights(backbone, weights).SerializeToString()
    reference = {"photo": image}
    ranges: dict[str, np.ndarray] = {}
    for stage, pixels in inputs.items():
        with torch.no_grad():
            descriptors = model(pixels).flatten(0, 2).numpy()
        reference[stage.name] = descriptors[:: len(descriptors) // _REFERENCE_PATCH_COUNT][:_REFERENCE_PATCH_COUNT]
        graph = onnx.load_from_string(set_token_shape(bound_backbone, stage.window_count, stage.patch_count))
        calibration_inputs = _generate_calibration_inputs(packer, stage)
        for name, peaks in measure_channel_ranges(graph, list_calibrated_tensors(graph), calibration_inputs).items():
            ranges[name] = np.maximum(ranges.get(name, 0), peaks)
    files |= {REFERENCE_FILE: pack_arrays(reference), ACTIVATION_RANGES_FILE: pack_arrays(ranges)}
    return write_graph_directory(DetectorBundle, pretrained.detector_template_directory, manifest, files)


def trace_detector_head(model: DetectorNet) -> dict[str, bytes]:
    """Return a serialized graph for each step of the head of `model`, keyed by file name."""
    head = model.head
    functions: dict[str, Callable[..., Any]] = {
        "locate": head.locate_object,
        "pool": pool_parts,
        "select": head.select_descriptors,
        "scatter": head.compute_scatter,
        "weigh": head.compute_prototypes,
        SCENE_STAGE.name: head.propose_boxes,
        CROPS_STAGE.name: head.classify_crops,
    }
    files = {}
    for name, inputs in _create_example_inputs(model.backbone.width).items():
        traced = trace_function(head, functions[name], inputs, GRAPH_OUTPUTS[name], _get_dynamic_axes(name, inputs))
        files[f"{name}.onnx"] = GraphEditor(traced).build_model().SerializeToString()
    return files


def _create_example_inputs(width: int) -> dict[str, dict[str, torch.Tensor]]:
    """Return the inputs of each graph by ONNX name, in parameter order, for descriptors of dimension `width`."""

    def create_descriptors(*shape: int) -> torch.Tensor:
        return torch.rand(*shape, width)

    class_count = _EXAMPLE_CLASS_COUNT
    prototypes = {"vectors": create_descriptors(class_count), "offsets": torch.zeros(class_count)}
    return {
        "locate": {"patches": create_descriptors(CROPS_STAGE.patch_count)},
        "pool": {
            "patches": create_descriptors(CROPS_STAGE.window_count, CROPS_STAGE.patch_count),
            "boxes": torch.rand(CROPS_STAGE.window_count, 4),
        },
        "select": {
            name: create_descriptors(_EXAMPLE_IMAGE_COUNT, ROWS[name])
            for name in ("inside", "around", "parts", "outside")
        },
        "scatter": {name: create_descriptors(row_count) for name, row_count in _EXAMPLE_SCATTER_ROW_COUNTS.items()},
        "weigh": {
            "means": create_descriptors(class_count),
            "templates": create_descriptors(class_count, PARTS**2),
            "outsides": create_descriptors(class_count),
            "scene_centre": create_descriptors(),
            "scene_inverse": create_descriptors(width),
            "outside_centre": create_descriptors(),
            "inverse": create_descriptors(width),
        },
        SCENE_STAGE.name: {
            "descriptors": create_descriptors(1, SCENE_STAGE.window_count, SCENE_STAGE.patch_count),
            **prototypes,
            "aspects": torch.ones(class_count, 2),
            "present": torch.ones(class_count),
            "grid": torch.tensor(_EXAMPLE_GRID),
        },
        CROPS_STAGE.name: {
            "descriptors": create_descriptors(1, CROPS_STAGE.window_count, CROPS_STAGE.patch_count),
            **prototypes,
            "parts": create_descriptors(class_count, PARTS**2),
            "present": torch.ones(class_count),
            "centre": create_descriptors(),
            "inverse": create_descriptors(width),
        },
    }


def _get_dynamic_axes(graph_name: str, inputs: Mapping[str, torch.Tensor]) -> dict[str, list[str]]:
    if graph_name == "select":
        return {name: ["photos"] for name in inputs}
    if graph_name == "scatter":
        return {name: [f"{name}_rows"] for name in inputs}
    return {name: ["classes"] for name, tensor in inputs.items() if len(tensor) == _EXAMPLE_CLASS_COUNT}


def _generate_calibration_inputs(packer: Packer, stage: DetectorStage) -> Iterator[np.ndarray]:
    crops = load_calibration_images(CROP_GRID_SIZE * packer.patch)
    if stage == CROPS_STAGE:
        yield from map(packer.pack_crops, batched(crops, CROPS_STAGE.window_count))
        return
    mosaic = np.vstack([np.hstack(row) for row in batched(crops, _MOSAIC_COLUMN_COUNT)])
    images = [
        load_downscaled_image(path, _MAX_CALIBRATION_SCENE_SIZE) for path in list_files(REFERENCE_IMAGE_DIRECTORY)
    ]
    for scene in (mosaic, *images):
        patches, _ = packer.pack_scene(scene)
        yield patches
