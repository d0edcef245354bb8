"""The protocols that every back end implements and uses."""

from collections.abc import Iterable, Iterator, Mapping
from typing import NamedTuple, Protocol

import numpy as np

from tclds_rt.errors import TcldsError
from tclds_rt.images.crops import NetworkInput
from tclds_rt.images.frames import Pixels

SCORE_TOLERANCE = 0.01  # Between a device's scores and the CPU's.


class PrecisionError(TcldsError):
    """A precision does not work on this device. A higher one may."""


class ScoreInputs(NamedTuple):
    """The score graph's inputs that depend on the gallery, by name."""

    per_class: Mapping[str, np.ndarray]
    """Arrays whose first axis is the class."""
    shared: Mapping[str, np.ndarray]

    @property
    def class_count(self) -> int:
        return len(self.per_class["vectors"])

    def to_graph_inputs(self, capacity: int | None = None) -> dict[str, np.ndarray]:
        """Return all the arrays, padded to `capacity` classes, with a `present` mask of the real ones."""
        padding = (capacity or self.class_count) - self.class_count
        per_class = {**self.per_class, "present": np.ones(self.class_count, np.float32)}
        return {**self.shared} | {
            name: np.pad(array, [(0, padding)] + [(0, 0)] * (array.ndim - 1)) if padding else array
            for name, array in per_class.items()
        }


class Scores(NamedTuple):
    """The outputs of a classifier's score graph for B images."""

    probabilities: np.ndarray
    """(B, C): the closed-set probability of each class."""
    features: np.ndarray
    """(B, features): the confidence features."""
    region_match: np.ndarray
    """(B, m): each region's cosine to the top class."""
    object_map: np.ndarray | None = None
    """(B, patches): the probability that each patch shows the top class's object. None without patch descriptors."""


class Scorer(Protocol):
    """Runs a network's score graph on the CPU, and supports the self-check of a device."""

    def score_descriptors(self, descriptors: np.ndarray, graph_inputs: Mapping[str, np.ndarray]) -> np.ndarray:
        """Return what `Backend.compute_scores` yields for the inputs that have these `descriptors`."""

    def build_reference_inputs(self, descriptors: np.ndarray) -> ScoreInputs:
        """Return a few classes for the self-check, made from the reference `descriptors`."""

    def is_within_tolerance(self, scores: np.ndarray, expected: np.ndarray) -> bool:
        """Return whether a device's `scores` (B, n) match the CPU's `expected` ones."""


class Backend(Protocol):
    """Runs one network. Any thread may call it, but only one at a time. Later calls never overwrite an output."""

    name: str
    precision: str
    device_name: str
    batch_size: int
    """The most efficient number of inputs for one call."""

    def extract_descriptors(self, images: Iterable[Pixels]) -> np.ndarray:
        """Return the descriptors (B, *descriptor_shape) of one or more `images` of the network's input shape."""

    def set_score_inputs(self, score_inputs: ScoreInputs) -> None:
        """Set the prototypes that `compute_scores` compares with."""

    def compute_scores(self, inputs: Iterable[NetworkInput]) -> Iterator[np.ndarray]:
        """Yield (B, *output_shape) for each batch of `inputs`. Exhaust the iterator before the next call."""

    def close(self) -> None: ...
