"""Background subtraction for a fixed camera, without a model: finds the images that show a scene but no object.

Images are compared by their gradients, so that a change of exposure or a soft shadow does not count as an object.
"""

import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np

from tclds_rt.images.frames import Pixels, cv2, resize

_ANALYSIS_SIZE = (128, 96)
_SIGNATURE_SIZE = 8
_NEAREST_BACKGROUND_COUNT = 3  # Bounds the comparisons for each image, whatever the number of backgrounds.
_BORDER_WIDTH = 6  # Pixels. Exposure and position are matched mainly there, where an object is least likely.
_MAX_SHIFT = 4  # Pixels of camera vibration.
_MAX_LEVEL = 255
_SATURATED_LEVEL = 250
_MAX_BLACK_FRACTION = 0.2  # Of the mean level. Neither black nor saturated pixels reveal the gain.
_MIN_USABLE_FRACTION = 0.1
_MIN_INLIER_FRACTION = 0.25
_EXPOSURE_SAMPLING_STEP = 5
_OFFSETS = np.array([0, -0.15, 0.15, -0.3, 0.3], np.float32)  # Changes of the black level, relative to the mean level.
_MAX_GAIN = 3.0
_MAX_COLOR_CAST = 1.25  # The ratio between the gains of two channels.
_SOBEL_SCALE = 1 / 8  # Gives gradients in levels per pixel.
# A gradient is significant above a fraction of the mean level, and above a multiple of the noise.
_MIN_RELATIVE_GRADIENT = 0.03
_NOISE_PERCENTILE = 25
_NOISE_MULTIPLE = 3.0
_MAX_NOISE_GRADIENT = 7.0  # Above this, a uniform difference is a texture.
_EDGE_TOLERANCE = 0.6  # The fraction by which vibration, focus and compression may change an existing edge.
_MAX_RELATIVE_SHADING = 0.25  # A larger change of level, relative to the mean, is not a shadow.
# Areas are fractions of the image.
_MIN_OBJECT_AREA = 0.003
_MAX_OBJECT_AREA = 0.75  # With less in common, two images may show different scenes.
_MIN_DETAILED_AREA = 0.01
_MAX_CONTOUR_RATIO = 0.75  # Of an empty image's contour contrast to that of the other images.
_TYPICAL_AREA_QUANTILE = 0.75
_MIN_VISIBLE_FRACTION = 0.3  # Of the typical area. With less, the object is entering or leaving.
_CONTOUR_WINDOW = (7, 7)  # Averages out the texture on each side of a contour.
_KERNEL = np.ones((3, 3), np.uint8)


class _Difference(NamedTuple):
    area: float
    """The fraction of the image that differs from the reference."""
    contour_contrast: float
    """The image's total contrast across the contour of that area."""
    reference_contour_contrast: float


class SceneImage:
    """A downscaled copy of the image `rgb`, for background subtraction."""

    def __init__(self, rgb: Pixels) -> None:
        self._pixels = resize(rgb, *_ANALYSIS_SIZE)

    def compute_signature(self) -> np.ndarray:
        """Return a coarse descriptor that does not depend on the exposure."""
        signature = resize(self._pixels, _SIGNATURE_SIZE).ravel().astype(np.float32) + 1
        return signature / signature.mean()

    def measure_detailed_area(self) -> float:
        """Return the fraction of the image that has edges or texture."""
        pixels = self._pixels.astype(np.float32)
        magnitude = _compute_gradient_magnitude(pixels)
        return float((magnitude > _compute_gradient_threshold(magnitude, pixels)).mean())

    def subtract(self, reference: "SceneImage") -> _Difference:
        """Return the difference from `reference`, after matching its exposure and position to this image's."""
        transform = _estimate_translation(self._pixels, reference._pixels)
        gains, offset = _estimate_exposure_change(self._pixels, _translate_image(reference._pixels, transform))
        max_level = min(_MAX_LEVEL * gains.min() + offset, _MAX_LEVEL)  # Above it, either image may be saturated.
        pixels = np.minimum(self._pixels, max_level, dtype=np.float32)
        reference_pixels = np.minimum(reference._pixels * gains + offset, max_level, dtype=np.float32)
        reference_pixels = cv2.warpAffine(  # The margin that the reference does not cover counts as unchanged.
            reference_pixels, transform, _ANALYSIS_SIZE, pixels.copy(), borderMode=cv2.BORDER_TRANSPARENT
        )
        mask = _segment_changes(pixels, reference_pixels)
        return _Difference(
            float(mask.mean()),
            _measure_contour_contrast(pixels, mask),
            _measure_contour_contrast(reference_pixels, mask),
        )


