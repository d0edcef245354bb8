"""python benchmarks/tracking.py [FRAMES]: the time for tracking and for an unchanged frame, and memory over time.

The tracker's input is the tests' simulated conveyor, because the detector would need hours for 20,000 frames on a CPU.
"""

import sys
import tempfile
import time
from collections.abc import Iterable
from pathlib import Path

import numpy as np
import psutil
from finding import generate_scenes
from frames import FRAME_SIZES

from tclds_rt import Classifier
from tclds_rt.live.stream import StreamProcessor
from tclds_rt.recognition.task import Predictor, Task

sys.path.append(str(Path(__file__).parents[1]))
from tests.runtime.live.conveyor_simulation import simulate_conveyor

FRAME_SIZE = FRAME_SIZES["640 x 480"]
CENTER_LINE = (0.5, 0, 0.5, 1)
ROUND_COUNTS = {Task.CLASSIFY: 10, Task.FIND: 2}


def measure_frame_ms(processor: StreamProcessor, frames: Iterable[np.ndarray]) -> float:
    """Return the median milliseconds that `processor` takes for each of `frames` after the first."""
    end_times = []
    for index, frame in enumerate(frames):
        processor.process_frame(frame, index)
        end_times.append(time.perf_counter())
    return 1000 * float(np.median(np.diff(end_times)))


def measure_unchanged_frames(classifier: Classifier) -> dict[Task, float]:
    """Print the times of changed and unchanged frames, and return each task's milliseconds for a changed VGA frame."""
    rng = np.random.default_rng(0)
    changed_ms = {}
    print(f"{'':24}changed ms  unchanged ms   ratio")
    for size_name, size in reversed(FRAME_SIZES.items()):
        scenes = [scene for scene, _ in generate_scenes(size, 3, seed=1)]
        noisy_copies = [(scenes[0] + rng.normal(0, 3, scenes[0].shape)).clip(0, 255).astype(np.uint8) for _ in range(4)]
        for task, round_count in ROUND_COUNTS.items():
            processor = StreamProcessor(classifier.get_predictor(task), smooth=task is Task.CLASSIFY)
            changed_ms[task] = measure_frame_ms(processor, scenes * round_count)
            unchanged_ms = measure_frame_ms(processor, noisy_copies * 25)
            ratio = unchanged_ms / changed_ms[task]
            print(f"{task.value:10}{size_name:14}{changed_ms[task]:10.2f}{unchanged_ms:14.3f}{ratio:8.1%}", flush=True)
    return changed_ms


def measure_tracking(frame_count: int, detection_ms: float) -> None:
    """Print the tracker's time and memory over about `frame_count` frames, relative to `detection_ms` per frame."""
    labels, frames = simulate_conveyor(0, frame_rate=10, item_count=frame_count // 8 * 2)  # Slightly more frames.
    processor = StreamProcessor(Predictor(lambda _: [detections]), line=CENTER_LINE)
    blank_frame = np.zeros((*FRAME_SIZE[::-1], 3), np.uint8)
    frame_seconds = np.full(2 * frame_count + 100, np.nan)  # Preallocated, so that it adds no memory growth.
    detection_count = 0
    memory_mb = []
    for index, (timestamp, detections) in enumerate(frames):
        start_time = time.perf_counter()
        totals = processor.process_frame(blank_frame, timestamp).totals
        frame_seconds[index] = time.perf_counter() - start_time
        detection_count += len(detections)
        if (index + 1) % (frame_count // 10) == 0:
            memory_mb.append(psutil.Process().memory_info().rss / 1e6)
    median_ms, p99_ms = 1000 * np.nanpercentile(frame_seconds, [50, 99])
    crossing_count = sum(sum(counts.values()) for counts in totals.values())
    mean_count = detection_count / (index + 1)
    print(f"\n{index + 1:,} frames, {mean_count:.1f} items in view, {crossing_count:,} of {len(labels):,} counted")
    print(f"Tracking: median {median_ms:.2f} ms ({median_ms / detection_ms:.2%} of detection), p99 {p99_ms:.2f} ms")
    print(f"MB after each {frame_count // 10:,} frames:", *(f"{value:.1f}" for value in memory_mb))


def main(frame_count: int = 20_000) -> None:
    with tempfile.TemporaryDirectory() as directory, Classifier(Path(directory, "gallery")) as classifier:
        ((scene, boxes),) = generate_scenes(FRAME_SIZE, 1, seed=0)
        for index, box in enumerate(boxes):
            classifier.enroll(str(index), scene, box=box)
        print(classifier.summary)
        measure_tracking(frame_count, measure_unchanged_frames(classifier)[Task.FIND])


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
