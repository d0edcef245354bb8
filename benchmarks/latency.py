"""Compares the per-frame latency of several implementations."""

import itertools
import time
from collections.abc import Callable, Mapping, Sequence

import numpy as np

FrameFunction = Callable[[np.ndarray], object]
_COOLDOWN_SECONDS = 0.1  # Lets the previous function's worker threads stop spinning.


def measure_interleaved(
    functions: Mapping[str, FrameFunction], frames: Sequence[np.ndarray], call_count: int, round_count: int = 25
) -> dict[str, np.ndarray]:
    """Return the milliseconds of each timed call to each of `functions`.

    In each of `round_count` rounds, a function warms up on the first of `frames`, then makes `call_count` timed calls
    that cycle through them. The rounds are interleaved, so that background load affects all functions equally.
    """
    latencies_ms: dict[str, list[float]] = {name: [] for name in functions}
    for _, (name, function) in itertools.product(range(round_count), functions.items()):
        time.sleep(_COOLDOWN_SECONDS)
        function(frames[0])
        for frame in itertools.islice(itertools.cycle(frames), call_count):
            start_time = time.perf_counter()
            function(frame)
            latencies_ms[name].append(1000 * (time.perf_counter() - start_time))
    return {name: np.array(values) for name, values in latencies_ms.items()}


def print_latencies(title: str, latencies_ms: Mapping[str, np.ndarray], baseline: str) -> None:
    """Print a table of `latencies_ms` under `title`, with each row's speed-up over the row named `baseline`."""
    print(f"\n{title:52}{'median ms':>10}{'p99 ms':>10}{'speed':>8}")
    baseline_ms = np.median(latencies_ms[baseline])
    for name, values in latencies_ms.items():
        median_ms, p99_ms = np.percentile(values, [50, 99])
        print(f"  {name:50}{median_ms:10.3f}{p99_ms:10.3f}{baseline_ms / median_ms:7.2f}x", flush=True)
