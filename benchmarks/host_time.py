"""python benchmarks/host_time.py [--json]: host time per frame on a GPU, against a TensorRT script's.

It needs no GPU. The public calls go through the real TensorRT back end, on a fake device. The device first runs the
graphs on the CPU and records what is downloaded. While timing, its calls do nothing but replay those downloads.
"""

import itertools
import json
import os
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated

import numpy as np
import typer
from baseline_script import IMAGE_SIZE, resize_to_rgb
from finding import generate_scenes
from frames import FRAME_SIZES, load_sample_classes, load_sample_frames
from latency import FrameFunction, measure_interleaved

from tclds_rt import Classifier
from tclds_rt.bundle.catalogue import DEFAULT
from tclds_rt.bundle.loading import open_bundle, open_detector

sys.path.insert(0, str(Path(__file__).parents[1]))
from tests.runtime.backends.fake_gpu import FakeDriver, fake_tensorrt

BATCH_IMAGE_COUNT = 16  # Two batches of the Jetson profile, which the fake device has.


class ReplayDriver(FakeDriver):
    """Runs the graphs and records the downloads, until `start_replay` is called."""

    def __init__(self) -> None:
        super().__init__()
        self.downloads: list[np.ndarray] = []

    def download(self, host: np.ndarray, address: int) -> None:
        super().download(host, address)
        self.downloads.append(host.copy())

    def start_replay(self, downloads: Sequence[np.ndarray]) -> None:
        """Make `download` cycle through `downloads`, and every other device call a no-op."""
        recorded = itertools.cycle(downloads)
        self.download = lambda host, address: np.copyto(host, next(recorded))
        for name in ("push", "pop", "upload", "prefetch", "enqueue", "record_event"):
            setattr(self, name, do_nothing)
        self.synchronize = self.synchronize_prefetch = self.synchronize_event = do_nothing


def do_nothing(*arguments: object) -> None:
    pass


class Recording:
    """The downloads that `function` makes for each of `frames`."""

    def __init__(self, function: FrameFunction, frames: Sequence[np.ndarray], drivers: Sequence[ReplayDriver]) -> None:
        self._function = function
        self._frames = frames
        self._drivers = drivers
        self._downloads = []
        for frame in frames:
            for driver in drivers:
                driver.downloads = []
            function(frame)
            self._downloads.append([driver.downloads for driver in drivers])

    def measure_against(self, script: FrameFunction, call_count: int) -> tuple[float, float]:
        """Return the median milliseconds of the recorded function and of `script`."""
        # `measure_interleaved` starts each round with the first frame, and then cycles through all of them.
        frame_order = [0, *(index % len(self._frames) for index in range(call_count))]
        for index, driver in enumerate(self._drivers):
            driver.start_replay(
                [download for frame_index in frame_order for download in self._downloads[frame_index][index]]
            )
        latencies_ms = measure_interleaved(
            {"tclds": self._function, "script": script}, self._frames, call_count, round_count=10
        )
        return float(np.median(latencies_ms["tclds"])), float(np.median(latencies_ms["script"]))


def create_host_script(class_count: int) -> FrameFunction:
    """Return the host code of `tensorrt_script.py`, with the same replacement of the device's calls."""
    rng = np.random.default_rng(0)
    centroids = rng.normal(size=(class_count, DEFAULT.width)).astype(np.float32)
    recorded = centroids[0].copy()
    embedding = np.empty_like(recorded)
    pinned_buffer = np.empty((IMAGE_SIZE, IMAGE_SIZE, 3), np.uint8)

    def classify_frame(frame: np.ndarray) -> int:
        resize_to_rgb(frame, pinned_buffer)
        do_nothing()  # Replaces the graph launch.
        np.copyto(embedding, recorded)
        do_nothing()  # Replaces the synchronization.
        return int((centroids @ embedding).argmax())

    return classify_frame


def measure_host_times(directory: Path, model: str) -> dict[str, dict[str, float]]:
    bundle = open_bundle(model)
    open_detector(bundle)
    (directory / "models").symlink_to(bundle.directory.parent)
    os.environ["TCLDS_CACHE"] = str(directory)  # Fake engines stay out of the user's cache.
    drivers: list[ReplayDriver] = []

    def open_driver() -> ReplayDriver:
        drivers.append(ReplayDriver())
        return drivers[-1]

    with (
        fake_tensorrt(open_driver),
        Classifier(directory / "gallery", model, backend="tensorrt", precision="fp32") as classifier,
    ):
        classes = load_sample_classes()
        classifier.enroll_classes(classes)
        classifier.find(classes["0"])  # Opens the detector, whose drivers must exist before recording.
        recordings = {
            "{}x{}".format(*size): (
                Recording(classifier.classify, load_sample_frames(size), drivers),
                Recording(create_batch_function(classifier), load_sample_frames(size)[:1], drivers),
                Recording(classifier.find, [scene for scene, _ in generate_scenes(size, 2, seed=1)], drivers),
            )
            for size in FRAME_SIZES.values()
        }
        script = create_host_script(len(classes))
        report = {}
        for size, (single, batch, detection) in recordings.items():
            tclds_ms, script_ms = single.measure_against(script, call_count=200)
            report[size] = {
                "tclds_ms": tclds_ms,
                "script_ms": script_ms,
                "batch_ms_per_image": batch.measure_against(script, call_count=10)[0] / BATCH_IMAGE_COUNT,
                "find_ms": detection.measure_against(script, call_count=10)[0],
            }
    return report


def create_batch_function(classifier: Classifier) -> FrameFunction:
    return lambda frame: classifier.classify_batch([frame] * BATCH_IMAGE_COUNT)


def main(as_json: Annotated[bool, typer.Option("--json")] = False, model: str = DEFAULT.name) -> None:
    with tempfile.TemporaryDirectory() as directory:
        report = measure_host_times(Path(directory), model)
    if as_json:
        print(json.dumps(report))
        return
    print(f"{'Host time, ms':14}{'script':>10}{'classify':>10}{'ratio':>8}{'in a batch':>12}{'find':>10}")
    for size, times in report.items():
        script_ms = times["script_ms"]
        tclds_ms = times["tclds_ms"]
        other_columns = f"{times['batch_ms_per_image']:12.3f}{times['find_ms']:10.3f}"
        print(f"{size:14}{script_ms:10.3f}{tclds_ms:10.3f}{tclds_ms / script_ms:8.2f}{other_columns}")


if __name__ == "__main__":
    typer.run(main)
