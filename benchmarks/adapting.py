"""python benchmarks/adapting.py --data MINI --model BUNDLE: compare an adapted bundle with its initial model.

Both get the same 5-way 1-shot episodes of the test classes, through `Classifier`. Each episode also has one unknown
query from each of five other test classes.
"""

import hashlib
import io
import random
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Annotated, NamedTuple
from unittest.mock import patch

import numpy as np
import typer

from tclds_rt import Classifier
from tclds_rt.backends.cpu import CpuBackend
from tclds_rt.files import write_atomically
from tclds_rt.images.layouts import PathsByClass, read_class_layout
from tclds_rt.terminal import track_progress

WAY = 5
QUERIES_PER_CLASS = 4
METRIC_NAMES = ("top-1 accuracy", "correct label", "unknown rejected")
Z_95 = 1.96


class Episode(NamedTuple):
    support: dict[str, Path]
    queries: list[tuple[Path, str]]
    unknown_queries: list[Path]


def sample_episodes(classes: PathsByClass, episode_count: int, images_per_class: int) -> Iterator[Episode]:
    """Yield `episode_count` episodes from `images_per_class` images of `classes`, a third of which serve as support."""
    rng = random.Random(0)
    sampled_paths = {name: rng.sample(paths, images_per_class) for name, paths in classes.items()}
    support_count = images_per_class // 3
    support_paths = {name: paths[:support_count] for name, paths in sampled_paths.items()}
    query_paths = {name: paths[support_count:] for name, paths in sampled_paths.items()}
    for _ in range(episode_count):
        names = rng.sample(list(classes), 2 * WAY)
        yield Episode(
            {name: rng.choice(support_paths[name]) for name in names[:WAY]},
            [(path, name) for name in names[:WAY] for path in rng.sample(query_paths[name], QUERIES_PER_CLASS)],
            [rng.choice(query_paths[name]) for name in names[WAY:]],
        )


def cache_cpu_descriptors(directory: Path) -> AbstractContextManager[object]:
    """Return a patch that caches the CPU back end's descriptors in `directory`, in FP16. Use one per backbone."""
    extract_descriptors = CpuBackend.extract_descriptors
    directory.mkdir()

    def load_or_extract(backend: CpuBackend, image: np.ndarray) -> np.ndarray:
        path = directory / f"{hashlib.md5(image.tobytes()).hexdigest()}.npy"
        if not path.exists():
            np.save(buffer := io.BytesIO(), extract_descriptors(backend, [image]).astype(np.float16))
            write_atomically(path, buffer.getvalue())
        return np.load(path).astype(np.float32)

    def extract_cached(backend: CpuBackend, images: Iterable[np.ndarray]) -> np.ndarray:
        return np.concatenate([load_or_extract(backend, image) for image in images])

    return patch.object(CpuBackend, "extract_descriptors", extract_cached)


def evaluate_model(model: str, episodes: list[Episode]) -> np.ndarray:
    """Return the metrics of `model` on `episodes`, as (episodes, METRIC_NAMES) in percent."""
    rows = []
    with (
        tempfile.TemporaryDirectory() as directory,
        Classifier(Path(directory, "gallery"), model, backend="cpu", threads=1) as classifier,
        cache_cpu_descriptors(Path(directory, "descriptors")),  # The episodes share images.
    ):
        for episode in track_progress(episodes, model):
            classifier.enroll_classes(episode.support)
            results = [(classifier.classify(path), name) for path, name in episode.queries]
            top1_accuracy = np.mean([result.candidates[0].label == name for result, name in results])
            label_accuracy = np.mean([result.label == name for result, name in results])
            rejection_rate = np.mean([classifier.classify(path).label is None for path in episode.unknown_queries])
            rows.append([top1_accuracy, label_accuracy, rejection_rate])
            for name in episode.support:
                classifier.remove(name)
    return 100 * np.array(rows)


def main(
    data_directory: Annotated[Path, typer.Option("--data", help="A few-shot data set with at least 10 test classes.")],
    adapted_model: Annotated[str, typer.Option("--model", help="The adapted bundle.")],
    initial_model: Annotated[str, typer.Option("--start", help="The model that it was adapted from.")] = "small",
    episode_count: Annotated[int, typer.Option("--episodes", help="Number of episodes.")] = 100,
    images_per_class: Annotated[int, typer.Option("--photos", help="Number of images per class.")] = 21,
) -> None:
    episodes = list(sample_episodes(read_class_layout(data_directory).splits["test"], episode_count, images_per_class))
    initial_metrics = evaluate_model(initial_model, episodes)
    adapted_metrics = evaluate_model(adapted_model, episodes)
    for name, before, after in zip(METRIC_NAMES, initial_metrics.T, adapted_metrics.T, strict=True):
        gains = after - before
        interval = Z_95 * gains.std() / episode_count**0.5
        print(f"{name:26} {before.mean():5.1f} -> {after.mean():5.1f}   {gains.mean():+.1f} ± {interval:.1f}")


if __name__ == "__main__":
    typer.run(main)
