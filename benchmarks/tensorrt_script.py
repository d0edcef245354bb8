"""A TensorRT baseline: DINOv2-S in FP16, pinned buffers, one CUDA graph and a nearest-centroid classifier.

It reuses tclds's builder and CUDA calls, so that both sides have the same settings.
"""

import warnings
from collections.abc import Sequence

import numpy as np
import torch
from baseline_script import IMAGE_SIZE, MEAN, STD, load_dinov2, resize_to_rgb

from tclds_rt.backends.gpu.device import Arena, Driver, capture_step
from tclds_rt.backends.gpu.profiles import DATACENTER
from tclds_rt.backends.tensorrt.builder import build_engine
from tclds_rt.backends.tensorrt.library import load_library
from tclds_rt.backends.tensorrt.runner import Engine
from tclds_rt.bundle.catalogue import DEFAULT
from tclds_rt.bundle.weights import fetch_weights

INPUT_SHAPE = (IMAGE_SIZE, IMAGE_SIZE, 3)


class Fp16Embedder(torch.nn.Module):
    """Maps uint8 RGB images to CLS embeddings. Normalization is in the graph, so the host only resizes."""

    mean: torch.Tensor
    std: torch.Tensor

    def __init__(self) -> None:
        super().__init__()
        self.model = load_dinov2(fetch_weights(DEFAULT)).half()
        self.register_buffer("mean", torch.from_numpy(255 * MEAN).half())
        self.register_buffer("std", torch.from_numpy(255 * STD).half())

    def forward(self, pixels: torch.Tensor) -> torch.Tensor:
        return self.model(((pixels.half() - self.mean) / self.std).permute(0, 3, 1, 2)).float()


def export_graph(batch_size: int) -> bytes:
    example = torch.zeros(batch_size, *INPUT_SHAPE, dtype=torch.uint8)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        program = torch.onnx.export(
            Fp16Embedder().eval(),
            (example,),
            opset_version=18,
            verbose=False,
            input_names=["pixels"],
            output_names=["embeddings"],
        )
    assert program is not None
    return program.model_proto.SerializeToString()


class TensorRtScript:
    """Classifies frames among `examples`. The CUDA context of `driver` must be current while it is in use."""

    def __init__(self, driver: Driver, examples: Sequence[np.ndarray], batch_size: int = 1) -> None:
        library = load_library()
        engine = Engine(
            library, build_engine(library, export_graph(batch_size), batch_size, DATACENTER.workspace_bytes)
        )
        self._driver = driver
        self._arena = Arena(driver)
        self._pixels = self._arena.allocate_buffer((batch_size, *INPUT_SHAPE), np.uint8)
        self._embeddings = self._arena.allocate_buffer((batch_size, DEFAULT.width))
        run_engine = engine.bind({"pixels": self._pixels, "embeddings": self._embeddings}, self._arena)

        def enqueue_inference() -> None:
            driver.upload(self._pixels.address, self._pixels.host)
            run_engine()
            driver.download(*self._embeddings)

        self._launch_graph = capture_step(enqueue_inference, engine, self._arena)
        centroids = np.concatenate([self._embed_frames([example]).copy() for example in examples])
        self._centroids = centroids / np.linalg.norm(centroids, axis=1, keepdims=True)

    def classify(self, frame: np.ndarray) -> int:
        return int((self._centroids @ self._embed_frames([frame])[0]).argmax())

    def classify_batch(self, frames: Sequence[np.ndarray]) -> list[int]:
        batch_size = len(self._pixels.host)
        batches = (frames[start : start + batch_size] for start in range(0, len(frames), batch_size))
        return [
            label for batch in batches for label in (self._embed_frames(batch) @ self._centroids.T).argmax(1).tolist()
        ]

    def close(self) -> None:
        self._arena.free()

    def _embed_frames(self, frames: Sequence[np.ndarray]) -> np.ndarray:
        for frame, pinned_buffer in zip(frames, self._pixels.host, strict=False):
            resize_to_rgb(frame, pinned_buffer)
        self._launch_graph()
        self._driver.synchronize()
        return self._embeddings.host[: len(frames)]