class BackgroundIndex:
    """The `images` that are known to show no object."""

    def __init__(self, images: Iterable[Pixels]) -> None:
        self._images = list(map(SceneImage, images))
        self._signatures = np.array([image.compute_signature() for image in self._images])

    def find_match(self, image: SceneImage) -> SceneImage | None:
        """Return the background from which `image` differs only in exposure and noise, or None."""
        if not self._images:
            return None
        distances = np.abs(self._signatures - image.compute_signature()).sum(-1)
        nearest = (self._images[index] for index in distances.argsort()[:_NEAREST_BACKGROUND_COUNT])
        return next((background for background in nearest if image.subtract(background).area < _MIN_OBJECT_AREA), None)


def are_all_plain(images: Sequence[SceneImage]) -> bool:
    """Return whether none of `images` has edges or texture."""
    return all(image.measure_detailed_area() < _MIN_OBJECT_AREA for image in images)


def find_plain_images(images: Sequence[SceneImage]) -> np.ndarray:
    """Return a mask of the `images` that have neither edges nor texture, provided that another one has."""
    areas = np.array([image.measure_detailed_area() for image in images])
    return (areas < _MIN_OBJECT_AREA) & (areas.max() > _MIN_DETAILED_AREA)


def find_empty_images(images: Sequence[SceneImage], weights: Sequence[int], background: SceneImage) -> np.ndarray:
    """Return a mask of the `images` that show the empty scene `background`, with at most a small part of the object.

    `weights` has the number of frames that each image represents.
    """
    return _find_small_areas(np.array([image.subtract(background).area for image in images]), weights)


def infer_empty_images(images: Sequence[SceneImage], weights: Sequence[int], views: Iterable[SceneImage]) -> np.ndarray:
    """Return the mask of `find_empty_images` for the emptiest of `views`, or an all-false one if none appears empty.

    The contour of a difference between two images is an edge in the one that has the object, and not in the other.
    """
    is_empty = np.zeros(len(images), bool)
    lowest_ratio = _MAX_CONTOUR_RATIO
    for view in views:
        differences = np.array([image.subtract(view) for image in images])
        areas = differences[:, 0]
        _, contrast, view_contrast = differences[_is_object_sized(areas)].sum(0)
        if view_contrast < lowest_ratio * contrast:
            lowest_ratio = view_contrast / contrast
            is_empty = _find_small_areas(areas, weights)
    return is_empty


def _is_object_sized(areas: np.ndarray) -> np.ndarray:
    return (areas >= _MIN_OBJECT_AREA) & (areas <= _MAX_OBJECT_AREA)


def _find_small_areas(areas: np.ndarray, weights: Sequence[int]) -> np.ndarray:
    """Return a mask of the `areas` that are far below the object's typical area, with each counted `weights` times."""
    frame_areas = np.repeat(areas, np.multiply(weights, _is_object_sized(areas)))
    typical_area = np.quantile(frame_areas, _TYPICAL_AREA_QUANTILE) if len(frame_areas) else 0
    return areas < max(_MIN_VISIBLE_FRACTION * typical_area, _MIN_OBJECT_AREA)


def _segment_changes(pixels: np.ndarray, reference_pixels: np.ndarray) -> np.ndarray:
    """Return a mask of 0 and 1 of the regions in which `pixels` differs from `reference_pixels`."""
    residual = pixels - reference_pixels
    magnitude, reference_magnitude, change = map(_compute_gradient_magnitude, (pixels, reference_pixels, residual))
    tolerance = _EDGE_TOLERANCE * cv2.dilate(np.minimum(magnitude, reference_magnitude), _KERNEL)
    threshold = _compute_gradient_threshold(change, pixels) + tolerance
    level_threshold = _MAX_RELATIVE_SHADING * pixels.mean() + 2 * threshold
    return _fill_regions((change > threshold) | (_compute_rms(residual**2) > level_threshold))


def _measure_contour_contrast(pixels: np.ndarray, mask: np.ndarray) -> float:
    """Return the sum, along the contour of `mask`, of the difference between the mean colors inside and outside it."""
    interior = cv2.erode(mask, _KERNEL)  # The gradients that gave `mask` extend a pixel beyond the object.
    sums_and_counts = []
    is_contour = mask > interior
    for region in (interior, 1 - mask):
        counts = cv2.boxFilter(region, -1, _CONTOUR_WINDOW, normalize=False)
        sums = cv2.boxFilter(cv2.copyTo(pixels, region), -1, _CONTOUR_WINDOW, normalize=False)
        sums_and_counts.append((sums, counts))
        is_contour &= counts > 0
    inside, outside = (sums[is_contour] / counts[is_contour, None] for sums, counts in sums_and_counts)
    return float(np.linalg.norm(inside - outside, axis=-1).sum())


