""".venv-triton/bin/python benchmarks/triton_server.py REPOSITORY: Triton's throughput, compared with the library's.

scripts/setup-triton creates that environment. The clients run on this machine, so their work counts against Triton.
This file is not named triton.py, because the other benchmarks would then import it in place of PyTorch's compiler.
"""

import argparse
import itertools
import sys
import tempfile
import time
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import cv2
import numpy as np
from frames import FRAME_SIZES, load_sample_frames

sys.path.append(str(Path(__file__).parents[1]))
from tclds_rt import Classifier
from tests.runtime.triton.replica import PROTOCOLS, Replica, read_encoded_tensor

BASELINE = "library"
TARGET_RATIO = 0.8
_FIND_COST_RATIO = 8  # `find` gets this many times fewer images than `classify`.


def send_requests(
    replica: Replica, protocol: str, client_count: int, model: str, requests: list[dict[str, np.ndarray]]
) -> None:
    """Send `requests` to `model` from `client_count` clients, each with one request in flight at a time."""
    pending_requests = iter(requests)

    def run_client(_: int) -> None:
        with replica.create_client(protocol) as client:
            for tensors in pending_requests:
                client.run_inference(model, **tensors)

    with ThreadPoolExecutor(client_count) as pool:
        list(pool.map(run_client, range(client_count)))


def print_throughput(
    title: str, runners: Mapping[str, Callable[[], object]], image_count: int, round_count: int
) -> None:
    """Print the images per second of each of `runners`, and the median of its per-round ratios to the baseline."""
    rates: dict[str, list[float]] = {name: [] for name in runners}
    # Alternate the runners, so that background load affects all of them.
    for _, (name, run) in itertools.product(range(round_count), runners.items()):
        time.sleep(0.1)  # Let the previous runner's threads stop spinning.
        start_time = time.perf_counter()
        run()
        rates[name].append(image_count / (time.perf_counter() - start_time))
    cells = [f"{np.median(rates[BASELINE]):10.1f}"]
    for protocol in PROTOCOLS:
        ratio = np.median(np.divide(rates[protocol], rates[BASELINE]))
        cells.append(f"{np.median(rates[protocol]):10.1f} {ratio:4.0%} {'ok' if ratio >= TARGET_RATIO else 'LOW':3}")
    print(f"{title:30}{''.join(cells)}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("repository", type=Path, help="the output of python -m export.build_engine --target triton")
    parser.add_argument("--clients", type=int, default=16, help="the number of concurrent clients")
    parser.add_argument("--images", type=int, default=96, help="the number of images per round")
    parser.add_argument("--rounds", type=int, default=3, help="the number of rounds")
    options = parser.parse_args()
    repository = options.repository
    bundle = repository / "classify/1/bundle"
    cases = list(itertools.product(["classify"], FRAME_SIZES, ["encoded", "bgr"]))
    cases += [("find", next(iter(FRAME_SIZES)), "encoded")] if (repository / "find").exists() else []

    with (
        tempfile.TemporaryDirectory() as directory,
        Classifier(gallery := Path(directory, "gallery"), bundle) as classifier,
    ):
        classifier.enroll_classes({str(index): frame for index, frame in enumerate(load_sample_frames((800, 600)))})
        predictors = {"classify": classifier.classify_batch, "find": lambda images: list(map(classifier.find, images))}
        with Replica(repository, gallery) as replica:
            replica.wait_until_ready()
            print(f"{classifier.summary}, {options.clients} clients. The target is {TARGET_RATIO:.0%} of the library.")
            print(f"{'Images per second':30}{BASELINE:>10}" + "".join(f"{name:>10}{'':9}" for name in PROTOCOLS))
            for model, size_name, input_name in cases:
                frames = load_sample_frames(FRAME_SIZES[size_name])
                images: list = frames
                tensors = [frame[None] for frame in frames]
                if input_name == "encoded":
                    images = [Path(directory, f"{index}.jpg") for index in range(len(frames))]
                    for path, frame in zip(images, frames, strict=True):
                        cv2.imwrite(str(path), frame)
                    tensors = list(map(read_encoded_tensor, images))
                image_count = max(1, options.images // _FIND_COST_RATIO) if model == "find" else options.images
                indices = np.arange(image_count) % len(frames)
                requests = [{input_name: tensors[index]} for index in indices]
                runners = {BASELINE: partial(predictors[model], [images[index] for index in indices])}
                for protocol in PROTOCOLS:
                    runners[protocol] = partial(send_requests, replica, protocol, options.clients, model, requests)
                predictors[model](images[:1])  # The first call of `find` loads the detector.
                print_throughput(f"{model}, {size_name}, {input_name}", runners, image_count, options.rounds)


if __name__ == "__main__":
    main()
