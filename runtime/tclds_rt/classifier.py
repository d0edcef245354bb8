"""The library's entry point. Its docstrings are the source of docs/reference.md."""

import itertools
import logging
import numbers
import os
import weakref
from collections.abc import Callable, Generator, Iterable, Mapping
from functools import partial
from typing import Any, TypeAlias, TypeVar

import numpy as np
from PIL import Image

from tclds_rt.backends.factory import BackendOptions
from tclds_rt.errors import TcldsError
from tclds_rt.gallery.names import BACKGROUND, validate_class_name
from tclds_rt.gallery.store import AddedImages, Gallery, check_gallery_limits
from tclds_rt.images.boxes import Boxed, Corners, crop_to_box
from tclds_rt.images.frames import ChannelOrder, Frame, Pixels
from tclds_rt.images.jpeg import decode_jpeg
from tclds_rt.images.reading import ImageLike, load_frame, load_full_frame
from tclds_rt.iterators import Progress, map_with_prefetch
from tclds_rt.live.stream import Observation, StreamProcessor
from tclds_rt.live.tracks import Tracks
from tclds_rt.quality.check import GalleryCheck, check_gallery
from tclds_rt.recognition.enrollment import ImageReducer, collect_new_images, count_distinct_images, embed_new_images
from tclds_rt.recognition.origin import Origin
from tclds_rt.recognition.task import DEFAULT_THRESHOLD, Predictor, Task, parse_task
from tclds_rt.tasks.classification.result import Result
from tclds_rt.tasks.detection.result import Detections
from tclds_rt.tasks.engine import TaskEngine
from tclds_rt.video.groups import Sources

Images: TypeAlias = ImageLike | Iterable[ImageLike]
Examples: TypeAlias = ImageLike | Boxed | Iterable[ImageLike | Boxed]
Value = TypeVar("Value")
_MAX_DECODING_THREADS = 8
_BATCHES_PER_LOCK = 16  # `classify_batch` then releases the lock for other threads.

log = logging.getLogger(__name__)


