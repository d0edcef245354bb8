"""Runs any task on a sequence of frames, with change detection, smoothing and tracking."""

import copy
import logging
import time
from collections import deque
from collections.abc import Generator, Iterable, Iterator, Mapping, Sequence
from contextlib import closing, nullcontext
from dataclasses import dataclass, field
from typing import Any, Generic, NamedTuple, TypeVar

import numpy as np

from tclds_rt.errors import TcldsError
from tclds_rt.gallery.store import EmptyGalleryError
from tclds_rt.images.boxes import FULL_FRAME_BOX, Box, Corners, crop_to_box, validate_box
from tclds_rt.images.frames import Frame
from tclds_rt.images.reading import ImageLike, load_full_frame
from tclds_rt.live.change_detection import ChangeDetector
from tclds_rt.live.smoothing import Smoother
from tclds_rt.live.tracking import Tracker
from tclds_rt.recognition.task import Predictor
from tclds_rt.video.cameras import CapturedFrame
from tclds_rt.video.groups import CameraGroup, Sources

Output = TypeVar("Output", covariant=True)

log = logging.getLogger(__name__)


@dataclass(frozen=True, slots=True)
class Observation(Generic[Output]):
    """One frame of a stream, with its result.

    Attributes:
        result: A `Result` from `watch`, or the tracks from `track`.
        frame: The full BGR frame, even with a region of interest.
        number: The frame's index in its source, from 0. Skipped frames are counted.
        timestamp: For a camera, the `time.time()` at which the frame arrived. For a video, seconds from its start.
        source: The name of the camera or video.
    """

    result: Output
    frame: np.ndarray = field(repr=False, compare=False)
    number: int
    timestamp: float
    source: str = ""

    @property
    def age(self) -> float:
        """The seconds since a camera's frame arrived."""
        return time.time() - self.timestamp


class InferenceRequest(NamedTuple):
    """A frame that awaits its result."""

    processor: "StreamProcessor"
    crop: Frame
    """The model's input: the region of interest, or the full frame."""
    crop_box: Box | None
    """The normalized box of `crop`, or None for the full frame."""
    frame_size: tuple[int, int]
    """The width and height of the full frame."""
    timestamp: float


