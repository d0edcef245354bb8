"""python -m training.named_models.finder: fit a pretrained detector's background patches and calibration."""

import random
from collections.abc import Iterator, Sequence
from contextlib import closing
from pathlib import Path

import numpy as np
import torch
import typer

from calib.prior import fit_logistic_regression
from tclds_rt.backends.factory import BackendOptions
from tclds_rt.bundle.catalogue import DEFAULT
from tclds_rt.bundle.loading import open_pretrained_detector
from tclds_rt.images.frames import Frame
from tclds_rt.tasks.detection.examples import extract_example_record, get_record_dtype, sample_evenly
from tclds_rt.tasks.detection.geometry import compute_iou
from tclds_rt.tasks.detection.networks import DetectorNetworks
from tclds_rt.tasks.detection.prototypes import DetectorPrototypes, WhiteningSamples, summarize_class
from tclds_rt.tasks.detection.search import find_candidates
from tclds_rt.terminal import print_message, run_app, track_progress
from training.data.layouts import find_layout
from training.finding.head import BACKGROUND_PATCH_COUNT
from training.finding.model import DetectorNet
from training.named_models.options import DataOption, ModelOption, get_pretrained_model
from training.named_models.synthetic_scenes import SceneGenerator

_GALLERY_SHAPES = [(class_count, shot_count) for class_count in (1, 2, 4, 8) for shot_count in (1, 2, 3, 5)]
_SCENES_PER_GALLERY = 10
_MIN_MATCH_IOU = 0.5
_L2_WEIGHT = 1e-4
_BACKGROUND_SCENE_COUNT = 32
_CROPS_PER_SCENE = 8
_PATCHES_PER_SAMPLE = 4
# In normalized coordinates.
_MAX_CROP_ORIGIN = 0.8
_CROP_SIZE_RANGE = (0.05, 0.2)

app = typer.Typer(add_completion=False)


@app.command()
def main(data_directory: DataOption, model_name: ModelOption = DEFAULT.name) -> None:
    """Fit a pretrained model's detector.

    The graphs contain the background patches, so the first run fits only those. Export, and run again to calibrate.
    """
    model = DetectorNet(get_pretrained_model(model_name))
    classes = list(find_layout(data_directory).splits["train"].values())
    with closing(DetectorNetworks(open_pretrained_detector(model.pretrained_model), BackendOptions())) as networks:
        if model.head.background.any():
            features, is_correct = map(np.concatenate, zip(*_label_candidates(networks, classes), strict=True))
            coefficients = fit_logistic_regression(features, is_correct, np.zeros(len(model.prior)), _L2_WEIGHT)
            model.prior.copy_(torch.from_numpy(coefficients))
            print_message(
                f"{is_correct.sum()} of {len(is_correct)} candidates were correct. Coefficients: {model.prior.tolist()}"
            )
        else:
            model.head.background.copy_(torch.from_numpy(_sample_background_patches(networks, classes)))
    model.save_weights()
    print_message(f"Wrote {model.weights_path}. Now run: python -m export.templates {model_name}")


def _sample_background_patches(networks: DetectorNetworks, classes: Sequence[Sequence[Path]]) -> np.ndarray:
    """Return (BACKGROUND_PATCH_COUNT, d) patch descriptors from mosaics of `classes`, and from crops of them."""
    rng = random.Random(0)
    samples = []
    for _ in range(_BACKGROUND_SCENE_COUNT):
        scene = SceneGenerator(classes, 1, rng).render_background()
        origins = np.array([[rng.uniform(0, _MAX_CROP_ORIGIN) for _ in "xy"] for _ in range(_CROPS_PER_SCENE)])
        boxes = [np.r_[origin, origin + rng.uniform(*_CROP_SIZE_RANGE)] for origin in origins]
        crops = [networks.packer.cut(scene, box) for box in boxes]
        scene_patches = networks.extract_scene_descriptors(scene)[0]
        crop_patches = np.concatenate(networks.extract_crop_descriptors(crops))
        for patches in (scene_patches, crop_patches):
            samples.append(patches[rng.sample(range(len(patches)), _PATCHES_PER_SAMPLE)])
    return sample_evenly(np.concatenate(samples), BACKGROUND_PATCH_COUNT)


def _label_candidates(
    networks: DetectorNetworks, classes: Sequence[Sequence[Path]]
) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """For each synthetic scene of `classes`, yield its candidates' confidence features and whether each is correct."""
    rng = random.Random(0)
    for class_count, shot_count in track_progress(_GALLERY_SHAPES, "Detecting"):
        generator = SceneGenerator(classes, class_count, rng)
        prototypes = _enroll_objects(networks, generator, class_count, shot_count)
        for _ in range(_SCENES_PER_GALLERY):
            scene = generator.render_scene()
            candidates = find_candidates(networks, prototypes, Frame(scene.image, "rgb"))
            is_overlapping = compute_iou(candidates.boxes[:, None], scene.boxes)[0] >= _MIN_MATCH_IOU
            is_same_class = candidates.class_indices[:, None] == scene.object_indices
            yield candidates.compute_features(prototypes), (is_overlapping & is_same_class).any(-1)


def _enroll_objects(
    networks: DetectorNetworks, generator: SceneGenerator, class_count: int, shot_count: int
) -> DetectorPrototypes:
    record_dtype = get_record_dtype(networks.manifest.descriptor_width)
    samples = WhiteningSamples(class_count)
    summaries = []
    for index in range(class_count):
        records = b"".join(
            extract_example_record(networks, *generator.render_example(index)) for _ in range(shot_count)
        )
        summaries.append(summarize_class(networks.head, np.frombuffer(records, record_dtype), samples))
    score_inputs = networks.head.build_score_inputs(summaries, samples.concatenate())
    return DetectorPrototypes([""] * class_count, np.full(class_count, shot_count), *score_inputs)


if __name__ == "__main__":
    run_app(app)
