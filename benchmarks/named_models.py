"""python benchmarks/named_models.py: the frame latency of each pretrained model."""

import tempfile
from contextlib import ExitStack
from pathlib import Path

import typer
from frames import FRAME_SIZES, load_sample_classes, load_sample_frames
from latency import measure_interleaved, print_latencies

from tclds_rt import Classifier
from tclds_rt.bundle.catalogue import DEFAULT, MODELS_BY_NAME


def main() -> None:
    with tempfile.TemporaryDirectory() as directory, ExitStack() as stack:
        functions = {}
        for name in MODELS_BY_NAME:
            classifier = stack.enter_context(Classifier(Path(directory, name), name))
            classifier.enroll_classes(load_sample_classes())
            functions[name] = classifier.classify
        for title, size in FRAME_SIZES.items():
            latencies_ms = measure_interleaved(functions, load_sample_frames(size), call_count=5, round_count=12)
            print_latencies(title, latencies_ms, baseline=DEFAULT.name)


if __name__ == "__main__":
    typer.run(main)
