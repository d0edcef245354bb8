"""python benchmarks/speed.py: tclds on the CPU, compared with `baseline_script`. Requires the `bench` extra."""

import subprocess
import sys
import tempfile
from contextlib import ExitStack
from pathlib import Path
from typing import Annotated

import baseline_script
import cv2
import numpy as np
import typer
from baseline_script import LOADERS_BY_ENGINE
from baselines import create_centroid_classifier, write_baseline_files
from frames import EXAMPLE_SIZE, FRAME_SIZES, load_sample_classes, load_sample_frames
from latency import FrameFunction, measure_interleaved, print_latencies
from processes import TCLDS_COMMAND, measure_command, measure_installed_megabytes

from tclds_rt import Classifier

LARGE_IMAGE_COUNT = 40
MODELS = ("small", "fast")
REQUIREMENTS = {
    "PyTorch": ["timm", "opencv-python-headless"],
    "ONNX Runtime": ["onnxruntime", "opencv-python-headless"],
    "OpenVINO": ["openvino", "opencv-python-headless"],
    **{f"tclds {model}": ["tclds[cpu]"] for model in MODELS},
}
EXTRA_BENCHMARKS = ("web.py", "small_models.py", "growth.py")


def time_frames(directory: Path, examples: list[np.ndarray]) -> None:
    functions: dict[str, FrameFunction] = {
        name: create_centroid_classifier(load_embedder(directory), examples)
        for name, load_embedder in LOADERS_BY_ENGINE.items()
    }
    with ExitStack() as stack:
        for model in MODELS:
            classifier = stack.enter_context(Classifier(directory / model, model, backend="cpu"))
            classifier.enroll_classes(load_sample_classes())
            functions[f"tclds {model}"] = classifier.classify
        for title, size in FRAME_SIZES.items():
            latencies_ms = measure_interleaved(functions, load_sample_frames(size), call_count=5)
            print_latencies(f"One {title} frame", latencies_ms, baseline="OpenVINO")


def write_large_images(directory: Path) -> list[Path]:
    """Write 12 MP JPEGs to `directory`, and return their paths. Noise brings them to a phone's file size of 3 MB."""
    directory.mkdir()
    noise = np.random.default_rng(0).normal(0, 4, (3000, 4000, 1)).astype(np.int16)
    frames = [(frame + noise).clip(0, 255).astype(np.uint8) for frame in load_sample_frames((4000, 3000))]
    for index in range(LARGE_IMAGE_COUNT):
        cv2.imwrite(str(directory / f"{index}.jpg"), frames[index % len(frames)], [cv2.IMWRITE_JPEG_QUALITY, 92])
    return sorted(directory.iterdir())


def time_commands(directory: Path, example: np.ndarray) -> None:
    commands = {name: [sys.executable, baseline_script.__file__, name, directory] for name in LOADERS_BY_ENGINE}
    for model in MODELS:
        commands[f"tclds {model}"] = [*TCLDS_COMMAND, "classify", "--backend", "cpu", "--gallery", directory / model]
    small_path = directory / "one.jpg"
    cv2.imwrite(str(small_path), example)
    large_paths = write_large_images(directory / "images")
    print(f"\n{'Whole commands':16}{'one image, s':>14}{'peak MB':>10}{'12 MP images/s':>18}{'packages, MB':>14}")
    for name, command in commands.items():
        single_run = measure_command([*command, small_path], run_count=5)
        throughput = LARGE_IMAGE_COUNT / measure_command([*command, *large_paths], run_count=3).seconds
        package_megabytes = measure_installed_megabytes(REQUIREMENTS[name])
        print(
            f"  {name:14}{single_run.seconds:14.2f}{single_run.peak_megabytes:10.0f}"
            f"{throughput:18.1f}{package_megabytes:14,.0f}",
            flush=True,
        )


def main(
    run_all: Annotated[bool, typer.Option("--all", help=f"Also run {', '.join(EXTRA_BENCHMARKS)}.")] = False,
) -> None:
    examples = load_sample_frames(EXAMPLE_SIZE)
    with tempfile.TemporaryDirectory() as directory:
        write_baseline_files(Path(directory), examples)
        time_frames(Path(directory), examples)
        time_commands(Path(directory), examples[0])
    for script in EXTRA_BENCHMARKS if run_all else ():
        subprocess.run([sys.executable, Path(__file__).with_name(script)], check=True)


if __name__ == "__main__":
    typer.run(main)