class StreamProcessor:
    """Runs `predictor` on one source's frames, in order. An unchanged frame reuses the previous inference.

    `roi` restricts inference to a box, and may be set between frames. `smooth` stabilizes a classifier's label.
    `track`, or a `line` to count crossings of, turns detections into tracks.
    """

    def __init__(
        self,
        predictor: Predictor[Any],
        roi: Corners | None = None,
        *,
        smooth: bool = False,
        track: bool = False,
        line: Iterable[Any] | None = None,
    ) -> None:
        self.predictor = predictor
        self._tracker = Tracker(line) if track or line is not None else None
        self._smoother = Smoother() if smooth else None
        self.roi = None if roi is None else validate_box(roi)
        self._get_state = predictor.get_state
        self._change_detector = ChangeDetector()
        self._last_result: Any = None
        self._last_state: object = None

    def process_frame(self, frame: ImageLike, timestamp: float) -> Any:
        """Return the result for the next `frame`, whose `timestamp` is in seconds."""
        return next(self.process_requests([self.create_request(frame, timestamp)]))

    def process_sources(self, sources: Sources | CameraGroup) -> Generator[Observation[Any], None, None]:
        """Yield an observation for each frame of `sources`. An empty gallery gives the predictor's `empty_result`."""
        was_empty = False
        with nullcontext(sources) if isinstance(sources, CameraGroup) else closing(CameraGroup(sources)) as group:
            processors = {name: self.clone(name) for name in group.cameras}
            for batch in group.read_batches(self.predictor.batch_size):
                pending = deque(_create_requests(batch, processors, group))
                while pending:
                    requests = [request for _, _, request in pending]
                    try:
                        results = self.process_requests(requests)
                        was_empty = False
                    except EmptyGalleryError as error:
                        if not was_empty:
                            log.warning("Everything is unknown, because %s", error)
                        was_empty = True
                        empty_result = copy.copy(self.predictor.empty_result)  # To a tracker, a new frame.
                        results = iter([requests[0].processor._filter_result(empty_result, requests[0])])
                    for result in results:
                        name, captured, _ = pending.popleft()
                        yield Observation(result, *captured, name)
                        # The caller may have changed the gallery, and the remaining frames must see that.
                        if pending and processors[pending[0][0]]._has_stale_state():
                            _reset_change_detectors(processors.values())
                            break

    def clone(self, source_name: str, is_still_image: bool = False) -> "StreamProcessor":
        """Return a new processor with these settings for `source_name`. A still image needs no change detection."""
        clone = StreamProcessor(self.predictor, self.roi, smooth=self._smoother is not None)
        clone._tracker = self._tracker and Tracker(self._tracker.line, source_name)
        if is_still_image:
            clone._get_state = None
        return clone

    def create_request(self, frame: ImageLike, timestamp: float) -> InferenceRequest:
        """Return the request for `frame`, on any thread. Raise `TcldsError` if the ROI or the line is outside it."""
        full_frame = load_full_frame(frame)
        crop, crop_box = (full_frame, None) if self.roi is None else crop_to_box(full_frame, self.roi)
        height, width = full_frame.pixels.shape[:2]
        if self._tracker and self._tracker.line:
            self._tracker.line.validate(width, height, crop_box or FULL_FRAME_BOX)
        return InferenceRequest(self, crop, crop_box, (width, height), timestamp)

    def process_requests(self, requests: Sequence[InferenceRequest]) -> Iterator[Any]:
        """Run the changed frames among `requests` as one batch now, and return an iterator of all their results.

        The requests may come from clones, each source's in order. Smoothing and tracking advance with the iterator.
        """
        try:
            needs_inference = [request.processor._needs_inference(request) for request in requests]
            crops = [request.crop for request, is_needed in zip(requests, needs_inference, strict=True) if is_needed]
            new_results = iter(self.predictor.predict(crops) if crops else ())
        except BaseException:
            _reset_change_detectors(request.processor for request in requests)
            raise

        def complete_request(request: InferenceRequest, has_new_result: bool) -> Any:
            processor = request.processor
            if has_new_result:
                result = next(new_results)
                processor._last_result = result if request.crop_box is None else result.to_full_frame(request.crop_box)
            return processor._filter_result(processor._last_result, request)

        return map(complete_request, requests, needs_inference)

    def _needs_inference(self, request: InferenceRequest) -> bool:
        if self._get_state is None:
            return True
        self._last_state = self._get_state()
        state = (self._last_state, self.roi, request.frame_size)
        return self._change_detector.has_changed(request.crop, state, request.timestamp)

    def _has_stale_state(self) -> bool:
        try:
            return self._get_state is not None and self._get_state() != self._last_state
        except EmptyGalleryError:
            return True

    def _filter_result(self, result: Any, request: InferenceRequest) -> Any:
        """Return the output for `request`, from its own `result` and those of the previous frames."""
        if self._tracker:
            return self._tracker.update(
                result, request.timestamp, *request.frame_size, request.crop_box or FULL_FRAME_BOX
            )
        if self._smoother:
            return self._smoother.update(result, request.timestamp, self._last_state)
        return copy.copy(result) if isinstance(result, list) else result  # The caller may modify a list.


def _create_requests(
    batch: Iterable[tuple[str, CapturedFrame]], processors: Mapping[str, StreamProcessor], group: CameraGroup
) -> Iterator[tuple[str, CapturedFrame, InferenceRequest]]:
    """Yield each name and frame of `batch` with its request. A camera whose frame is rejected leaves `group`."""
    for name, captured in batch:
        try:
            yield name, captured, processors[name].create_request(captured.frame, captured.timestamp)
        except TcldsError as error:
            group.exclude_camera(name, error)


def _reset_change_detectors(processors: Iterable[StreamProcessor]) -> None:
    """Discard the reference frames of `processors`, because those frames got no result to reuse."""
    for processor in processors:
        processor._change_detector = ChangeDetector()
