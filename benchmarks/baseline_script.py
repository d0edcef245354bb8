"""A standalone baseline: DINOv2-S at 224 x 224 with standard preprocessing and a nearest-centroid classifier.

python baseline_script.py ENGINE DIRECTORY IMAGE... uses the files that `baselines.write_baseline_files` wrote.
"""

import sys
from pathlib import Path

import cv2
import numpy as np

IMAGE_SIZE = 224
MEAN = np.array([0.485, 0.456, 0.406], np.float32)
STD = np.array([0.229, 0.224, 0.225], np.float32)


def resize_to_rgb(bgr, out=None):
    return cv2.cvtColor(cv2.resize(bgr, (IMAGE_SIZE, IMAGE_SIZE)), cv2.COLOR_BGR2RGB, out)


def preprocess_image(bgr):
    planes = resize_to_rgb(bgr).transpose(2, 0, 1).astype(np.float32, order="C")
    return ((planes / 255 - MEAN[:, None, None]) / STD[:, None, None])[None]


def load_dinov2(weights_path):
    import timm

    model = timm.create_model(
        "vit_small_patch14_dinov2.lvd142m",
        pretrained=True,
        pretrained_cfg_overlay={"file": str(weights_path)},
        img_size=IMAGE_SIZE,
    )
    return model.eval().requires_grad_(False)


def load_with_pytorch(directory):
    import torch

    model = load_dinov2(directory / "dinov2.safetensors")
    return lambda pixels: model(torch.from_numpy(pixels)).numpy()


def load_with_onnx_runtime(directory):
    import onnxruntime

    session = onnxruntime.InferenceSession(directory / "dinov2.onnx", providers=["CPUExecutionProvider"])
    return lambda pixels: session.run(None, {"pixels": pixels})[0]


def load_with_openvino(directory):
    sys.modules["openvino_telemetry"] = None  # Disables telemetry.
    import openvino

    model = openvino.Core().compile_model(directory / "dinov2.onnx", "CPU")
    return lambda pixels: model(pixels)[0]


LOADERS_BY_ENGINE = {
    "PyTorch": load_with_pytorch,
    "ONNX Runtime": load_with_onnx_runtime,
    "OpenVINO": load_with_openvino,
}

if __name__ == "__main__":
    engine, directory, *image_paths = sys.argv[1:]
    embed_image = LOADERS_BY_ENGINE[engine](Path(directory))
    centroids = np.load(Path(directory, "centroids.npy"))
    for path in image_paths:
        print(path, (centroids @ embed_image(preprocess_image(cv2.imread(path)))[0]).argmax(), flush=True)
