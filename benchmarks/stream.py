"""python benchmarks/stream.py [FRAMES]: the age of each result's frame, and memory over time, at 1080p and 30 fps.

It uses the tests' stream servers. They run on this machine, so their encoding adds to the age and shares the cores.
"""

import dataclasses
import sys
import tempfile
import time
from pathlib import Path
from unittest.mock import patch

import cv2
import numpy as np
import psutil
from frames import FRAME_SIZES, load_sample_frames

from tclds_rt import Classifier
from tclds_rt.live.change_detection import ChangeDetector
from tclds_rt.live.stream import StreamProcessor
from tclds_rt.recognition.task import Task

sys.path.append(str(Path(__file__).parents[1]))
from tests.runtime.video.network_camera import FRAME_RATE, measure_frame_age
from tests.runtime.video.servers import Server


@patch.object(ChangeDetector, "has_changed", lambda *_: True)  # The servers stream a still image.
def measure_stream(classifier: Classifier, url: str, frame_count: int) -> None:
    """Print the latencies and the memory use of `classifier` over `frame_count` frames from `url`."""
    predictor = classifier.get_predictor(Task.CLASSIFY)
    inference_seconds = 0.0

    def predict_and_time(frames: list) -> list:
        nonlocal inference_seconds
        start_time = time.perf_counter()
        results = predictor.predict(frames)
        inference_seconds = time.perf_counter() - start_time
        return results

    processor = StreamProcessor(dataclasses.replace(predictor, predict=predict_and_time), smooth=True)
    samples = []
    memory_mb = []
    for observation in processor.process_sources(url):
        samples.append((measure_frame_age(observation.frame), observation.age, inference_seconds))
        if observation.number >= frame_count * (len(memory_mb) + 1) / 10:
            memory_mb.append(psutil.Process().memory_info().rss / 1e6)
        if observation.number >= frame_count:
            break
    capture_age_ms, arrival_age_ms, inference_ms = 1000 * np.array(samples).T
    print(f"  {len(samples):,} results for {frame_count:,} frames{'':12}median ms    p99 ms")
    for title, values in {
        "inference": inference_ms,
        "age since arrival": arrival_age_ms,
        "age since capture": capture_age_ms,
        f"the same minus inference (target: {2000 / FRAME_RATE:.0f})": capture_age_ms - inference_ms,
    }.items():
        print(f"  {title:40}{np.median(values):8.1f}{np.percentile(values, 99):10.1f}")
    print("  MB after each tenth:", *(f"{value:.0f}" for value in memory_mb), flush=True)


def main(frame_count: int = 20_000) -> None:
    size = FRAME_SIZES["1920 x 1080"]
    frames = load_sample_frames(size)
    with tempfile.TemporaryDirectory() as directory, Classifier(Path(directory, "gallery")) as classifier:
        classifier.enroll_classes({str(index): frame for index, frame in enumerate(frames)})
        image_path = f"{directory}/scene.png"
        cv2.imwrite(image_path, frames[0])
        for protocol, protocol_frame_count in (("rtsp", frame_count), ("http", max(300, frame_count // 20))):
            print(protocol)
            server = Server(protocol, size).start(image_path)
            try:
                measure_stream(classifier, server.url, protocol_frame_count)
            finally:
                server.stop()


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
