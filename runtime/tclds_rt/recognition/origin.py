"""Identifies the model and the gallery that produced a result."""

from dataclasses import dataclass


@dataclass(frozen=True, slots=True)
class Origin:
    """The model and the gallery contents behind a result.

    Attributes:
        model: The backbone's name and fingerprint.
        gallery: A hash of the gallery's classes, images and stored thresholds. Copies of a gallery have equal hashes.
    """

    model: str = ""
    gallery: str = ""

    def as_dict(self) -> dict[str, object]:
        """Return the `model` and `gallery` fields of the command's JSON."""
        return {"model": self.model, "gallery": self.gallery}
