"""One image's row of a back end's output, as Python values."""

from typing import NamedTuple

from tclds_rt.bundle import ranking
from tclds_rt.recognition.task import DEFAULT_THRESHOLD
from tclds_rt.tasks.classification.attribution import Attribution


class Prediction(NamedTuple):
    """The ranked classes of one image, with calibrated probabilities."""

    candidates: list[tuple[int, float]]
    """The index and the probability of the most probable classes, best first."""
    background_probability: float
    """The sum over all background images."""
    is_empty: bool
    """Whether the view shows no object."""
    attribution: Attribution

    def compute_margin(self, threshold: float = DEFAULT_THRESHOLD) -> float:
        """Return a value from -1 to 1. The top candidate gets its label if the value is not negative.

        That requires a probability of at least `threshold`, and at least the background's probability.
        """
        top_probability = self.candidates[0][1]
        background = self.background_probability
        margin = (top_probability - threshold) / ((threshold if top_probability < threshold else 1 - threshold) + 1e-9)
        return min(margin, (top_probability - background) / (top_probability + background + 1e-12))


def read_prediction(columns: list[float], class_count: int, attribution: Attribution) -> Prediction:
    """Return the prediction in the ranking `columns` of one image, for a gallery of `class_count` named classes."""
    indices = map(int, columns[ranking.CLASS_INDICES][:class_count])
    candidates = list(zip(indices, columns[ranking.CLASS_PROBABILITIES], strict=False))
    is_empty = columns[ranking.EMPTY_PROBABILITY] > 0.5
    return Prediction(candidates, columns[ranking.BACKGROUND_PROBABILITY], is_empty, attribution)
