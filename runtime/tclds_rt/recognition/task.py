"""The names of the tasks, and the interfaces that each one implements.

The command line imports this module at start-up, so it loads neither numpy nor a back end.
"""

from __future__ import annotations

import enum
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Generic, Protocol, TypeVar

from tclds_rt.errors import TcldsError

if TYPE_CHECKING:
    from tclds_rt.gallery.revisions import Revision
    from tclds_rt.gallery.store import Gallery
    from tclds_rt.images.frames import Frame
    from tclds_rt.recognition.origin import Origin
    from tclds_rt.recognition.support import EnrolledClass

DEFAULT_THRESHOLD = 0.5  # A label is more likely right than wrong.

Prototypes = TypeVar("Prototypes")
Output = TypeVar("Output")


class Task(str, enum.Enum):
    """A kind of inference. Galleries store thresholds under these values."""

    CLASSIFY = "classify"
    FIND = "find"

    def __str__(self) -> str:
        return self.value


def parse_task(name: str) -> Task:
    """Return the task called `name`, or raise a `TcldsError` that lists the valid names."""
    try:
        return Task(name)
    except ValueError:
        raise TcldsError(f"the task must be {' or '.join(repr(task.value) for task in Task)}, not {name!r}") from None


class TaskPipeline(Protocol[Prototypes, Output]):
    """One task's steps: from a gallery to prototypes, and from frames and prototypes to results."""

    empty_result: Output
    """The result that a stream yields while the gallery has no classes."""
    min_frame_size: int
    """The width and height, in pixels, above which a frame's detail is not used."""

    @property
    def batch_size(self) -> int:
        """The number of frames that fill the back end."""

    def create_prototype_builder(self, gallery: Gallery) -> Callable[[list[EnrolledClass], Revision], Prototypes]:
        """Return a function that computes the prototypes of `gallery`'s classes at a revision. It may cache."""

    def predict(
        self, frames: Iterable[Frame], prototypes: Prototypes, threshold: float, origin: Origin
    ) -> list[Output]:
        """Return one result for each of `frames`. A label requires a confidence of `threshold`."""

    def load_networks(self) -> None:
        """Open the task's networks, if they are not open, and prepare them for their first frame."""

    def close(self) -> None:
        """Free the networks that this task opened."""


@dataclass(frozen=True)
class Predictor(Generic[Output]):
    """One task of a classifier, for code that treats all tasks alike.

    Attributes:
        predict: Takes a list of images, and returns a list with one result for each.
        get_state: Returns `Classifier.state` for the task. With None, no result can be reused.
        empty_result: The result that a stream yields while the gallery has no classes.
        batch_size: The number of images that fill the back end.
        min_frame_size: The width and height, in pixels, above which a frame's detail is not used.
    """

    predict: Callable[[list[Any]], list[Output]]
    get_state: Callable[[], object] | None = None
    empty_result: Output | None = None
    batch_size: int = 1
    min_frame_size: int = 0