def _estimate_exposure_change(pixels: Pixels, reference_pixels: Pixels) -> tuple[np.ndarray, float]:
    """Return the gain of each channel, and the offset, that bring `reference_pixels` to the exposure of `pixels`."""
    step = _EXPOSURE_SAMPLING_STEP
    colors, reference_colors = (
        np.concatenate([_get_border(image)[::step], image[::step, ::step].reshape(-1, 3)], dtype=np.float32)
        for image in (pixels, reference_pixels)
    )
    is_usable = np.maximum(colors, reference_colors).max(-1) < _SATURATED_LEVEL
    is_usable &= reference_colors.mean(-1) > _MAX_BLACK_FRACTION * reference_colors.mean()
    if is_usable.mean() > _MIN_USABLE_FRACTION:
        colors = colors[is_usable]
        reference_colors = reference_colors[is_usable]
    fits = []
    for offset in _OFFSETS * colors.mean():
        ratios = np.maximum(colors - offset + 1, 1) / (reference_colors + 1)
        gains = np.median(ratios[_find_densest_values(np.log(ratios.sum(-1)))], 0)
        gain = np.clip(np.median(gains), 1 / _MAX_GAIN, _MAX_GAIN)
        fits.append((np.clip(gains, gain / _MAX_COLOR_CAST, gain * _MAX_COLOR_CAST), float(offset)))
    return min(fits, key=lambda fit: np.sqrt(np.abs(reference_colors * fit[0] + fit[1] - colors)).mean())


def _find_densest_values(values: np.ndarray) -> np.ndarray:
    """Return the indices of the `values` around their mode, which unlike a median tolerates a majority of outliers."""
    order = values.argsort()
    count = math.ceil(_MIN_INLIER_FRACTION * len(values))
    start = (values[order[count:]] - values[order[:-count]]).argmin()
    return order[start : start + count]


def _estimate_translation(pixels: Pixels, reference_pixels: Pixels) -> np.ndarray:
    """Return the affine transform (2, 3) from `reference_pixels` to `pixels` that camera vibration explains."""
    grays = (cv2.cvtColor(image, cv2.COLOR_RGB2GRAY).astype(np.float32) for image in (reference_pixels, pixels))
    (x, y), _ = cv2.phaseCorrelate(next(grays), next(grays), cv2.createHanningWindow(_ANALYSIS_SIZE, cv2.CV_32F))
    identity = np.eye(2, 3)
    if not math.hypot(x, y) <= _MAX_SHIFT:
        return identity
    border = _get_border(pixels, _MAX_SHIFT)

    def correlate_borders(transform: np.ndarray) -> float:
        reference_border = _get_border(_translate_image(reference_pixels, transform), _MAX_SHIFT)
        return cv2.matchTemplate(border, reference_border, cv2.TM_CCOEFF_NORMED).item()

    # The object may have moved instead of the camera, and then the border matches better without the translation.
    return max(identity, np.array([[1, 0, x], [0, 1, y]]), key=correlate_borders)


def _translate_image(pixels: Pixels, transform: np.ndarray) -> Pixels:
    return cv2.warpAffine(pixels, transform, _ANALYSIS_SIZE, borderMode=cv2.BORDER_REPLICATE)


def _get_border(pixels: np.ndarray, margin: int = 0) -> np.ndarray:
    """Return the colors (count, 3) along the border of `pixels`, without the outermost `margin` rows and columns."""
    pixels = pixels[margin : pixels.shape[0] - margin, margin : pixels.shape[1] - margin]
    strips = (pixels[:_BORDER_WIDTH], pixels[-_BORDER_WIDTH:], pixels[:, :_BORDER_WIDTH], pixels[:, -_BORDER_WIDTH:])
    return np.concatenate([strip.reshape(-1, 3) for strip in strips])


def _compute_gradient_magnitude(pixels: np.ndarray) -> np.ndarray:
    horizontal = cv2.Sobel(pixels, cv2.CV_32F, 1, 0, scale=_SOBEL_SCALE)
    vertical = cv2.Sobel(pixels, cv2.CV_32F, 0, 1, scale=_SOBEL_SCALE)
    return _compute_rms(horizontal**2 + vertical**2)


def _compute_rms(squares: np.ndarray) -> np.ndarray:
    """Return the root of the mean of `squares` over its three channels."""
    return np.sqrt(cv2.transform(squares, np.full((1, 3), 1 / 3)))


def _compute_gradient_threshold(magnitude: np.ndarray, pixels: np.ndarray) -> float:
    """Return the value above which `magnitude` is significant, given its noise and the brightness of `pixels`."""
    noise = min(_NOISE_MULTIPLE * float(np.percentile(magnitude, _NOISE_PERCENTILE)), _MAX_NOISE_GRADIENT)
    return max(noise, _MIN_RELATIVE_GRADIENT * float(pixels.mean()))


def _fill_regions(is_changed: np.ndarray) -> np.ndarray:
    """Return `is_changed` as a mask of 0 and 1, with its gaps and holes filled and without its isolated pixels."""
    mask = cv2.morphologyEx(is_changed.astype(np.uint8), cv2.MORPH_CLOSE, _KERNEL)
    contours, _ = cv2.findContours(mask, cv2.RETR_EXTERNAL, cv2.CHAIN_APPROX_SIMPLE)
    regions = [contour for contour in contours if cv2.contourArea(contour) > _KERNEL.size]
    return cv2.drawContours(np.zeros_like(mask), regions, -1, (1,), cv2.FILLED)
