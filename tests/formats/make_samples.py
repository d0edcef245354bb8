"""python tests/formats/make_samples.py version-N.tar.xz: archives a checkpoint, a bundle, a gallery and predictions.

Run it once, with the release that introduces a new format version. Never regenerate a stored archive.
An archive with "patches" in its name uses the pretrained model `small`.
"""

import json
import sys
import tarfile
import tempfile
from pathlib import Path

import numpy as np
import torch
from PIL import Image

from export.bundling import export_bundle
from export.reference_images import REFERENCE_IMAGE_DIRECTORY
from tclds_rt import Classifier
from tclds_rt.images.reading import load_image
from training.checkpoint import load_checkpoint, save_checkpoint
from training.config import create_model_config
from training.model import TCDSNet

IMAGE_SIZE = 32


def create_tiny_model(pixels: torch.Tensor) -> TCDSNet:
    """Return a random Conv-4 whose batch statistics and background descriptor come from `pixels`."""
    torch.manual_seed(0)
    model = TCDSNet(create_model_config("conv4", image_size=IMAGE_SIZE, keep=0.5))
    with torch.no_grad():
        for module in model.modules():
            if isinstance(module, torch.nn.Conv2d):
                module.weight.copy_(module.weight.sign() / 16)  # Binary weights compress by a factor of 30.
            if isinstance(module, torch.nn.BatchNorm2d):
                module.momentum = 1.0
        model.head.background.copy_(model(pixels).mean((0, 1)))
    return model.eval()


def write_samples(directory: Path, has_patches: bool) -> None:
    """Write the sample files to `directory`, using the pretrained model `small` if `has_patches` is true."""
    paths = sorted(REFERENCE_IMAGE_DIRECTORY.glob("*.jpg"))
    images = {path.stem: Image.fromarray(load_image(path, IMAGE_SIZE)) for path in paths}
    pixels = torch.from_numpy(np.stack(list(images.values())))
    model = load_checkpoint("small") if has_patches else create_tiny_model(pixels)
    save_checkpoint(model, directory / "model.ckpt")
    export_bundle(model, directory / "bundle", "cpu" if has_patches else "datacenter")
    predictions = {}
    with Classifier(directory / "sample.gallery", directory / "bundle", backend="cpu", precision="fp32") as classifier:
        classifier.enroll("猫", [images["chelsea"], images["chelsea"].rotate(10)])
        scene = np.hstack([images["rocket"], images["astronaut"]])
        classifier.enroll("007", scene, "rgb", box=(0.5, 0, 1, 1))
        classifier.enroll("crème brûlée", images["coffee"])
        classifier.enroll_background(images["rocket"])
        for name, image in images.items():
            query_path = directory / f"{name}.png"
            image.rotate(-4).save(query_path)
            result = classifier.classify(query_path)
            predictions[query_path.name] = {
                "label": result.label,
                "candidates": {candidate.label: candidate.probability for candidate in result.candidates},
            }
    (directory / "answers.json").write_text(json.dumps(predictions, indent=1))
    if has_patches:  # The archive omits the published weights.
        export_bundle(model, directory / "bundle", "cpu", template_only=True)


def remove_ownership(member: tarfile.TarInfo) -> tarfile.TarInfo:
    member.uid = member.gid = 0
    member.uname = member.gname = ""
    return member


if __name__ == "__main__":
    archive_path = Path(sys.argv[1])
    with tempfile.TemporaryDirectory() as temporary_directory, tarfile.open(archive_path, "x:xz") as archive:
        write_samples(Path(temporary_directory), has_patches="patches" in archive_path.name)
        archive.add(temporary_directory, ".", filter=remove_ownership)
