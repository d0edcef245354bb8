"""Computes and caches the descriptors of the scenarios' images, from which calibration episodes are sampled."""

import random
from collections.abc import Iterable, Sequence
from contextlib import closing
from pathlib import Path
from typing import TypeAlias

import numpy as np
import safetensors.numpy

from tclds_rt.bundle.loading import open_bundle
from tclds_rt.images.frames import Frame
from tclds_rt.images.views import FULL_VIEW
from tclds_rt.recognition.enrollment import STORED_DTYPE, extract_support_descriptors
from tclds_rt.recognition.session import InferenceSession
from tclds_rt.tasks.classification.pipeline import open_session
from tclds_rt.terminal import track_progress
from training.data.layouts import find_layout
from training.named_models.scenarios import Images, Scenario, ScenarioGenerator

DescriptorBank: TypeAlias = dict[str, np.ndarray]
"""Keyed by "KIND.INDEX.PART" of a scenario. The parts `support` and `queries` are (classes, images, rows, d).
The optional parts `background` and `empty` are (images, rows, d)."""


def load_shuffled_training_classes(data_directory: Path) -> list[list[Path]]:
    """Return the image paths of each training class in `data_directory`, with the classes in a fixed random order."""
    classes = list(find_layout(data_directory).splits["train"].values())
    random.Random(0).shuffle(classes)
    return classes


def get_bank_path(model_name: str, cache_directory: Path) -> Path:
    return cache_directory / f"{model_name}.bank"


def load_or_build_bank(model_name: str, classes: Sequence[Sequence[Path]], cache_directory: Path) -> DescriptorBank:
    """Return the bank of `model_name` in `cache_directory`, building it from `classes` if it does not exist."""
    path = get_bank_path(model_name, cache_directory)
    if not path.exists():
        cache_directory.mkdir(parents=True, exist_ok=True)
        with closing(open_session(open_bundle(model_name))) as session:
            scenarios = list(ScenarioGenerator(classes).generate_scenarios())
            safetensors.numpy.save_file(build_bank(track_progress(scenarios, "Extracting descriptors"), session), path)
    return safetensors.numpy.load_file(path)


def build_bank(scenarios: Iterable[Scenario], session: InferenceSession) -> DescriptorBank:
    """Return the descriptors that `session` extracts from the images of `scenarios`."""
    image_size = session.network.manifest.image_size

    def embed_support(images: Images) -> np.ndarray:
        return np.stack(list(extract_support_descriptors(session, map(np.asarray, images))))

    def embed_queries(images: Images) -> np.ndarray:
        frames = (Frame(np.asarray(image), "rgb") for image in images)
        return session.extract_descriptors(frame.render_view(FULL_VIEW, image_size) for frame in frames)

    bank: DescriptorBank = {}
    for index, scenario in enumerate(scenarios):
        parts = {
            "support": np.stack(list(map(embed_support, scenario.support))),
            "queries": np.stack(list(map(embed_queries, scenario.queries))),
        }
        if scenario.empty_frames:
            parts["background"] = embed_support(scenario.empty_frames[:1])
            parts["empty"] = embed_queries(scenario.empty_frames[1:])
        bank |= {f"{scenario.kind}.{index}.{part}": array.astype(STORED_DTYPE) for part, array in parts.items()}
    return bank
