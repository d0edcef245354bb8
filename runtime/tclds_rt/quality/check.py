"""Cross-validates a gallery: each enrolled image is held out and classified as a query."""

from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import partial
from itertools import compress

import numpy as np

from tclds_rt.backends.base import ScoreInputs
from tclds_rt.gallery.store import Gallery
from tclds_rt.images.crops import Crops
from tclds_rt.images.foreground import BackgroundIndex, SceneImage, are_all_plain, find_plain_images
from tclds_rt.images.frames import Frame
from tclds_rt.images.jpeg import decode_jpeg
from tclds_rt.iterators import Progress, batched
from tclds_rt.recognition.origin import Origin
from tclds_rt.recognition.support import EnrolledClass, RecordReader, create_descriptor_reader, list_classes
from tclds_rt.tasks.classification.pipeline import ClassifierPipeline
from tclds_rt.tasks.classification.prototypes import NegativeClasses
from tclds_rt.tasks.classification.result import build_result
from tclds_rt.tasks.classification.zoom import predict_with_zoom

_MAX_FOLD_COUNT = 10  # A class with more images has a tenth of them held out in each fold.
_RECOMMENDED_IMAGE_COUNT = 5
_NEAR_DUPLICATE_SIMILARITY = 0.96  # The cosine above which two images count as the same view.


@dataclass(frozen=True)
class PhotoCheck:
    """The cross-validation result of one enrolled image."""

    id: int
    """The image's id in the gallery."""
    source: str
    """The file that the image was enrolled from, or an empty string."""
    looks_like: str | None
    """The predicted class when the image is held out, or None for unknown."""
    odd: bool
    """Whether the image is an outlier: it shows no object, or it did not get its own label when held out."""


@dataclass(frozen=True)
class ClassCheck:
    """The cross-validation result of one class."""

    label: str
    """The class name."""
    accuracy: float | None
    """The fraction of its images that are classified correctly when held out. None for a class with one image."""
    photos: tuple[PhotoCheck, ...]
    """The result of each image, oldest first."""
    advice: str
    """Suggestions for improving the class, or an empty string."""


@dataclass(frozen=True)
class Confusion:
    """Two classes that are confused with each other."""

    labels: tuple[str, str]
    """The two class names."""
    photos: int
    """The number of images of either class that got the other label."""


@dataclass(frozen=True)
class GalleryCheck:
    """The cross-validation result of a gallery."""

    classes: tuple[ClassCheck, ...]
    """The result of each class."""
    confusions: tuple[Confusion, ...]
    """The confused pairs of classes, most frequent first."""


def check_gallery(gallery: Gallery, pipeline: ClassifierPipeline, threshold: float, progress: Progress) -> GalleryCheck:
    """Cross-validate `gallery` with `pipeline` at `threshold`, and return the result for each class."""
    classes = list_classes(gallery)
    sources = gallery.get_image_sources()
    read_descriptors = create_descriptor_reader(gallery, pipeline.session, classes, progress)
    named_classes = [enrolled for enrolled in classes if not enrolled.is_background]
    background_ids = [image_id for enrolled in classes if enrolled.is_background for image_id in enrolled.image_ids]
    backgrounds = BackgroundIndex(decode_jpeg(gallery.get_jpeg(image_id)) for image_id in background_ids)
    empty_images = {enrolled.name: _find_empty_images(gallery, enrolled, backgrounds) for enrolled in named_classes}
    empty_ids = {image_id for image_ids, _ in empty_images.values() for image_id in image_ids}
    # As support, the empty images would make outliers of the images that do show the object.
    cleaned_classes = [
        enrolled if empty_ids.issuperset(enrolled.image_ids) else enrolled.exclude_images(empty_ids)
        for enrolled in classes
    ]
    labels = _predict_held_out_labels(gallery, pipeline, cleaned_classes, read_descriptors, threshold, progress)
    biased_names = pipeline.postprocessor.find_background_biased_classes(pipeline.head, classes, read_descriptors)
    confusion_counts = Counter(
        (min(enrolled.name, label), max(enrolled.name, label))
        for enrolled in named_classes
        for image_id in enrolled.image_ids
        if (label := labels.get(image_id)) is not None and label != enrolled.name
    )
    class_checks = []
    for enrolled in named_classes:
        is_tested = len(enrolled.image_ids) > 1
        images = [
            PhotoCheck(
                id=image_id,
                source=sources.get(image_id, ""),
                looks_like=None if image_id in empty_ids else labels.get(image_id),
                odd=image_id in empty_ids or labels.get(image_id, enrolled.name) != enrolled.name,
            )
            for image_id in sorted(enrolled.image_ids)
        ]
        accuracy = 1 - sum(image.odd for image in images) / len(images) if is_tested else None
        _, empty_advice = empty_images[enrolled.name]
        advice = empty_advice or _build_advice(images, read_descriptors(enrolled), enrolled.name in biased_names)
        class_checks.append(ClassCheck(enrolled.name, accuracy, tuple(images), advice))
    confusions = tuple(Confusion(pair, count) for pair, count in confusion_counts.most_common())
    return GalleryCheck(tuple(class_checks), confusions)


