"""The records that the readers and writers of all annotation formats share."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple, TypeAlias

from tclds_rt.images.annotations.masks import Mask, Size
from tclds_rt.images.boxes import Box
from tclds_rt.images.layouts import Split

SkippedFiles: TypeAlias = dict[str, list[str]]
"""The names of the skipped files or entries, keyed by a noun phrase that gives the reason."""

UNKNOWN_SIZE: Size = (0, 0)
MISSING_IMAGE_REASON = "annotations whose image is missing"
MISPLACED_REASON = "annotation files outside the data set's layout"
NO_AREA_REASON = "annotations without a box, a polygon or a mask"
_MAX_LISTED_NAMES = 5


class LabelledBox(NamedTuple):
    """One annotated object."""

    label: str
    box: Box
    mask: Mask | None = None
    """The object's polygons or mask, if its file has any. `decode_mask` converts it to pixels."""


class LabelledImage(NamedTuple):
    """An image file and its objects, in coordinates that are normalized by the upright image."""

    path: Path
    size: Size
    """The size after EXIF rotation."""
    boxes: Sequence[LabelledBox]
    split: Split | None = None
    crowds: Sequence[LabelledBox] = ()
    """Regions that each contain many objects."""


class Annotation(NamedTuple):
    """The objects of `image`, in the coordinates of the annotation file `source`."""

    image: Path
    source: Path
    boxes: Sequence[LabelledBox]
    size: Size | None = None
    """The image size that pixel coordinates refer to, or `UNKNOWN_SIZE`. None if the coordinates are normalized."""
    split: Split | None = None
    """The split that the format declares, which overrides directory names."""
    crowds: Sequence[LabelledBox] = ()
    is_upright: bool = False
    """True if the coordinates refer to the image after EXIF rotation, whatever `size` is."""
    is_image_inferred: bool = False
    """True if `image` was found by a search, because `source` is not where its format specifies."""
    is_list_entry: bool = False
    """True if `source` lists many images. An entry without boxes then does not contradict another file."""


@dataclass
class ReadResult:
    """The annotations that the readers have found, and what they have skipped."""

    annotations: list[Annotation] = field(default_factory=list)
    skipped: SkippedFiles = field(default_factory=dict)

    def record_skipped(self, reason: str, name: object) -> None:
        """Record that the file or entry `name` is skipped. `reason` is a plural noun phrase."""
        self.skipped.setdefault(reason, []).append(str(name))


def format_names(names: Sequence[object]) -> str:
    """Return the first few of `names` for a message, with the count of the others."""
    omitted_count = len(names) - _MAX_LISTED_NAMES
    return ", ".join(map(str, names[:_MAX_LISTED_NAMES])) + (f" and {omitted_count} more" if omitted_count > 0 else "")
