"""python benchmarks/gpu.py: run the back-end contract tests and the benchmarks on the available GPU."""

import functools
import importlib.util
import itertools
import subprocess
import sys
import tempfile
from collections.abc import Callable
from contextlib import ExitStack, closing
from pathlib import Path
from typing import Annotated

import numpy as np
import typer
from frames import EXAMPLE_SIZE, FRAME_SIZES, load_sample_classes, load_sample_frames
from latency import measure_interleaved, print_latencies

from tclds_rt import Classifier, TcldsError
from tclds_rt.backends.gpu.device import ContextGuard, UnavailableError, open_driver
from tclds_rt.backends.gpu.profiles import DATACENTER
from tclds_rt.images.directories import list_files
from tclds_rt.images.layouts import list_class_images
from tclds_rt.terminal import print_message, run_app
from tclds_rt.timing import measure_latency

TEST_DIRECTORY = Path(__file__).parents[1] / "tests"
DETECTOR_TEST = "export/test_detector.py::test_backend_passes_self_check_and_matches_pytorch"
CONTRACT_TESTS = [
    "runtime/backends/test_contract.py",
    "runtime/backends/test_device_resize.py::test_gpu_resize_matches_host",
    "runtime/backends/test_engines_on_gpu.py",
    f"{DETECTOR_TEST}[small-tensorrt]",
    f"{DETECTOR_TEST}[small-cuda]",
]
MODELS = ("small", "fast")
BATCH_IMAGE_COUNT = 2048
FunctionsByName = dict[str, Callable]
app = typer.Typer(add_completion=False)


@app.command()
def main(
    support: Annotated[
        Path | None, typer.Option(help="One directory per class. With --queries, compares predictions with FP32's.")
    ] = None,
    queries: Annotated[Path | None, typer.Option(help="Directory of the images for that comparison.")] = None,
    contract: Annotated[bool, typer.Option(help="Run the contract tests first.")] = True,
) -> None:
    test_command = [
        sys.executable,
        "-m",
        "pytest",
        "-q",
        "-rs",
        *(str(TEST_DIRECTORY / test) for test in CONTRACT_TESTS),
    ]
    with tempfile.TemporaryDirectory() as directory, ExitStack() as stack:
        classifiers = open_classifiers(Path(directory), stack)
        has_failed = contract and subprocess.run(test_command).returncode != 0
        backends = list(dict.fromkeys(classifier.backend for classifier in classifiers.values()))
        frame_baselines, batch_baselines = open_baselines("tensorrt" in backends, stack)
        time_frames(frame_baselines | {name: classifier.classify for name, classifier in classifiers.items()})
        time_batches(batch_baselines | {name: classifier.classify_batch for name, classifier in classifiers.items()})
    if support and queries:
        compare_predictions(backends, support, queries)
    subprocess.run([sys.executable, Path(__file__).with_name("finding.py")], check=True)
    raise typer.Exit(1 if has_failed else 0)


def open_classifiers(directory: Path, stack: ExitStack) -> dict[str, Classifier]:
    """Return a classifier for each of MODELS on each installed GPU back end, with its gallery in `directory`."""
    classifiers = {}
    for backend, model in itertools.product(("tensorrt", "cuda"), MODELS):
        try:
            classifier = stack.enter_context(Classifier(directory / model, model, backend=backend))
        except UnavailableError as error:
            print_message(f"Skipping {model} on {backend}: {error}")
            continue
        classifier.enroll_classes(load_sample_classes())
        classifiers[f"{model} on {classifier.summary}"] = classifier
    if not classifiers:
        raise TcldsError("no GPU back end is available: run `tclds-rt doctor`")
    return classifiers


def open_baselines(has_tensorrt: bool, stack: ExitStack) -> tuple[FunctionsByName, FunctionsByName]:
    """Return the baselines for one frame and those for a list of frames. They require timm and PyTorch."""
    frame_baselines: FunctionsByName = {}
    batch_baselines: FunctionsByName = {}
    if not importlib.util.find_spec("timm"):
        return frame_baselines, batch_baselines
    examples = load_sample_frames(EXAMPLE_SIZE)
    if has_tensorrt:
        from tensorrt_script import TensorRtScript

        driver = open_driver()
        stack.callback(driver.release)
        stack.enter_context(ContextGuard(driver))
        frame_script, batch_script = (
            stack.enter_context(closing(TensorRtScript(driver, examples, batch_size)))
            for batch_size in (1, DATACENTER.batch_size)
        )
        frame_baselines["TensorRT FP16 script"] = frame_script.classify
        batch_baselines["TensorRT FP16 script"] = batch_script.classify_batch
    if importlib.import_module("torch").cuda.is_available():
        from baselines import create_centroid_classifier, load_fp16_embedder

        for name, uses_cuda_graph in (("PyTorch FP16 script", False), ("PyTorch FP16 script as a CUDA graph", True)):
            frame_baselines[name] = create_centroid_classifier(load_fp16_embedder(uses_cuda_graph), examples)
    return frame_baselines, batch_baselines


def time_frames(functions: FunctionsByName) -> None:
    for title, size in FRAME_SIZES.items():
        latencies_ms = measure_interleaved(functions, load_sample_frames(size), call_count=100, round_count=8)
        print_latencies(title, latencies_ms, baseline=next(iter(functions)))


def time_batches(functions: FunctionsByName) -> None:
    for size in ((224, 224), (640, 480)):
        print("\nBatches of {} x {}, from arrays to results".format(*size))
        frames = itertools.cycle(load_sample_frames(size))
        images = [next(frames).copy() for _ in range(BATCH_IMAGE_COUNT)]
        for name, classify_batch in functions.items():
            latency = measure_latency(functools.partial(classify_batch, images), seconds=1)
            print(f"  {name:50}{1000 * len(images) / latency.median_ms:10,.0f} images/s", flush=True)


def compare_predictions(backends: list[str], support_directory: Path, query_directory: Path) -> None:
    """Print the agreement of `backends` with FP32. Each enrolls its own gallery, and classifies one image per call."""
    query_paths = list_files(query_directory)

    def predict_labels(backend: str, precision: str | None) -> np.ndarray:
        with (
            tempfile.TemporaryDirectory() as directory,
            Classifier(Path(directory, "gallery"), backend=backend, precision=precision) as classifier,
        ):
            classifier.enroll_classes(list_class_images(support_directory))
            results = map(classifier.classify, query_paths)
            return np.array([(result.candidates[0].label, result.label) for result in results])

    title = f"Agreement with {backends[-1]} in FP32, on {len(query_paths):,} images"
    print(f"\n{title:52}{'top class':>10}{'label':>10}")
    expected = predict_labels(backends[-1], "fp32")
    for backend in backends:
        class_agreement, label_agreement = (predict_labels(backend, None) == expected).mean(0)
        print(f"  {backend:50}{class_agreement:10.2%}{label_agreement:10.2%}", flush=True)


if __name__ == "__main__":
    run_app(app)
