"""Measures the latency, throughput and memory use that `tclds-rt bench` reports."""

import itertools
from collections.abc import Callable
from contextlib import closing
from dataclasses import dataclass

import psutil

from tclds_rt.backends.gpu.backend import GpuBackend
from tclds_rt.backends.gpu.device import ContextGuard
from tclds_rt.bundle.reading import REFERENCE_FILE, Bundle
from tclds_rt.classifier import Classifier
from tclds_rt.images.frames import resize
from tclds_rt.images.reading import load_image
from tclds_rt.recognition.session import InferenceSession
from tclds_rt.tasks.classification.head import ClassifierHead
from tclds_rt.timing import Latency, measure_latency

_FRAME_SIZE = (640, 480)
_THROUGHPUT_BATCH_COUNT = 16
_BYTES_PER_MB = 1e6


@dataclass(frozen=True)
class BenchmarkReport:
    """The result of `run_benchmark`. The field names are JSON keys."""

    backend: str
    stages: dict[str, Latency]
    images_per_second: float
    """The throughput of `classify_batch`, for images of the model's input size."""
    memory_mb: float
    """The resident memory of this process."""
    gpu_memory_mb: float | None
    """The GPU memory that all processes use, or None on the CPU."""


def run_benchmark(
    open_session: Callable[[], InferenceSession[Bundle]], open_classifier: Callable[[], Classifier], seconds: float
) -> BenchmarkReport:
    """Measure each stage through `open_session`, and then end-to-end calls, for `seconds` each.

    `open_classifier` must use a temporary gallery, because the bundle's reference images are enrolled in it.
    """
    with closing(open_session()) as session:
        bundle = session.network
        images = list(bundle.read_arrays(REFERENCE_FILE)["pixels"])
        frames = itertools.cycle([resize(image[..., ::-1], *_FRAME_SIZE) for image in images])
        inputs = itertools.cycle(images)
        image_size = bundle.manifest.image_size
        session.set_score_inputs(ClassifierHead(bundle).fit(list(session.extract_descriptors(images)[:, None])))
        stages: dict[str, Callable[[], object]] = {
            "resize": lambda: load_image(next(frames), image_size),
            "backbone": lambda: session.extract_descriptors([next(inputs)]),
            "backbone and head": lambda: list(session.backend.compute_scores([next(inputs)])),
        }
        latencies = {name: measure_latency(call, seconds) for name, call in stages.items()}
        memory_mb = psutil.Process().memory_info().rss / _BYTES_PER_MB
        gpu_memory_mb = None
        if isinstance(session.backend, GpuBackend):
            with ContextGuard(session.backend.driver):
                gpu_memory_mb = session.backend.driver.get_used_memory() / _BYTES_PER_MB
    with open_classifier() as classifier:
        classifier.enroll_classes({f"image {index}": image for index, image in enumerate(images)}, "rgb")
        latencies["frame to result"] = measure_latency(lambda: classifier.classify(next(frames)), seconds)
        batch = list(itertools.islice(inputs, _THROUGHPUT_BATCH_COUNT * classifier.batch_size))
        batch_latency = measure_latency(lambda: classifier.classify_batch(batch, "rgb"), seconds)
        images_per_second = 1000 * len(batch) / batch_latency.median_ms
        return BenchmarkReport(classifier.summary, latencies, images_per_second, memory_mb, gpu_memory_mb)
