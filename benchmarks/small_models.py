"""python benchmarks/small_models.py [CKPT...]: a bundle's frame latency, against the same checkpoint in PyTorch."""

import tempfile
from pathlib import Path
from typing import Annotated

import numpy as np
import torch
import typer
from frames import FRAME_SIZES, load_sample_frames
from latency import FrameFunction, measure_interleaved, print_latencies

from export.bundling import export_bundle
from tclds_rt import Classifier
from tclds_rt.images.reading import load_image
from training.checkpoint import load_checkpoint
from training.model import TCDSNet

DEFAULT_CHECKPOINT = Path(__file__).parents[1] / "checkpoints/conv4-miniimagenet.ckpt"


@torch.inference_mode()
def compare_latencies(model: TCDSNet, directory: Path) -> None:
    """Time `model` against its bundle in `directory`. PyTorch gets the same resize, and precomputed prototypes."""
    frames = load_sample_frames(FRAME_SIZES["640 x 480"])

    def extract_descriptors(frame: np.ndarray) -> torch.Tensor:
        return model(torch.from_numpy(load_image(frame, model.config.image_size))[None])

    prototypes = model.head.fit_prototypes([extract_descriptors(frame) for frame in frames])

    def classify_in_pytorch(frame: np.ndarray) -> object:
        return model.head.score_regions(extract_descriptors(frame), prototypes).logits.argmax().item()

    with Classifier(directory / "gallery", directory / "bundle") as classifier:
        classifier.enroll_classes({str(index): frame for index, frame in enumerate(frames)})
        functions: dict[str, FrameFunction] = {
            "PyTorch": classify_in_pytorch,
            f"tclds {classifier.precision.upper()}": classifier.classify,
        }
        latencies_ms = measure_interleaved(functions, frames, call_count=40)
        print_latencies(f"{model.config.backbone}, 640 x 480", latencies_ms, baseline="PyTorch")


def main(checkpoints: Annotated[list[str] | None, typer.Argument(help="Default: the shipped Conv-4.")] = None) -> None:
    for model in map(load_checkpoint, checkpoints or [str(DEFAULT_CHECKPOINT)]):
        with tempfile.TemporaryDirectory() as directory:
            export_bundle(model, Path(directory, "bundle"), "cpu")
            compare_latencies(model, Path(directory))


if __name__ == "__main__":
    typer.run(main)
