"""Tracks a search's time budget, and computes how many training steps fit into it."""

import math
import time
from collections.abc import Callable, Sequence

from pydantic import BaseModel

STAGE_TIME_FRACTIONS = (0.12, 0.2, 0.2, 0.48)
"""The fraction of the budget for pre-training (stage 0) and for each round."""
STAGE_COUNT = len(STAGE_TIME_FRACTIONS)
_PLANNED_FRACTION = 0.9  # The remainder covers decoding the test images, calibration and estimation errors.


class TrainingCost(BaseModel):
    """Durations measured on this machine. The field names are keys of results.json."""

    step: float
    """Seconds per training step."""
    validation: float
    """Seconds per validation."""


class TimeBudget:
    """Limits a search to `total_seconds` over all invocations, and this invocation to `invocation_seconds`."""

    def __init__(
        self,
        total_seconds: float = math.inf,
        invocation_seconds: float = math.inf,
        get_time: Callable[[], float] = time.monotonic,
    ) -> None:
        self.total_seconds = total_seconds
        self.invocation_seconds = invocation_seconds
        self.previous_seconds = 0.0
        """The time spent by earlier invocations."""
        self._get_time = get_time
        self._start_time = get_time()

    @property
    def elapsed_seconds(self) -> float:
        """The time spent by this invocation."""
        return self._get_time() - self._start_time

    @property
    def spent_seconds(self) -> float:
        """The time spent by all invocations."""
        return self.previous_seconds + self.elapsed_seconds

    def is_exhausted(self) -> bool:
        return self.elapsed_seconds >= min(self.invocation_seconds, self.total_seconds - self.previous_seconds)

    def compute_usable_seconds(self, startup_seconds: float) -> float:
        """Return the remaining seconds, minus `startup_seconds` for each future invocation."""
        future_seconds = max(0, self.total_seconds - self.previous_seconds - self.invocation_seconds)
        future_invocation_count = math.ceil(future_seconds / self.invocation_seconds)
        return self.total_seconds - self.spent_seconds - startup_seconds * future_invocation_count


def plan_step_count(
    stage: int, remaining_seconds: float, costs: Sequence[TrainingCost], validate_every: int, test_cost_ratio: float
) -> int:
    """Return the number of steps that every run of `stage` can afford.

    Args:
        stage: An index into `STAGE_TIME_FRACTIONS`.
        remaining_seconds: The time for this stage and all later ones.
        costs: One for each run of the stage.
        validate_every: The number of steps between validations.
        test_cost_ratio: The duration of the final test divided by that of one validation.
    """
    step_seconds = sum(cost.step for cost in costs)
    validation_seconds = sum(cost.validation for cost in costs)
    training_seconds = _PLANNED_FRACTION * remaining_seconds - test_cost_ratio * validation_seconds
    stage_seconds = training_seconds * STAGE_TIME_FRACTIONS[stage] / sum(STAGE_TIME_FRACTIONS[stage:])
    # In addition to its periodic validations, a run has one at its end and one for the ranking.
    return math.floor((stage_seconds - 2 * validation_seconds) / (step_seconds + validation_seconds / validate_every))
