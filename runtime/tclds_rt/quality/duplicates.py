"""Detects near-duplicates of enrolled images: renamed, resized or recompressed copies."""

from collections.abc import Collection
from pathlib import Path
from typing import NamedTuple

import numpy as np

from tclds_rt.gallery.store import Gallery
from tclds_rt.images.boxes import Box
from tclds_rt.images.frames import Pixels, cv2
from tclds_rt.images.jpeg import decode_jpeg
from tclds_rt.recognition.enrollment import SourceFrame

_THUMBNAIL_SIZE = 48
_SIGNATURE_SIZE = 3
_SIGNATURE_LENGTH = _SIGNATURE_SIZE**2 * 3
# Tolerances are in 8-bit intensity levels.
_MIN_TOLERANCE = 10
_MAX_TOLERANCE = 30
_SIGNATURE_TOLERANCE = 5
_NOISE_SCALE = 3600  # Divided by an image's shorter side: the compression and resizing noise in a thumbnail pixel.


class Thumbnail:
    """A downscaled RGB image for near-duplicate comparison."""

    def __init__(self, rgb: Pixels) -> None:
        pixels = cv2.resize(rgb, (_THUMBNAIL_SIZE, _THUMBNAIL_SIZE), interpolation=cv2.INTER_AREA)
        self._pixels = cv2.cvtColor(pixels, cv2.COLOR_RGB2YCrCb)  # JPEG preserves chroma less than luma.
        self._tolerance = min(max(_NOISE_SCALE / min(rgb.shape[:2]), _MIN_TOLERANCE), _MAX_TOLERANCE)

    def is_duplicate_of(self, other: "Thumbnail") -> bool:
        """Return whether every pixel matches `other`, so that a small object that moved makes a different image."""
        return cv2.absdiff(self._pixels, other._pixels).max() <= max(self._tolerance, other._tolerance)

    def compute_signature(self) -> np.ndarray:
        """Return a coarse descriptor of shape (27,) that rejects most non-duplicates cheaply."""
        pixels = cv2.resize(self._pixels, (_SIGNATURE_SIZE, _SIGNATURE_SIZE), interpolation=cv2.INTER_AREA)
        return pixels.ravel().astype(np.int16)


class _IndexedContext(NamedTuple):
    class_name: str
    frame_digest: str
    region: Box
    thumbnail: Thumbnail
    mean_color: np.ndarray


class EnrolledImageIndex:
    """The digests of all images in `gallery`, and thumbnails of the images and contexts of `class_names`."""

    def __init__(self, gallery: Gallery, class_names: Collection[str]) -> None:
        context_versions = gallery.get_context_versions()
        images = gallery.list_images()
        self.digests = {digest for _, _, digest in images}
        self.close_up_digests = {digest for _, image_id, digest in images if image_id not in context_versions}
        self._contexts: list[_IndexedContext] = []
        thumbnails: dict[str, Thumbnail] = {}
        classes_by_key: dict[str, set[str]] = {}
        for class_name, image_id, digest in images:
            if class_name not in class_names:
                continue
            thumbnails[digest] = Thumbnail(decode_jpeg(gallery.get_jpeg(image_id)))
            classes_by_key.setdefault(digest, set()).add(class_name)
            if image_id in context_versions and (context := gallery.get_context(image_id)):
                pixels = decode_jpeg(context.jpeg)
                entry = _IndexedContext(
                    class_name, context.frame_digest, context.region, Thumbnail(pixels), pixels.mean((0, 1))
                )
                self._contexts.append(entry)
        self._frame_digests = {entry.frame_digest for entry in self._contexts}
        self._regions = np.array([entry.region for entry in self._contexts]).reshape(-1, 4)
        self._mean_colors = np.array([entry.mean_color for entry in self._contexts]).reshape(-1, 3)
        self._entries = [(thumbnail, classes_by_key[key]) for key, thumbnail in thumbnails.items()]
        signatures = [thumbnail.compute_signature() for thumbnail in thumbnails.values()]
        self._signatures = np.array(signatures).reshape(-1, _SIGNATURE_LENGTH)

    def has_duplicate(self, rgb: Pixels, class_names: Collection[str]) -> bool:
        """Return whether `rgb` duplicates an image of one of `class_names`.

        Other classes are not compared, because an image that resembles another class must be evaluated.
        """
        query = Thumbnail(rgb)
        distances = np.abs(self._signatures - query.compute_signature()).max(-1)
        candidates = (self._entries[index] for index in np.flatnonzero(distances <= _SIGNATURE_TOLERANCE))
        return any(
            query.is_duplicate_of(thumbnail) and not enrolled_classes.isdisjoint(class_names)
            for thumbnail, enrolled_classes in candidates
        )

    def has_box_from(self, path: Path, class_names: Collection[str]) -> bool:
        """Return whether a box of `class_names` was enrolled from the image at `path`, or from a near-duplicate."""
        if not self._contexts:
            return False
        frame = SourceFrame(path, "rgb")
        if frame.digest in self._frame_digests:
            return True
        pixels = frame.reduced_pixels
        distances = np.abs(_compute_mean_colors(pixels, self._regions) - self._mean_colors).max(-1)
        candidates = (self._contexts[index] for index in np.flatnonzero(distances <= _SIGNATURE_TOLERANCE))
        return any(
            entry.class_name in class_names
            and Thumbnail(pixels[entry.region.to_slices(*pixels.shape[:2])]).is_duplicate_of(entry.thumbnail)
            for entry in candidates
        )


def _compute_mean_colors(rgb: Pixels, regions: np.ndarray) -> np.ndarray:
    """Return the mean color (n, 3) of each of the normalized `regions` (n, 4) of `rgb`."""
    sums = cv2.integral(rgb)
    left, top, right, bottom = np.rint(regions * (rgb.shape[1::-1] * 2)).astype(int).T
    areas = np.maximum((right - left) * (bottom - top), 1)
    return (sums[bottom, right] - sums[top, right] - sums[bottom, left] + sums[top, left]) / areas[:, None]
