"""Selects a few sharp and diverse frames of a video for enrollment."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import compress

import numpy as np

from tclds_rt.images.boxes import FULL_FRAME_BOX, Corners, crop_to_box
from tclds_rt.images.foreground import (
    BackgroundIndex,
    SceneImage,
    find_empty_images,
    find_plain_images,
    infer_empty_images,
)
from tclds_rt.images.frames import ChannelOrder, Frame, Pixels, cv2, resize
from tclds_rt.images.reading import STORED_IMAGE_SIZE, load_downscaled_image, load_full_frame

DEFAULT_KEYFRAME_COUNT = 6
_CANDIDATES_PER_KEYFRAME = 5  # Bounds memory, whatever the length of the video.
_ANALYSIS_SIZE = 160  # Pixels, for measuring contrast and sharpness.
_THUMBNAIL_SIZE = 20
_NORM_EPSILON = 1e-6
_MIN_CONTRAST = 2.0  # The standard deviation, in gray levels, below which a frame is blank.
_FULL_RELATIVE_CONTRAST = 0.15  # The standard deviation over the mean, below which a frame counts as less distinct.
# Distances are one minus the correlation of two thumbnails.
_MAX_DUPLICATE_DISTANCE = 0.01
_MAX_STATIC_DISTANCE = 0.0002  # Less than the distance between a scene with and without a small object.
_STATIC_VIEW_COUNT = 2  # The number of longest-lasting views that are tested for being the background.
_REFERENCE_SHARPNESS_PERCENTILE = 80
_MIN_SHARPNESS_RATIO = 0.4  # Relative to the sharpness at that percentile.


@dataclass
class _Candidate:
    image: Frame
    sharpness: float
    thumbnail: np.ndarray
    """Centered and normalized to a unit vector, so that a change of exposure does not count as diversity."""
    contrast_weight: float
    """From 0 to 1. It scales `thumbnail` down, so that the noise of plain frames does not fill the candidates."""
    frame_count: int = 1
    """The number of frames that this candidate represents."""


class KeyframeSelector:
    """Selects up to `count` frames, cropped to `box`. It needs no model, so it keeps up with a camera on any CPU."""

    def __init__(self, count: int = DEFAULT_KEYFRAME_COUNT, box: Corners | None = None) -> None:
        self._count = count
        self._box = FULL_FRAME_BOX if box is None else box
        self._normalized_box = FULL_FRAME_BOX
        self._candidates: list[_Candidate] = []
        self._first_and_last_images: list[Pixels] = []

    @property
    def is_blank(self) -> bool:
        """Whether every frame so far was blank."""
        return not self._candidates

    def add_frame(self, frame: np.ndarray, order: ChannelOrder = "bgr") -> None:
        """Add `frame`, whose channel order is `order`, to the candidates unless it is blank."""
        crop, self._normalized_box = crop_to_box(load_full_frame(frame, order), self._box)
        image = load_downscaled_image(crop, STORED_IMAGE_SIZE).copy()
        self._first_and_last_images[1:] = [image]
        gray = resize(cv2.cvtColor(image, cv2.COLOR_RGB2GRAY), _ANALYSIS_SIZE)
        mean, contrast = (value.item() for value in cv2.meanStdDev(gray))
        if contrast < _MIN_CONTRAST:
            return
        thumbnail = resize(gray, _THUMBNAIL_SIZE).ravel() - mean
        thumbnail = thumbnail / (np.linalg.norm(thumbnail) + _NORM_EPSILON)
        sharpness = float(cv2.Laplacian(gray, cv2.CV_32F).var()) / contrast**2
        contrast_weight = min(contrast / (_FULL_RELATIVE_CONTRAST * mean), 1)
        self._candidates.append(_Candidate(Frame(image, "rgb"), sharpness, thumbnail, contrast_weight))
        self._merge_candidates()

    def select_keyframes(self, backgrounds: Iterable[Pixels] = ()) -> list[Frame]:
        """Return the frames to enroll as an object: fewer than `count` if the view barely changed.

        Frames that show the empty scene are excluded, whether it is one of the RGB `backgrounds` or is inferred from
        the object's entry or exit. No frame remains if all of them are blank or match `backgrounds`.
        """
        if self.is_blank:
            return []
        return self._select_from(list(compress(self._candidates, ~self._find_empty_candidates(backgrounds))))

    def select_background_keyframes(self) -> list[Frame]:
        """Return the frames to enroll as the background, for which no frame is excluded as empty."""
        return self._select_from(self._candidates)

    def _merge_candidates(self) -> None:
        candidates = self._candidates
        thumbnails = [candidate.thumbnail * candidate.contrast_weight for candidate in candidates]
        max_count = _CANDIDATES_PER_KEYFRAME * self._count
        for removed, retained in _prune_candidates(candidates, thumbnails, max_count, _MAX_STATIC_DISTANCE):
            retained.frame_count += removed.frame_count

    def _find_empty_candidates(self, backgrounds: Iterable[Pixels]) -> np.ndarray:
        images = [SceneImage(candidate.image.pixels) for candidate in self._candidates]
        frame_counts = [candidate.frame_count for candidate in self._candidates]
        is_empty = find_plain_images(images)
        index = BackgroundIndex(self._add_crops(backgrounds))
        if matched_backgrounds := set(filter(None, map(index.find_match, images))):
            for background in matched_backgrounds:
                is_empty |= find_empty_images(images, frame_counts, background)
            return is_empty
        views = [images[position] for position in np.argsort(frame_counts)[-_STATIC_VIEW_COUNT:]]
        views += map(SceneImage, self._first_and_last_images)
        is_inferred_empty = is_empty | infer_empty_images(images, frame_counts, views)
        return is_empty if is_inferred_empty.all() else is_inferred_empty  # An inference must not reject a recording.

    def _add_crops(self, backgrounds: Iterable[Pixels]) -> Iterator[Pixels]:
        """Yield each of `backgrounds` and its crop, because it may have been enrolled with or without the box."""
        for background in backgrounds:
            yield background
            if self._normalized_box != FULL_FRAME_BOX:
                yield crop_to_box(Frame(background, "rgb"), self._normalized_box)[0].pixels

    def _select_from(self, candidates: list[_Candidate]) -> list[Frame]:
        if not candidates:
            return []
        distinct_candidates = _remove_duplicates(candidates, len(candidates))
        sharpness_values = [candidate.sharpness for candidate in distinct_candidates]
        min_sharpness = _MIN_SHARPNESS_RATIO * np.percentile(sharpness_values, _REFERENCE_SHARPNESS_PERCENTILE)
        sharp_candidates = [candidate for candidate in distinct_candidates if candidate.sharpness >= min_sharpness]
        return [candidate.image for candidate in _remove_duplicates(sharp_candidates, self._count)]


def _remove_duplicates(candidates: list[_Candidate], max_count: int) -> list[_Candidate]:
    """Return at most `max_count` distinct `candidates`."""
    remaining = candidates.copy()
    _prune_candidates(remaining, [candidate.thumbnail for candidate in candidates], max_count, _MAX_DUPLICATE_DISTANCE)
    return remaining


def _prune_candidates(
    candidates: list[_Candidate], thumbnails: list[np.ndarray], max_count: int, min_distance: float
) -> list[tuple[_Candidate, _Candidate]]:
    """Delete the blurrier of the closest two `candidates`, until at most `max_count` remain, `min_distance` apart.

    `thumbnails` has one vector for each candidate. Return each deleted candidate, with the one that it was closest to.
    """
    vectors = np.array(thumbnails)
    products = np.einsum("ad,bd->ab", vectors, vectors)  # Not `@`, whose BLAS threads would busy-wait.
    distances = (products.diagonal()[:, None] + products.diagonal()) / 2 - products
    np.fill_diagonal(distances, np.inf)
    deleted_pairs = []
    while len(candidates) > max_count or distances.min() <= min_distance:
        closest_pair = divmod(int(distances.argmin()), len(candidates))
        blurrier, sharper = sorted(closest_pair, key=lambda index: candidates[index].sharpness)
        deleted_pairs.append((candidates[blurrier], candidates[sharper]))
        del candidates[blurrier]
        distances = np.delete(np.delete(distances, blurrier, 0), blurrier, 1)
    return deleted_pairs
