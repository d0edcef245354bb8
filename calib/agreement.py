"""Measures how closely a lower precision agrees with FP32, in descriptors and in predictions."""

from contextlib import closing
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from calib.samples import Samples
from tclds_rt.backends.base import Backend
from tclds_rt.backends.cpu import CpuBackbone, CpuBackend
from tclds_rt.backends.factory import BackendOptions
from tclds_rt.backends.onnx_runtime.sessions import create_bundle_session, run_backbone
from tclds_rt.backends.self_check import MIN_COSINE, MismatchError, compute_min_cosine, verify_backend
from tclds_rt.bundle.reading import Bundle
from tclds_rt.tasks.classification.head import ClassifierHead
from tclds_rt.tasks.classification.pipeline import open_session
from tclds_rt.terminal import print_message, track_progress
from tclds_rt.timing import measure_latency

# An FP32 prediction is clear if it is this many times as probable as the second class. A near tie may go either way.
CLEAR_PROBABILITY_RATIO = 1.5
MIN_CLEAR_AGREEMENT = 0.99
_TIMING_SECONDS = 0.5


class BackboneRun(NamedTuple):
    """The output of one backbone graph on the sample images."""

    device: str
    descriptors: np.ndarray
    """(N, m, d), for the support images and then the queries."""
    latency_ms: float | None
    """For one image. None if the target hardware was simulated."""
    is_rejected: bool = False
    """Whether the runtime's self-check would reject the graph."""


@dataclass(frozen=True)
class Agreement:
    """The comparison of one graph with FP32. The field names are keys of the JSON report."""

    graph: str
    """The graph's file name."""
    ran_on: str
    """The back end and device."""
    mean_cosine: float
    """The mean cosine similarity of the region descriptors."""
    least_cosine: float
    """The minimum cosine similarity, as the self-check computes it."""
    same_answers: float
    """The fraction of queries with the same top-1 class."""
    same_clear_answers: float
    """That fraction among the queries with a clear FP32 prediction."""
    milliseconds: float | None
    """The latency for one image. None if the target hardware was simulated."""
    passed: bool


def run_on_backend(bundle: Bundle, options: BackendOptions, samples: Samples) -> BackboneRun:
    """Run the backbone of `bundle` on `samples`, with the back end that the runtime selects for `options`."""
    with closing(open_session(bundle, options)) as session:
        return _measure_backend(session.backend, session.summary, samples)


def run_int8_on_cpu(bundle: Bundle, backbone: CpuBackbone, head: ClassifierHead, samples: Samples) -> BackboneRun:
    """Run the INT8 `backbone` of `bundle` on `samples`, and self-check it with `head`.

    This bypasses the back-end factory, which would fall back to another graph or raise if the self-check failed.
    """
    with closing(CpuBackend(backbone, "int8", head, bundle.preprocessor)) as backend:
        run = _measure_backend(backend, f"cpu ({backend.device_name})", samples)
        try:
            verify_backend(backend, bundle, head)
        except MismatchError as error:
            print_message(f"{backbone.graph}: {error}")
            return run._replace(is_rejected=True)
        return run


def simulate_on_cpu(bundle: Bundle, graph_name: str, samples: Samples) -> BackboneRun:
    """Run the GPU graph `graph_name` of `bundle` on `samples` with the CPU.

    Weights and casts are rounded as on a GPU, but sums are accumulated in FP32.
    """
    images = samples.images
    session = create_bundle_session(bundle, graph_name)
    descriptors = run_backbone(session, track_progress(images, graph_name, len(images)))
    return BackboneRun("cpu (simulated GPU graph)", descriptors, latency_ms=None)


def measure_agreement(
    graph_name: str, precision: str, run: BackboneRun, fp32_run: BackboneRun, head: ClassifierHead, samples: Samples
) -> Agreement:
    """Compare `run` with `fp32_run` against the tolerance of `precision`. `head` classifies the `samples`."""

    def compute_probabilities(descriptors: np.ndarray) -> np.ndarray:
        *support, queries = np.split(descriptors, np.cumsum([len(images) for images in samples.support]))
        return head.score(queries, head.fit(support)).probabilities

    expected = compute_probabilities(fp32_run.descriptors)
    is_same = compute_probabilities(np.nan_to_num(run.descriptors)).argmax(-1) == expected.argmax(-1)
    second_probability, top_probability = np.sort(expected)[:, -2:].T
    is_clear = top_probability >= CLEAR_PROBABILITY_RATIO * second_probability
    clear_agreement = float(is_same[is_clear].mean() if is_clear.any() else is_same.mean())
    min_cosine = compute_min_cosine(run.descriptors, fp32_run.descriptors, head.bundle)
    region_count = len(head.bundle.manifest.regions)
    return Agreement(
        graph=graph_name,
        ran_on=run.device,
        mean_cosine=float((run.descriptors * fp32_run.descriptors)[:, :region_count].sum(-1).mean()),
        least_cosine=min_cosine,
        same_answers=float(is_same.mean()),
        same_clear_answers=clear_agreement,
        milliseconds=run.latency_ms,
        passed=not run.is_rejected and min_cosine >= MIN_COSINE[precision] and clear_agreement >= MIN_CLEAR_AGREEMENT,
    )


def _measure_backend(backend: Backend, device: str, samples: Samples) -> BackboneRun:
    images = samples.images
    descriptors = backend.extract_descriptors(track_progress(images, device, len(images)))
    latency = measure_latency(lambda: backend.extract_descriptors(images[:1]), seconds=_TIMING_SECONDS)
    return BackboneRun(device, descriptors, latency.median_ms)
