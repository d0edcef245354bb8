"""python benchmarks/growth.py: frame latency, start-up time and enrollment time as the gallery grows."""

import os
import tempfile
import time
from pathlib import Path

import cv2
import numpy as np
import typer
from frames import FRAME_SIZES, load_sample_frames
from processes import TCLDS_COMMAND, measure_command

from tclds_rt import Classifier
from tclds_rt.bundle.catalogue import DEFAULT
from tclds_rt.bundle.loading import open_bundle
from tclds_rt.gallery.store import Gallery, NewImage
from tclds_rt.timing import measure_latency

SHOT_COUNT = 5
CLASS_COUNTS = (5, 1000)
CLASSES_PER_TRANSACTION = 200
ENROLLMENT_COUNT = 7


def enroll_shifted_frames(classifier: Classifier, frames: list[np.ndarray]) -> None:
    """Enroll each of `frames` as a class of SHOT_COUNT slightly different crops."""
    classifier.enroll_classes(
        {str(index): [frame[:, shift:] for shift in range(SHOT_COUNT)] for index, frame in enumerate(frames)}
    )


def add_synthetic_classes(gallery: Gallery, fingerprint: str, class_count: int) -> None:
    """Grow `gallery` to `class_count` classes, by permuting the channels of class "0" as embedded by `fingerprint`."""
    blobs = gallery.get_descriptors(gallery.get_image_ids()["0"], fingerprint).values()
    descriptors = [np.frombuffer(blob, "<f2").reshape(-1, DEFAULT.width) for blob in blobs]
    jpeg = gallery.get_jpeg(1)
    rng = np.random.default_rng(class_count)

    def create_class(index: int) -> list[NewImage]:
        channels = rng.permutation(DEFAULT.width)
        return [
            NewImage(f"{index} {shot}", "", jpeg, rows[:, channels].tobytes()) for shot, rows in enumerate(descriptors)
        ]

    for start in range(len(gallery.count_images()), class_count, CLASSES_PER_TRANSACTION):
        indices = range(start, min(start + CLASSES_PER_TRANSACTION, class_count))
        gallery.add_images({f"class {index}": create_class(index) for index in indices}, fingerprint)


def measure_gallery(class_count: int, gallery_path: Path, frame: np.ndarray) -> None:
    """Print the table's row for the gallery of `class_count` classes at `gallery_path`, with `frame` as the query."""
    rng = np.random.default_rng(class_count)

    def generate_textures() -> list[np.ndarray]:
        """Return the images of a new class. Copies of `frame` would tie with it and trigger zoom refinement."""
        return [cv2.resize(rng.integers(0, 256, (24, 32, 3), np.uint8), (640, 480)) for _ in range(SHOT_COUNT)]

    query_path, *support_paths = (gallery_path.with_name(f"{index}.jpg") for index in range(1 + SHOT_COUNT))
    for path, image in zip([query_path, *support_paths], [frame, *generate_textures()], strict=True):
        cv2.imwrite(str(path), image)
    classify_command = [*TCLDS_COMMAND, "classify", query_path, "--gallery", gallery_path]
    cold_run = measure_command(classify_command)
    warm_run = measure_command(classify_command, run_count=5)
    peak_megabytes = max(cold_run.peak_megabytes, warm_run.peak_megabytes)
    enroll_run = measure_command(
        [*TCLDS_COMMAND, "enroll", "--class", f"command {class_count}", *support_paths, "--gallery", gallery_path]
    )
    update_seconds = []
    with Classifier(gallery_path) as classifier:
        frame_ms = measure_latency(lambda: classifier.classify(frame), seconds=5).median_ms
        for index in range(ENROLLMENT_COUNT):
            images = generate_textures()
            start_time = time.perf_counter()
            classifier.enroll(f"library {class_count} {index}", images)
            classifier.classify(frame)
            update_seconds.append(time.perf_counter() - start_time)
    print(
        f"{class_count:8,}{frame_ms:10.1f}{cold_run.seconds:14.2f}{warm_run.seconds:10.2f}"
        f"{peak_megabytes:9.0f}{enroll_run.seconds:11.2f}{np.median(update_seconds):22.2f}{max(update_seconds):8.2f}",
        flush=True,
    )


def main() -> None:
    frames = load_sample_frames(FRAME_SIZES["640 x 480"])
    with tempfile.TemporaryDirectory() as directory:
        gallery_path = Path(directory, "gallery")
        with Classifier(gallery_path) as classifier:
            enroll_shifted_frames(classifier, frames)
        fingerprint = open_bundle().manifest.fingerprint
        print(f"\n{'':18}{'classify one.jpg':^33}{'enroll':>11}{'library: enroll and classify':>30}")
        print(f"{'classes':>8}{'frame, ms':>10}{'first run, s':>14}{'later, s':>10}{'peak MB':>9}{'s':>11}", end="")
        print(f"{'median s':>22}{'worst':>8}")
        for class_count in CLASS_COUNTS:
            add_synthetic_classes(Gallery(gallery_path), fingerprint, class_count)
            os.sync()  # Excludes the write-back of the synthetic classes from the timings.
            measure_gallery(class_count, gallery_path, frames[0])


if __name__ == "__main__":
    typer.run(main)
