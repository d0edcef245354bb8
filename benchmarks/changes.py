"""python benchmarks/changes.py: the worst frame latency while a thread, then a process, modifies a large gallery.

Each writer enrolls and removes a class. The benchmark fails if a frame takes more than three times the idle median plus
0.2 s, or if any data of a removed image remains on disk.
"""

import multiprocessing
import os
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from contextlib import closing
from functools import partial
from pathlib import Path
from typing import Annotated

import numpy as np
import typer
from frames import FRAME_SIZES, load_sample_frames
from growth import SHOT_COUNT, add_synthetic_classes, enroll_shifted_frames

from tclds_rt import Classifier
from tclds_rt.gallery.prototype_files import get_prototype_directory
from tclds_rt.gallery.store import Gallery

REMOVED_CLASS = "a secret class"
MAX_SLOWDOWN = 3
LATENCY_ALLOWANCE_SECONDS = 0.2
SETTLE_SECONDS = 1  # Timing continues after a write, while the prototypes are refreshed.
BLOB_SAMPLE = slice(-900, -868)  # 32 bytes that identify a JPEG or an array of descriptors.


def enroll_and_remove(classifier: Classifier, gallery_path: Path) -> list[bytes]:
    """Return byte strings that identify the removed data: the name, and each image's digest, JPEG and descriptors."""
    images = np.random.default_rng().integers(0, 256, (SHOT_COUNT, 240, 320, 3), np.uint8)
    classifier.enroll(REMOVED_CLASS, list(images))
    with closing(Gallery(gallery_path)) as gallery:
        image_ids = gallery.get_image_ids()[REMOVED_CLASS]
        descriptors_by_digest = gallery.get_descriptors(image_ids, str(gallery.get_oldest_fingerprint()))
        blobs = [*descriptors_by_digest.values(), *gallery.get_jpegs(image_ids).values()]
    classifier.remove(REMOVED_CLASS)
    return [text.encode() for text in (REMOVED_CLASS, *descriptors_by_digest)] + [blob[BLOB_SAMPLE] for blob in blobs]


def enroll_and_remove_in_new_classifier(gallery_path: Path) -> list[bytes]:
    with Classifier(gallery_path, warm_up=False, quick_start=True) as classifier:
        return enroll_and_remove(classifier, gallery_path)


def measure_frame_seconds(classifier: Classifier, frame: np.ndarray, is_done: Callable[[], bool]) -> list[float]:
    """Return the latency of each call that classifies `frame`, until SETTLE_SECONDS after `is_done` returns True."""
    durations = []
    deadline = np.inf
    while (start_time := time.perf_counter()) < deadline:
        classifier.classify(frame)
        durations.append(time.perf_counter() - start_time)
        if deadline == np.inf and is_done():
            deadline = start_time + SETTLE_SECONDS
    return durations


def list_cached_prototype_keys() -> set[str]:
    """Return the keys in the prototype cache. Each is a hash of the source images."""
    return {key for path in get_prototype_directory().glob("*.npz") for key in np.load(path)}


def count_remnants(gallery_path: Path, patterns: list[bytes]) -> int:
    """Return how many of `patterns` occur in the gallery's file and its journal files."""
    contents = (path.read_bytes() for path in gallery_path.parent.glob(f"{gallery_path.name}*"))
    return sum(pattern in content for content in contents for pattern in patterns)


def main(image_count: Annotated[int, typer.Option("--photos", help="Number of images in the gallery.")] = 5000) -> None:
    frames = load_sample_frames(FRAME_SIZES["640 x 480"])
    has_passed = True
    with (
        tempfile.TemporaryDirectory() as directory,
        Classifier(gallery_path := Path(directory, "gallery")) as classifier,
    ):
        enroll_shifted_frames(classifier, frames)
        with closing(Gallery(gallery_path)) as gallery:
            add_synthetic_classes(gallery, str(gallery.get_oldest_fingerprint()), image_count // SHOT_COUNT)
        os.sync()
        classifier.classify(frames[0])  # Builds the initial prototypes.
        idle_seconds = float(np.median(measure_frame_seconds(classifier, frames[0], lambda: True)))
        initial_keys = list_cached_prototype_keys()
        limit_seconds = MAX_SLOWDOWN * idle_seconds + LATENCY_ALLOWANCE_SECONDS
        print(f"{sum(classifier.classes.values()):,} images, {gallery_path.stat().st_size / 1e6:.0f} MB")
        print(f"idle median {1000 * idle_seconds:.1f} ms, limit {1000 * limit_seconds:.0f} ms\n")
        print(f"{'writer':10}{'seconds':>9}{'frames':>8}{'median ms':>11}{'worst ms':>10}{'remnants':>10}")
        process_pool = ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))
        for name, executor, modify_gallery in (
            ("thread", ThreadPoolExecutor(1), partial(enroll_and_remove, classifier)),
            ("process", process_pool, enroll_and_remove_in_new_classifier),
        ):
            with executor:
                future = executor.submit(modify_gallery, gallery_path)
                durations = measure_frame_seconds(classifier, frames[0], future.done)
            remnant_count = count_remnants(gallery_path, future.result())
            remnant_count += len(list_cached_prototype_keys() - initial_keys)
            print(
                f"{name:10}{sum(durations):9.1f}{len(durations):8}"
                f"{1000 * np.median(durations):11.1f}{1000 * max(durations):10.0f}{remnant_count:10}",
                flush=True,
            )
            has_passed &= max(durations) <= limit_seconds and not remnant_count
    raise typer.Exit(0 if has_passed else 1)


if __name__ == "__main__":
    typer.run(main)
