"""Measures the latency of a callable."""

import time
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

_MIN_SAMPLE_COUNT = 3


@dataclass(frozen=True)
class Latency:
    """The median and the 99th percentile of the duration of a call."""

    median_ms: float
    p99_ms: float


def measure_latency(call: Callable[[], object], seconds: float) -> Latency:
    """Return the latency of `call`, repeated for `seconds` (at least three times) after one warm-up call."""
    call()
    durations_ms: list[float] = []
    deadline = time.perf_counter() + seconds
    while (start := time.perf_counter()) < deadline or len(durations_ms) < _MIN_SAMPLE_COUNT:
        call()
        durations_ms.append(1000 * (time.perf_counter() - start))
    return Latency(*np.percentile(durations_ms, [50, 99]).tolist())
