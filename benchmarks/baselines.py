"""Prepares the files of `baseline_script`, and wraps it as an in-process classifier of frames."""

import warnings
from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np
import torch
from baseline_script import IMAGE_SIZE, load_dinov2, load_with_pytorch, preprocess_image

from tclds_rt.bundle.catalogue import DEFAULT
from tclds_rt.bundle.weights import fetch_weights

Embedder = Callable[[np.ndarray], np.ndarray]
INPUT_SHAPE = (1, 3, IMAGE_SIZE, IMAGE_SIZE)


def compute_centroids(embed_image: Embedder, examples: Sequence[np.ndarray]) -> np.ndarray:
    centroids = np.concatenate([embed_image(preprocess_image(example)) for example in examples])
    return centroids / np.linalg.norm(centroids, axis=1, keepdims=True)


def create_centroid_classifier(embed_image: Embedder, examples: Sequence[np.ndarray]) -> Callable[[np.ndarray], int]:
    """Return a function from a BGR frame to the index of the nearest of `examples`, as embedded by `embed_image`."""
    centroids = compute_centroids(embed_image, examples)
    return lambda frame: int((centroids @ embed_image(preprocess_image(frame))[0]).argmax())


def write_baseline_files(directory: Path, examples: Sequence[np.ndarray]) -> None:
    """Write the weights, an FP32 ONNX export and the centroids of `examples` to `directory`. This is not timed."""
    weights_path = fetch_weights(DEFAULT)
    (directory / "dinov2.safetensors").symlink_to(weights_path)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        inputs = (torch.zeros(INPUT_SHAPE),)
        torch.onnx.export(
            load_dinov2(weights_path), inputs, directory / "dinov2.onnx", input_names=["pixels"], verbose=False
        )
    np.save(directory / "centroids.npy", compute_centroids(load_with_pytorch(directory), examples))


def load_fp16_embedder(uses_cuda_graph: bool) -> Embedder:
    model = load_dinov2(fetch_weights(DEFAULT)).half().cuda()
    if not uses_cuda_graph:
        return lambda pixels: model(torch.from_numpy(pixels).cuda().half()).float().cpu().numpy()
    static_input = torch.zeros(INPUT_SHAPE, device="cuda")
    graph = torch.cuda.CUDAGraph()
    model(static_input.half())  # Warm-up before capture.
    with torch.cuda.graph(graph):
        static_output = model(static_input.half()).float()

    def embed_image(pixels: np.ndarray) -> np.ndarray:
        static_input.copy_(torch.from_numpy(pixels))
        graph.replay()
        return static_output.cpu().numpy()

    return embed_image
