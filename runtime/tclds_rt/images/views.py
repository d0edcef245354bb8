"""Cropped and mirrored views of an image, for enrollment and zoom refinement."""

from typing import NamedTuple


class View(NamedTuple):
    """A crop with the frame's aspect ratio. It is shifted inward if it would extend past the frame."""

    scale: float = 1.0
    """The crop's width and height, as a fraction of the frame's."""
    mirrored: bool = False
    center_x: float = 0.5
    center_y: float = 0.5

    def to_slices(self, height: int, width: int) -> tuple[slice, ...]:
        """Return the row and column slices of this view in a frame of `height` x `width` pixels."""
        slices = []
        for length, center in ((height, self.center_y), (width, self.center_x)):
            size = max(1, round(self.scale * length))
            start = min(max(round(center * length - size / 2), 0), length - size)
            slices.append(slice(start, start + size))
        return tuple(slices)


FULL_VIEW = View()
REGION_MODEL_VIEWS = (FULL_VIEW, View(mirrored=True), View(scale=0.7))
"""The enrolled views of each image, for a model that has only region descriptors. The full view comes first."""
PATCH_MODEL_VIEWS = (FULL_VIEW, View(scale=0.7))
"""The enrolled views for a pretrained model. None is mirrored, because that would lose an object's direction."""
PATCH_MODEL_QUARTER_TURNS = (1, 2)
"""The rotations of the full view that a pretrained model also enrolls, in units of 90 degrees."""
