"""Traces each step of a classifier's head as a graph that is dynamic in the number of classes, images and queries.

The names of graphs, inputs, outputs and axes in this module are stored in bundles, and must not change.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from onnx import ModelProto
from torch import Tensor
from torch.nn.functional import normalize

from export.tracing import trace_function
from tclds_rt.bundle.graphs.editing import GraphEditor
from tclds_rt.bundle.reading import SCORE_OUTPUTS, STATISTICS_TENSOR
from training.head.evidence import compute_class_statistics, score_queries, score_queries_with_patches
from training.head.head import RegionPrototypes
from training.head.object_head import ClassSelection, ObjectHead, PatchPrototypes
from training.head.ranking import rank_classes
from training.model import TCDSNet

_PER_CLASS_INPUTS = ("means", "present", "vectors", STATISTICS_TENSOR, *PatchPrototypes._fields)
_DYNAMIC_AXES = {"descriptors": ["batch"]} | {name: ["classes"] for name in _PER_CLASS_INPUTS}
_STATISTICS_WIDTH = 2

# Sizes of the example inputs. They differ from each other and from 1, so that the tracer keeps each axis dynamic.
_BATCH_SIZE = 2
_SHOT_COUNT = 3
_BACKGROUND_COUNT = 4
_PATCH_SHOT_COUNT = 5
_CLASS_COUNT = 7
_REGION_COUNT = 9
_FEATURE_COUNT = 11
_REGRESSION_COUNT = 3


class _Step(NamedTuple):
    """A function to trace as one graph."""

    function: Callable[..., Any]
    example_inputs: dict[str, Tensor]
    """Keyed by ONNX name, in the order of the function's parameters."""
    output_names: Sequence[str]


def trace_head_graphs(model: TCDSNet) -> dict[str, ModelProto]:
    """Return a graph for each step of the head of `model`, keyed by the stem of its file name."""
    head = model.head
    width = model.backbone.width
    support = normalize(torch.rand(_CLASS_COUNT, _SHOT_COUNT, len(model.backbone.regions), width), dim=-1)
    means = support.mean((1, 2))
    identity = torch.eye(width)
    class_count = torch.tensor(float(_CLASS_COUNT))
    with torch.no_grad():
        prototypes = {name: tensor.clone() for name, tensor in head.fit_prototypes(support)._asdict().items()}
    score_inputs = {
        "descriptors": support[:_BATCH_SIZE, 0].clone(),
        "present": torch.ones(_CLASS_COUNT),
        STATISTICS_TENSOR: torch.ones(_CLASS_COUNT, _STATISTICS_WIDTH),
        **prototypes,
    }
    gallery_inputs = {"total": means.sum(0), "count": class_count}

    def summarize_support(support: Tensor) -> tuple[Tensor, Tensor]:
        regions = head.get_upright_regions(support) if isinstance(head, ObjectHead) else support
        return head.compute_pool_means(regions), compute_class_statistics(regions, head.background)

    def compute_prototypes(*inputs: Tensor) -> tuple[Tensor, ...]:
        # Cloned, because a graph's output cannot be one of its inputs.
        return tuple(tensor.clone() for tensor in head.compute_prototypes(*inputs))

    def compute_scores(descriptors: Tensor, present: Tensor, statistics: Tensor, *fields: Tensor) -> tuple[Tensor, ...]:
        return score_queries(head, descriptors, RegionPrototypes(*fields), statistics, present).to_tuple()

    *region_outputs, _object_map = SCORE_OUTPUTS
    steps = {
        "summarise": _Step(summarize_support, {"photos": support}, ["summaries", STATISTICS_TENSOR]),
        "select": _Step(head.select_descriptors, {"photos": support} | gallery_inputs, ["means", "moment"]),
        "scatter": _Step(head.compute_scatter, {"means": means, "moment": identity, "count": class_count}, ["scatter"]),
        "weigh": _Step(
            compute_prototypes, {"means": means, "inverse": identity, "count": class_count}, ["vectors", "centre"]
        ),
        "score": _Step(compute_scores, score_inputs, region_outputs),
    }
    # A support image has one descriptor for each region of each enrolled view.
    axes: dict[str, Any] = _DYNAMIC_AXES | {"photos": ["classes", "shots", "descriptors_of_photo"]}
    if isinstance(head, ObjectHead):
        steps |= _create_patch_steps(head, steps["summarise"], gallery_inputs, score_inputs)
        axes |= {"photos": [None, "shots", "rows"], "sample": ["sampled", "sample_rows"], "ignored": ["backgrounds"]}
    return {
        name: GraphEditor(trace_function(head, function, inputs, output_names, axes)).build_model()
        for name, (function, inputs, output_names) in steps.items()
    }


def trace_ranking_graph() -> ModelProto:
    """Return the graph that the runtime appends to every score graph. All of its sizes are dynamic."""
    probabilities, features, region_match, _object_map = SCORE_OUTPUTS
    inputs = {
        probabilities: torch.rand(_BATCH_SIZE, _CLASS_COUNT),
        features: torch.rand(_BATCH_SIZE, _FEATURE_COUNT),
        region_match: torch.rand(_BATCH_SIZE, _REGION_COUNT),
        "named": torch.ones(_CLASS_COUNT),
        "prior": torch.rand(_REGRESSION_COUNT, _FEATURE_COUNT + 1),
        "has_patches": torch.ones(1),
    }
    axes = {
        probabilities: ["batch", "classes"],
        features: ["batch", "features"],
        region_match: ["batch", "regions"],
        "named": ["classes"],
        "prior": ["regressions", "weights"],
    }
    return GraphEditor(trace_function(torch.nn.Module(), rank_classes, inputs, ["ranking"], axes)).build_model()


def _create_patch_steps(
    head: ObjectHead, summary_step: _Step, gallery_inputs: dict[str, Tensor], score_inputs: dict[str, Tensor]
) -> dict[str, _Step]:
    """Return the steps that differ for a `head` with patches, which enrolls one class at a time."""
    row_count = head.row_count + (len(head.covered) - 1) * head.region_count
    support = normalize(torch.rand(1, _PATCH_SHOT_COUNT, row_count, len(head.background)), dim=-1)
    full_views = support[0, :, : head.row_count]
    select_inputs = {
        "photos": support,
        "sample": support[0, :_SHOT_COUNT].clone(),
        "ignored": full_views[:_BACKGROUND_COUNT].clone(),
        "is_background": torch.zeros(1),
        **gallery_inputs,
    }
    with torch.no_grad():
        _, example_prototypes = head.fit_with_patches([support[0]] * _CLASS_COUNT)
    score_inputs = score_inputs | {"descriptors": full_views[:_BATCH_SIZE].clone()} | example_prototypes._asdict()

    def select_class(*inputs: Tensor) -> tuple[Tensor, ...]:
        return tuple(head.select_class(*inputs))

    def compute_scores(descriptors: Tensor, present: Tensor, statistics: Tensor, *fields: Tensor) -> tuple[Tensor, ...]:
        region_field_count = len(RegionPrototypes._fields)
        regions = RegionPrototypes(*fields[:region_field_count])
        patches = PatchPrototypes(*fields[region_field_count:])
        return score_queries_with_patches(head, descriptors, regions, patches, statistics, present).to_tuple()

    return {
        "summarise": summary_step._replace(example_inputs={"photos": support}),
        "select": _Step(select_class, select_inputs, ClassSelection._fields),
        "score": _Step(compute_scores, score_inputs, SCORE_OUTPUTS),
    }
