"""The persistent state of a search, from which it resumes. The field names are keys of results.json."""

from pydantic import BaseModel

from training.protocol import FewShotMetrics
from training.search.budget import TrainingCost


class ExperimentResult(BaseModel):
    rounds: int = 0
    """The number of completed rounds."""
    val: dict[int, FewShotMetrics] = {}
    """Validation metrics after the last completed round, by shot count."""
    test: dict[int, FewShotMetrics] = {}
    diverged: bool = False

    @property
    def validation_accuracies(self) -> dict[int, float]:
        return {shot: metrics.accuracy for shot, metrics in self.val.items()}


class SearchState(BaseModel):
    seconds: float = 0
    """The time spent by all invocations."""
    start_up: float = 0
    """The seconds that each invocation needs to decode the images and to compile."""
    devices: list[str] = []
    costs: dict[str, TrainingCost] = {}
    steps: list[int] = []
    """The step count of pre-training, then of each round that has started."""
    pretrained: bool = False
    entrants: list[list[str]] = []
    """The experiment names of each round that has started."""
    standings: dict[str, ExperimentResult] = {}
    """The results by experiment name."""
    published: int = 0
    """The last round whose best checkpoints have been written."""
    checkpoints: dict[str, str] = {}
    """The source experiment of each best checkpoint, by file name."""