def _find_empty_images(gallery: Gallery, enrolled: EnrolledClass, backgrounds: BackgroundIndex) -> tuple[set[int], str]:
    """Return the ids of the images of `enrolled` that show no object, and the advice on them or an empty string.

    Cross-validation cannot detect them, because such images give each other their label.
    """
    images = [SceneImage(decode_jpeg(gallery.get_jpeg(image_id))) for image_id in enrolled.image_ids]
    is_empty = find_plain_images(images) | [backgrounds.find_match(image) is not None for image in images]
    if empty_ids := set(compress(enrolled.image_ids, is_empty)):
        count = f"{len(empty_ids)} of its {len(images)} images"
        return empty_ids, f"only the background and no object is visible in {count}: remove them, and enroll it again"
    if are_all_plain(images):  # The class may be a plain surface, so its images are not outliers.
        return set(), "its images show a plain surface and no object: unless that is intended, enroll it again"
    return set(), ""


def _predict_held_out_labels(
    gallery: Gallery,
    pipeline: ClassifierPipeline,
    classes: list[EnrolledClass],
    read_descriptors: RecordReader,
    threshold: float,
    progress: Progress,
) -> dict[int, str | None]:
    """Return, by image id, the label that `classify` gives each image in `classes` when it is held out."""
    labels: dict[int, str | None] = {}
    head = pipeline.head
    class_names = [enrolled.name for enrolled in classes if not enrolled.is_background]
    testable_classes = [enrolled for enrolled in classes if len(enrolled.image_ids) > 1]
    fold_count = min(max((len(enrolled.image_ids) for enrolled in testable_classes), default=0), _MAX_FOLD_COUNT)
    for fold in progress(range(fold_count), "Checking", fold_count):
        held_out_ids = {image_id for enrolled in testable_classes for image_id in enrolled.image_ids[fold::fold_count]}
        support_classes = [enrolled.exclude_images(held_out_ids) for enrolled in classes]
        support = ((read_descriptors(enrolled), enrolled.is_background) for enrolled in support_classes)
        contrast = NegativeClasses.from_classes(support_classes).compute_contrast(head, read_descriptors)
        score_inputs = head.build_score_inputs([head.select_support(support, contrast)])
        frames = (Frame(decode_jpeg(gallery.get_jpeg(image_id)), "rgb") for image_id in held_out_ids)
        infer = partial(_score_crops, pipeline, score_inputs)
        predictions = predict_with_zoom(pipeline.session, pipeline.postprocessor, frames, len(class_names), infer)
        for image_id, prediction in zip(held_out_ids, predictions, strict=True):
            labels[image_id] = build_result(prediction, class_names, threshold, Origin()).label
    return labels


def _score_crops(
    pipeline: ClassifierPipeline, score_inputs: ScoreInputs, inputs: Iterable[Crops]
) -> Iterator[np.ndarray]:
    """Score `inputs` against `score_inputs` on the CPU, so that the back end keeps its prototypes for other threads."""
    session = pipeline.session
    for batch in batched(map(session.preprocessor.prepare_on_host, inputs), session.batch_size):
        yield pipeline.head.score_descriptors(session.extract_descriptors(batch), score_inputs.to_graph_inputs())


def _build_advice(images: list[PhotoCheck], descriptors: np.ndarray, is_background_biased: bool) -> str:
    advice = []
    outliers = [image for image in images if image.odd]
    global_descriptors = descriptors[:, 0].astype(np.float32)
    if len(images) > 1 and (global_descriptors @ global_descriptors.T).min() > _NEAR_DUPLICATE_SIMILARITY:
        advice.append("its images are nearly identical: add other angles, distances and backgrounds")
    elif len(images) < _RECOMMENDED_IMAGE_COUNT:
        advice.append(f"add {_RECOMMENDED_IMAGE_COUNT - len(images)} more, from other angles")
    if is_background_biased:
        advice.append("no other class has its background, which may bias it: vary it, or enroll the empty view")
    if confused_labels := Counter(image.looks_like for image in outliers if image.looks_like is not None):
        advice.append(f"add close-ups of what distinguishes it from {confused_labels.most_common(1)[0][0]}")
    if outliers:
        advice.append("remove each outlier if it is mislabeled, or add a similar image if it is correct")
    return "; ".join(advice)
