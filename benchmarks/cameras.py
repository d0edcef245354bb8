"""python benchmarks/cameras.py [SECONDS]: the results per second of eight cameras together, compared with one camera.

Decoding is excluded: each camera is simulated, and returns decoded frames of a constantly changing scene.
The single camera is faster than the model. Of the eight, one is as fast, and the others run at 30 frames per second.
"""

import itertools
import sys
import tempfile
import time
from collections import Counter
from contextlib import ExitStack, closing
from pathlib import Path

import numpy as np
from frames import FRAME_SIZES, load_sample_frames

from tclds_rt import Camera, Classifier
from tclds_rt.video.sources import Source

ROUND_COUNT = 3
WARM_UP_SECONDS = 1.2  # A camera may skip the frames of its first second.
CALIBRATION_FRAME_COUNT = 20


def create_distinct_frames() -> list[np.ndarray]:
    """Return so many frames that two consecutive results are rarely for the same one, which would skip inference."""
    images = load_sample_frames(FRAME_SIZES["640 x 480"])
    return [np.roll(image, 16 * step, 1) for step in range(40) for image in images]


class FakeCapture:
    """A `cv2.VideoCapture` that cycles through `frames` at `frame_rate`."""

    def __init__(self, frames: list[np.ndarray], frame_rate: float) -> None:
        self._frames = itertools.cycle(frames)
        self._frame_rate = frame_rate

    def get(self, _: int) -> float:
        return self._frame_rate

    def read(self) -> tuple[bool, np.ndarray]:
        time.sleep(1 / self._frame_rate - time.monotonic() % (1 / self._frame_rate))
        return True, next(self._frames)

    def release(self) -> None:
        pass


class FakeSource(Source):
    def open_capture(self) -> FakeCapture:
        return self.address


def measure_result_rates(classifier: Classifier, captures: list[FakeCapture], duration_seconds: float) -> np.ndarray:
    """Return the results per second of each of `captures`, over `duration_seconds`."""
    with ExitStack() as stack:
        sources = [FakeSource(str(index), capture, 0, "") for index, capture in enumerate(captures)]
        cameras = [stack.enter_context(Camera(source)) for source in sources]
        observations = stack.enter_context(closing(classifier.watch(cameras)))
        warm_up_deadline = time.monotonic() + WARM_UP_SECONDS
        next(_ for _ in observations if time.monotonic() > warm_up_deadline)
        start_time = time.monotonic()
        result_counts = Counter[str]()
        while (elapsed_seconds := time.monotonic() - start_time) < duration_seconds:
            result_counts[next(observations).source] += 1
        return np.array([result_counts[camera.name] for camera in cameras]) / elapsed_seconds


def main(duration_seconds: float = 6) -> None:
    frames = create_distinct_frames()
    with tempfile.TemporaryDirectory() as directory, Classifier(Path(directory, "gallery")) as classifier:
        classifier.enroll_classes({str(index): frame for index, frame in enumerate(frames[:5])})
        start_time = time.perf_counter()
        for frame in frames[:CALIBRATION_FRAME_COUNT]:
            classifier.classify(frame)
        fast_rate = max(3 * CALIBRATION_FRAME_COUNT / (time.perf_counter() - start_time), 60)
        frame_rates = {"one": [fast_rate], "eight": [fast_rate, *[30] * 7]}
        result_rates: dict[str, list[np.ndarray]] = {name: [] for name in frame_rates}
        # Alternate the cases, so that background load affects both.
        for _, name in itertools.product(range(ROUND_COUNT), frame_rates):
            captures = [FakeCapture(frames, frame_rate) for frame_rate in frame_rates[name]]
            result_rates[name].append(measure_result_rates(classifier, captures, duration_seconds))
        single_rates, group_rates = (np.mean(rates, 0) for rates in result_rates.values())
        print(f"{classifier.summary}; the fast camera runs at {fast_rate:.0f} frames per second")
        print(f"One camera: {single_rates.sum():.1f} results per second")
        ratio = group_rates.sum() / single_rates.sum()
        print(f"Eight cameras: {group_rates.sum():.1f}, or {ratio:.0%}:", *(f"{rate:.1f}" for rate in group_rates))


if __name__ == "__main__":
    main(*map(float, sys.argv[1:]))
