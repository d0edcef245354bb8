"""Runs one network on a back end, for any task and any number of threads."""

import logging
from collections.abc import Iterable, Iterator
from typing import Generic, TypeVar

import numpy as np

from tclds_rt.backends.base import Backend, ScoreInputs
from tclds_rt.bundle.reading import Network
from tclds_rt.errors import TcldsError
from tclds_rt.images.crops import NetworkInput
from tclds_rt.images.frames import Pixels
from tclds_rt.iterators import batched
from tclds_rt.recognition.lock import InferenceLock

AnyNetwork = TypeVar("AnyNetwork", bound=Network)

log = logging.getLogger(__name__)


class InferenceSession(Generic[AnyNetwork]):
    """A `network` on a back end. Construct it, `activate` it, run it, and `close` it.

    Sessions that share a `lock` never run at the same time. A session closes only a lock that it created.
    With `log_backend`, the first output logs which back end is in use.
    """

    backend: Backend

    def __init__(self, network: AnyNetwork, lock: InferenceLock | None = None, log_backend: bool = True) -> None:
        self.network = network
        self.preprocessor = network.preprocessor
        self.lock = lock or InferenceLock()
        self._owns_lock = lock is None
        self._should_log_backend = log_backend
        self._is_active = False
        self._score_inputs: ScoreInputs | None = None

    @property
    def batch_size(self) -> int:
        """The number of inputs that fill the back end. It waits for a thread that is activating the session."""
        with self.lock:
            return self.backend.batch_size

    @property
    def summary(self) -> str:
        """The back end, its device and its precision, as text."""
        return f"{self.backend.name} ({self.backend.device_name}, {self.backend.precision.upper()})"

    def activate(self, backend: Backend) -> None:
        """Run the network on `backend`, which the session closes in the end."""
        self.backend = backend
        self._is_active = True

    def extract_descriptors(self, images: Iterable[Pixels]) -> np.ndarray:
        """Return the descriptors (B, *descriptor_shape) of `images`, each of the network's input shape.

        The lock is released after each batch, so that enrollment does not delay other threads' frames.
        """
        batches = []
        for batch in batched(images, self.backend.batch_size):
            with self.lock:
                batches.append(self._check_finite(self.backend.extract_descriptors(batch)))
        return np.concatenate(batches)

    def set_score_inputs(self, score_inputs: ScoreInputs) -> None:
        """Load the prototypes that `compute_scores` compares with, unless the same `score_inputs` are loaded."""
        if score_inputs is not self._score_inputs:
            with self.lock:
                self._score_inputs = None  # A failed load leaves the back end with neither.
                self.backend.set_score_inputs(score_inputs)
                self._score_inputs = score_inputs

    def compute_scores(self, inputs: Iterable[NetworkInput]) -> Iterator[np.ndarray]:
        """Yield (B, *output_shape) for each batch of `inputs`. Hold `lock` until the iterator is exhausted."""
        return map(self._check_finite, self.backend.compute_scores(inputs))

    def close(self) -> None:
        """Wait for a running call, and free the back end."""
        with self.lock.mutex:
            if self._owns_lock:
                self.lock.close()
            if self._is_active:
                self._is_active = False
                self.backend.close()

    def _check_finite(self, values: np.ndarray) -> np.ndarray:
        if self._should_log_backend:  # Not at activation, so that invalid input prints only its error.
            self._should_log_backend = False
            log.info("Running on %s", self.summary)
        if np.count_nonzero(np.isfinite(values)) < values.size:  # Several times faster than `all` on one row.
            raise TcldsError(
                f"{self.backend.name} in {self.backend.precision} returned values that are not finite: use "
                "--precision fp32, or run `python -m calib` to find the layers that overflow"
            )
        return values