class Classifier:
    """Classifies and detects the classes in a gallery. Any number of threads may share one instance.

    An image is a path, a PIL image or a numpy array. A box is left, top, right and bottom, either in pixels or in
    normalized coordinates.

    Args:
        gallery: The path of the gallery file, which is created on first use. The default is `$TCLDS_GALLERY`, or a file
            in the user's data directory.
        model: A pretrained model ("small", "base" or "fast") or a bundle directory. The default is `$TCLDS_MODEL`, or
            the model that enrolled the gallery.
        threshold: The confidence, from 0 to 1, that a label requires. The default is the stored threshold, or 0.5.
        backend: "tensorrt", "cuda" or "cpu". "auto" selects the first of them that works.
        device: The index of the GPU.
        precision: "int8", "fp16" or "fp32". The default is the model's, or a higher one if that fails the self-check.
        threads: The maximum number of threads for inference and decoding. The default is one for each core.
        build_engines: Whether to build a TensorRT engine that is missing.
        warm_up: The tasks to warm up now, such as `["classify", "find"]`. True means "classify", and False means none.
        quick_start: Whether to cache even a small gallery's prototypes, so that the next start is faster. It changes
            no result.
        progress: A function `(items, description, total)` that yields the items of a long operation, as a progress bar
            does. Another thread may call it.
    """

    def __init__(
        self,
        gallery: str | os.PathLike[str] | None = None,
        model: str | os.PathLike[str] | None = None,
        *,
        threshold: float | None = None,
        backend: str = "auto",
        device: int = 0,
        precision: str | None = None,
        threads: int | None = None,
        build_engines: bool = True,
        warm_up: bool | str | Iterable[str] = True,
        quick_start: bool = False,
        progress: Progress | None = None,
    ) -> None:
        self.threshold = threshold
        warm_up_tasks = _parse_warm_up(warm_up)
        threads = _to_python_int(threads)
        options = BackendOptions(backend, _to_python_int(device), precision, threads, build_engines)
        self._threads = min(threads or os.cpu_count() or 1, _MAX_DECODING_THREADS)
        self._progress: Progress = progress or (lambda items, description, total: items)
        self._engine = TaskEngine(gallery, model, options, self._threads, self._progress, quick_start)
        self._engine.start()
        weakref.finalize(self, self._engine.close)  # Also runs at exit, before the CUDA driver shuts down.
        for task in warm_up_tasks:
            self.warm_up(task)

    @property
    def backend(self) -> str:
        """The back end in use: "tensorrt", "cuda" or "cpu"."""
        return self._engine.session.backend.name

    @property
    def precision(self) -> str:
        """The precision in use: "int8", "fp16" or "fp32"."""
        return self._engine.session.backend.precision

    @property
    def summary(self) -> str:
        """The back end, its device and its precision, as text for a log."""
        return self._engine.session.summary

    @property
    def batch_size(self) -> int:
        """The number of images that the back end classifies at a time."""
        return self._engine.classification.batch_size

    @property
    def threads(self) -> int:
        """The number of threads that decode files."""
        return self._threads

    @property
    def least_side(self) -> int:
        """The width and height, in pixels, above which `classify` uses no more of a frame's detail."""
        return self._engine.classification.min_frame_size

    @property
    def threshold(self) -> float | None:
        """The confidence that a label requires. None means the stored threshold, or 0.5. It can be set at any time."""
        return self._threshold

    @threshold.setter
    def threshold(self, value: float | None) -> None:
        self._threshold = _validate_threshold(value)

    @property
    def kept_thresholds(self) -> dict[str, float]:
        """The gallery's stored thresholds for this model, keyed by "classify" or "find"."""
        return self._gallery.get_thresholds(self._engine.manifest.fingerprint)

    @property
    def origin(self) -> Origin:
        """The identifiers of the model and of the gallery file's current contents."""
        return self._engine.read_state().origin

    @property
    def classes(self) -> dict[str, int]:
        """The number of images in each class, keyed by class name."""
        return {name: count for name, count in self._gallery.count_images().items() if name != BACKGROUND}

    @property
    def photo_ids(self) -> dict[str, list[int]]:
        """The ids of each class's images, oldest first, keyed by class name."""
        return {name: ids for name, ids in self._gallery.get_image_ids().items() if name != BACKGROUND}

    @property
    def background_ids(self) -> list[int]:
        """The ids of the background images, oldest first."""
        return self._gallery.get_image_ids().get(BACKGROUND, [])

    def enroll(self, name: str, images: Examples, order: ChannelOrder = "bgr", *, box: Corners | None = None) -> int:
        """Add images to a new or existing class. If one image is unreadable, none is added.

        Args:
            name: The class name.
            images: One image or several. `Boxed(image, box)` gives an image its own box.
            order: The channel order of arrays, "bgr" or "rgb".
            box: The object's box in each image. The gallery then also stores a margin around the box, for `find`.
                Without a box, each image is a close-up of the object.

        Returns:
            The number of images that the class did not already have.
        """
        return self.enroll_classes({validate_class_name(name): images}, order, box=box)[name]

    def enroll_classes(
        self, classes: Mapping[str, Examples], order: ChannelOrder = "bgr", *, box: Corners | None = None
    ) -> dict[str, int]:
        """Enroll several classes in one transaction.

        Args:
            classes: The images of each class, keyed by class name.
            order: The channel order of arrays, "bgr" or "rgb".
            box: The object's box in each image, as for `enroll`.

        Returns:
            The number of new images in each class, with the keys of `classes`.
        """
        self._check_class_count(classes)
        return {name: len(added.ids) for name, added in self._enroll_images(classes, order, box).items()}

    def enroll_background(self, images: Images, order: ChannelOrder = "bgr", *, box: Corners | None = None) -> int:
        """Add images of the empty scene. Their content is ignored in every class, and a frame like them gets no label.

        Args:
            images: One image or several.
            order: The channel order of arrays, "bgr" or "rgb".
            box: The part of each image to use. The default is the full image.

        Returns:
            The number of new background images.
        """
        return len(self.add_images(None, images, order, box=box).ids)

    def add_images(
        self,
        name: str | None,
        images: Examples,
        order: ChannelOrder = "bgr",
        *,
        box: Corners | None = None,
        anchor_id: int | None = None,
    ) -> AddedImages:
        """Enroll images as `enroll` does, and return their ids. They join the class even if it is renamed meanwhile.

        Args:
            name: The class name, or None for the background.
            images: One image or several. `Boxed(image, box)` gives an image its own box.
            order: The channel order of arrays, "bgr" or "rgb".
            box: The object's box in each image, as for `enroll`.
            anchor_id: The id of an enrolled image. If that image exists, its class is used instead of `name`.

        Returns:
            The new images' `ids`, the `label` of the class that received them, and that class's `image_count`.
        """
        label = BACKGROUND
        anchor_ids = {}
        if name is not None:
            validate_class_name(name)
            anchor_label = self._gallery.get_image_class(_to_python_int(anchor_id))
            label = anchor_label or self._gallery.create_name_resolver().resolve_name(name)
            self._check_class_count([label])
            if image_ids := self._gallery.get_image_ids().get(label):
                anchor_ids[label] = image_ids[0]
        return self._enroll_images({label: images}, order, box, anchor_ids)[label]

    def classify(self, image: ImageLike, order: ChannelOrder = "bgr", *, box: Corners | None = None) -> Result:
        """Classify one image.

        Args:
            image: The image to classify.
            order: The channel order of an array, "bgr" or "rgb".
            box: The part of the image to classify. The default is the full image.

        Returns:
            The label, its confidence and the top candidates. The result's `box` refers to the full image.
        """
        return self._predict_image(Task.CLASSIFY, image, order, box)

    def classify_batch(self, images: Images, order: ChannelOrder = "bgr") -> list[Result]:
        """Classify many images in batches that fill a GPU.

        Args:
            images: Any iterable of images. A list of paths is decoded on other threads.
            order: The channel order of arrays, "bgr" or "rgb".

        Returns:
            One result for each image, in order.
        """
        self._engine.session.lock.require_open()
        may_reuse_buffer = not isinstance(images, list | tuple)  # A camera's iterator may refill one array.

        def load(image: ImageLike) -> Frame:
            frame = load_frame(image, self.least_side, order)
            return frame._replace(pixels=frame.pixels.copy()) if may_reuse_buffer else frame

        frames = iter(self._map_images(load, images))
        chunk_size = _BATCHES_PER_LOCK * self.batch_size
        results = []
        for first_frame in frames:
            chunk = itertools.chain([first_frame], itertools.islice(frames, chunk_size - 1))
            results += self._engine.predict(Task.CLASSIFY, chunk, self._threshold)
        return results

    def classify_boxes(self, image: ImageLike, boxes: Iterable[Corners], order: ChannelOrder = "bgr") -> list[Result]:
        """Classify several parts of one image as a batch, such as the boxes of another detector.

        Args:
            image: The image that the boxes refer to.
            boxes: A list of boxes, or an array (N, 4).
            order: The channel order of an array, "bgr" or "rgb".

        Returns:
            One result for each box, in order.
        """
        frame = load_full_frame(image, order)
        crops = [crop_to_box(frame, box) for box in boxes]
        results = self.classify_batch([crop for crop, _ in crops])
        return [result.to_full_frame(roi) for result, (_, roi) in zip(results, crops, strict=True)]

    def find(self, image: ImageLike, order: ChannelOrder = "bgr", *, box: Corners | None = None) -> Detections:
        """Detect the enrolled objects in a scene. The first call loads the detector and prepares its prototypes.

        Args:
            image: The scene to search.
            order: The channel order of an array, "bgr" or "rgb".
            box: The part of the image to search. The default is the full image.

        Returns:
            The detections, most confident first. Their boxes refer to the full image.
        """
        return self._predict_image(Task.FIND, image, order, box)

    def watch(
        self, source: Sources, *, roi: Corners | None = None, smooth: bool = True
    ) -> Generator[Observation[Result], None, None]:
        """Classify a camera's newest frame repeatedly, or every frame of a video.

        Args:
            source: A source that `Camera` accepts, a `Camera`, which is left open, or a list of these.
            roi: The box to classify in each frame. The default is the full frame.
            smooth: Whether to stabilize the label across frames.

        Returns:
            A generator of observations, each with a `Result`.
        """
        return StreamProcessor(self.get_predictor(Task.CLASSIFY), roi, smooth=smooth).process_sources(source)

    def track(
        self, source: Sources, *, roi: Corners | None = None, line: Iterable[float] | None = None
    ) -> Generator[Observation[Tracks], None, None]:
        """Detect objects in a stream, and give each a persistent id. This requires the `track` extra.

        Args:
            source: The cameras or videos, as for `watch`.
            roi: The box to search in each frame. The default is the full frame.
            line: The x1, y1, x2 and y2 of a line whose crossings are counted, in pixels or in normalized coordinates
                of the full frame.

        Returns:
            A generator of observations, each with the frame's tracks.
        """
        return StreamProcessor(self.get_predictor(Task.FIND), roi, track=True, line=line).process_sources(source)

    def warm_up(self, task: str = "classify") -> None:
        """Load a task's networks and prototypes, and run one blank frame, so that its first real frame is not slow.

        Args:
            task: "classify" or "find".
        """
        self._engine.warm_up(parse_task(task))

    def get_predictor(self, task: str) -> Predictor[Any]:
        """Select a task by name, for code that treats all tasks alike.

        Args:
            task: "classify" or "find".

        Returns:
            The task's functions and input sizes, bound to this classifier.
        """
        task = parse_task(task)
        pipeline = self._engine.pipelines[task]
        return Predictor(
            partial(self._predict_images, task),
            partial(self.state, task),
            pipeline.empty_result,
            pipeline.batch_size,
            pipeline.min_frame_size,
        )

    def state(self, job: str = "classify") -> object:
        """Get a key for your own cache of results. Unlike `origin`, it is fast enough to call on every frame.

        Args:
            job: The task whose results are cached, "classify" or "find".

        Returns:
            A value that stays equal for as long as the same image would get the same result.
        """
        return self._engine.get_cached_state(parse_task(job)).origin, self._threshold

    def check(self) -> GalleryCheck:
        """Cross-validate the gallery, as `tclds-rt check` does.

        Returns:
            Each class's accuracy, outlier images and advice, and the pairs of classes that are confused.
        """
        threshold = self._threshold
        if threshold is None:
            threshold = self.kept_thresholds.get(Task.CLASSIFY, DEFAULT_THRESHOLD)
        return check_gallery(self._gallery, self._engine.classification, threshold, self._progress)

    def keep_threshold(self, value: float | None, job: str = "classify") -> None:
        """Store a threshold in the gallery. It applies to every classifier that has this model and sets no threshold.

        Args:
            value: The threshold, from 0 to 1. None erases the stored one.
            job: The task that it applies to, "classify" or "find".
        """
        task = parse_task(job)
        with self._engine.modify_gallery() as gallery:
            gallery.store_threshold(self._engine.manifest.fingerprint, task.value, _validate_threshold(value))

    def photo(self, id: int) -> Pixels:
        """Read the gallery's reduced copy of an image.

        Args:
            id: An id from `photo_ids` or `background_ids`. Any other id is an error.

        Returns:
            An RGB array (height, width, 3).
        """
        return decode_jpeg(self._gallery.get_jpeg(id))

    def photo_context(self, id: int) -> Pixels | None:
        """Read the pixels that the gallery stores around an enrolled box. With `photo`, that is all it stores.

        Args:
            id: An id from `photo_ids` or `background_ids`. Any other id is an error.

        Returns:
            An RGB array (height, width, 3) of the box and its margin, or None for an image enrolled without a box.
        """
        self._gallery.get_jpeg(id)  # Raises for an id that does not exist.
        context = self._gallery.get_context(int(id))
        return decode_jpeg(context.jpeg) if context else None

    def selection(self, photo_id: int) -> np.ndarray:
        """Show which part of an enrolled image was selected as the object.

        Args:
            photo_id: An id from `photo_ids` or `background_ids`.

        Returns:
            A small 2-D map from 0 to 1 that covers the image. It is all 0 for a background image.
        """
        return self._engine.classification.compute_selection_map(self._gallery, photo_id)

    def remove(self, name: str) -> None:
        """Erase a class and its images. Its boxes are also erased from the margins of other boxes in the same frames.

        Args:
            name: The class name.
        """
        with self._engine.modify_gallery() as gallery:
            gallery.remove_class(validate_class_name(name))

    def remove_photo(self, id: int) -> None:
        """Erase an image, and its class if no other image remains.

        Args:
            id: An id from `photo_ids` or `background_ids`. Any other id is an error.
        """
        with self._engine.modify_gallery() as gallery:
            gallery.remove_image(id)

    def remove_background(self) -> None:
        """Erase all background images."""
        with self._engine.modify_gallery() as gallery:
            gallery.remove_class(BACKGROUND)

    def rename(self, old: str, new: str) -> None:
        """Rename a class. Two classes are never merged.

        Args:
            old: The current name.
            new: A name that no other class has.
        """
        with self._engine.modify_gallery() as gallery:
            gallery.rename_class(old, new)

    def close(self) -> None:
        """Free the model and the gallery. The end of a `with` block and the program's exit also do this."""
        self._engine.close()

    def __enter__(self) -> "Classifier":
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    @property
    def _gallery(self) -> Gallery:
        return self._engine.gallery

    def _predict_image(self, task: Task, image: ImageLike, order: ChannelOrder, box: Corners | None) -> Any:
        if box is None:
            return self._predict_images(task, [image], order)[0]
        self._engine.session.lock.require_open()
        crop, roi = crop_to_box(load_full_frame(image, order), box)
        return self._predict_images(task, [crop])[0].to_full_frame(roi)

    def _predict_images(self, task: Task, images: list[ImageLike], order: ChannelOrder = "bgr") -> list[Any]:
        self._engine.session.lock.require_open()  # Before decoding, whose imports a fork may have left locked.
        min_size = self._engine.pipelines[task].min_frame_size
        return self._engine.predict(task, [load_frame(image, min_size, order) for image in images], self._threshold)

    def _check_class_count(self, new_names: Iterable[str]) -> None:
        names = map(self._gallery.create_name_resolver().resolve_name, map(validate_class_name, new_names))
        check_gallery_limits(dict.fromkeys([*self.classes, *names], 0))

    def _enroll_images(
        self,
        classes: Mapping[str, Examples],
        order: ChannelOrder,
        box: Corners | None,
        anchor_ids: Mapping[str, int] | None = None,
    ) -> dict[str, AddedImages]:
        resolver = self._gallery.create_name_resolver()
        enrolled_digests = self._gallery.get_digests()
        for name, images in classes.items():
            if isinstance(images, list | tuple):
                check_gallery_limits({name: count_distinct_images(images)})  # Before any image is decoded.
        new_images = {}
        for name, images in self._progress(classes.items(), "Reading", len(classes)):
            reducer = ImageReducer(order, box, has_stable_images=isinstance(images, list | tuple))
            enrolled = enrolled_digests.get(resolver.resolve_name(name), {})
            new_images[name] = collect_new_images(name, self._map_images(reducer.reduce_image, images), enrolled)
        embedded = embed_new_images(self._engine.session, new_images, self._progress)
        with self._engine.modify_gallery() as gallery:
            results = gallery.add_images(
                embedded, self._engine.manifest.fingerprint, self._engine.model_name, anchor_ids
            )
        for added in results.values():
            for other_label in added.other_labels:
                labels = [repr(label) if label else "the background" for label in (added.label, other_label)]
                log.warning("An image of %s is also enrolled as %s: remove it from one of them", *labels)
        return results

    def _map_images(self, load: Callable[[Any], Value], images: Examples) -> Iterable[Value]:
        """Apply `load` to one image or to each of several. A list of paths is loaded on other threads."""
        is_single = isinstance(images, str | bytes | Image.Image | Frame) or getattr(images, "ndim", 4) != 4
        if is_single or not isinstance(images, Iterable):
            return [load(images)]
        if isinstance(images, list | tuple) and len(images) > 1 and isinstance(images[0], str | os.PathLike):
            return map_with_prefetch(load, images, self._threads, self.batch_size)
        return map(load, images)


def _parse_warm_up(warm_up: bool | str | Iterable[str]) -> list[Task]:
    if isinstance(warm_up, Iterable):
        return [parse_task(name) for name in ([warm_up] if isinstance(warm_up, str) else warm_up)]
    return [Task.CLASSIFY] if warm_up else []


def _validate_threshold(value: float | None) -> float | None:
    if value is not None and not (isinstance(value, numbers.Real) and 0 <= value <= 1):
        raise TcldsError(f"the threshold must be from 0 to 1, not {value!r}")
    return None if value is None else float(value)


def _to_python_int(value: Any) -> Any:
    """Convert a numpy integer to `int`, and return any other `value` unchanged."""
    return int(value) if isinstance(value, numbers.Integral) else value
