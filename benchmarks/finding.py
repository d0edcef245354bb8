"""python benchmarks/finding.py: detection latency by frame shape and gallery size, compared with OWL-ViT.

It uses a GPU if there is one. OWL-ViT runs if `transformers` is installed.
"""

import shutil
import tempfile
import time
from contextlib import closing
from pathlib import Path

import cv2
import numpy as np
import typer
from frames import FRAME_SIZES, load_sample_frames
from latency import FrameFunction, measure_interleaved, print_latencies

from tclds_rt import Classifier
from tclds_rt.bundle.loading import open_bundle, open_detector
from tclds_rt.gallery.store import Gallery, NewImage
from tclds_rt.tasks.detection.examples import get_record_dtype

LARGE_CLASS_COUNT = 200
OBJECT_SCALE = 0.14  # An object's size relative to the square root of the frame's area.
OWL_VIT_INPUT_SIZE = (768, 768)


def generate_scenes(size: tuple[int, int], count: int, seed: int) -> list[tuple[np.ndarray, list[tuple[int, ...]]]]:
    """Return `count` scenes of `size` (width, height), each with the pixel boxes of its objects.

    A scene has the five sample images as small objects, positioned by `seed`, on a flipped and blurred sample image.
    """
    rng = np.random.default_rng(seed)
    width, height = size
    object_size = round(OBJECT_SCALE * np.prod(size) ** 0.5)
    objects = load_sample_frames((object_size, object_size))
    scenes = []
    for background in load_sample_frames(size)[:count]:
        scene = cv2.blur(background[::-1], (object_size // 4,) * 2)
        boxes: list[tuple[int, ...]] = []
        for index, image in enumerate(objects):
            left = int(rng.integers(width - object_size))
            top = index * height // len(objects)
            scene[top : top + object_size, left : left + object_size] = image[: height - top]
            boxes.append((left, top, left + object_size, top + object_size))
        scenes.append((scene, boxes))
    return scenes


def add_synthetic_detection_classes(gallery_path: Path) -> None:
    """Grow the gallery at `gallery_path` to LARGE_CLASS_COUNT classes, by permuting the channels of class "0"."""
    manifest = open_detector(open_bundle()).manifest
    rng = np.random.default_rng(0)
    with closing(Gallery(gallery_path)) as gallery:
        blobs = gallery.get_descriptors(gallery.get_image_ids()["0"], manifest.fingerprint).values()
        source_records = np.frombuffer(b"".join(blobs), get_record_dtype(manifest.descriptor_width))
        classes = {}
        for index in range(len(gallery.count_images()), LARGE_CLASS_COUNT):
            records = source_records.copy()
            records["rows"] = records["rows"][..., rng.permutation(manifest.descriptor_width)]
            classes[str(index)] = [
                NewImage(f"{index} {shot}", "", b"", record.tobytes()) for shot, record in enumerate(records)
            ]
        gallery.add_images(classes, manifest.fingerprint)


def load_owl_vit() -> FrameFunction:
    """Return a function that computes OWL-ViT B/32's boxes and class embeddings. It omits matching and NMS."""
    import torch
    from transformers import OwlViTForObjectDetection

    device = "cuda" if torch.cuda.is_available() else "cpu"
    model = OwlViTForObjectDetection.from_pretrained("google/owlvit-base-patch32", use_kernels=False)
    has_bf16 = device == "cuda" or torch.cpu._is_avx512_bf16_supported()  # Emulated BF16 is several times slower.
    model = model.eval().to(device, torch.bfloat16 if has_bf16 else torch.float32)

    @torch.no_grad()
    def detect_objects(frame: np.ndarray) -> object:
        pixels = torch.from_numpy(cv2.resize(frame, OWL_VIT_INPUT_SIZE)).to(device).permute(2, 0, 1)[None]
        feature_map = model.image_embedder(pixels.to(model.dtype) / 64 - 2)[0]  # Approximate normalization.
        tokens = feature_map.flatten(1, 2)
        return model.box_predictor(tokens, feature_map).cpu(), model.class_predictor(tokens)[1].cpu()

    return detect_objects


def main() -> None:
    with (
        tempfile.TemporaryDirectory() as directory,
        Classifier(small_path := Path(directory, "small")) as small_classifier,
    ):
        for scene, boxes in generate_scenes(FRAME_SIZES["640 x 480"], 3, seed=0):
            for index, box in enumerate(boxes):
                small_classifier.enroll(str(index), scene, box=box)
        start_time = time.perf_counter()
        small_classifier.find(scene)
        first_call_seconds = time.perf_counter() - start_time
        print(f"{small_classifier.summary}\nFirst call, which embeds 15 boxes: {first_call_seconds:.1f} s")
        large_path = Path(directory, "large")
        shutil.copy(small_path, large_path)
        add_synthetic_detection_classes(large_path)
        with Classifier(large_path, warm_up=False) as large_classifier:
            detectors: dict[str, FrameFunction] = {}
            try:
                detectors["OWL-ViT"] = load_owl_vit()
            except (ImportError, OSError) as error:  # OSError: the weights cannot be downloaded.
                print(f"Skipping OWL-ViT: {str(error).splitlines()[0]}")
            detectors["tclds, 5 classes"] = small_classifier.find
            detectors[f"tclds, {LARGE_CLASS_COUNT} classes"] = large_classifier.find
            for title, size in (FRAME_SIZES | {"480 x 854": (480, 854)}).items():
                frames = [scene for scene, _ in generate_scenes(size, 3, seed=1)]
                latencies_ms = measure_interleaved(detectors, frames, call_count=3, round_count=3)
                print_latencies(title, latencies_ms, baseline=next(iter(detectors)))


if __name__ == "__main__":
    typer.run(main)
