"""Runs a task on image and video files in order, decoding ahead of inference."""

import itertools
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from tclds_rt.errors import TcldsError
from tclds_rt.images.frames import Frame
from tclds_rt.images.reading import ImageLike, OpenFile, load_frame, load_full_frame
from tclds_rt.iterators import batched, map_with_prefetch, prefetch_items
from tclds_rt.live.stream import InferenceRequest, StreamProcessor
from tclds_rt.tasks.classification.result import Result
from tclds_rt.tasks.detection.result import Detections
from tclds_rt.video.cameras import Camera
from tclds_rt.video.sources import create_file_source, is_video


class FrameResult(NamedTuple):
    source: str
    frame_number: int | None
    """None for a still image."""
    timestamp: float
    image: Frame
    result: Result | Detections


class _DecodedFrame(NamedTuple):
    source: str
    frame_number: int | None
    image: Frame
    request: InferenceRequest


@dataclass(frozen=True)
class FileProcessor:
    processor: StreamProcessor
    """Each file gets a clone of it."""
    threads: int
    """The number of threads that decode images."""
    keep_full_frames: bool = False
    """Whether a video's `FrameResult.image` keeps its size. Otherwise it is reduced to what the model needs."""

    def process_files(self, files: Iterable[Path | OpenFile]) -> Iterator[FrameResult | TcldsError]:
        """Yield a result for each image and each video frame in `files`, or the error of an unreadable file."""
        for batch in batched(self._decode_files(files), self.processor.predictor.batch_size):
            requests = [frame.request for frame in batch if isinstance(frame, _DecodedFrame)]
            results = self.processor.process_requests(requests)
            for item in batch:
                if isinstance(item, TcldsError):
                    yield item
                else:
                    yield FrameResult(item.source, item.frame_number, item.request.timestamp, item.image, next(results))

    def _decode_files(self, files: Iterable[Path | OpenFile]) -> Iterator[_DecodedFrame | TcldsError]:
        prefetch_count = self.processor.predictor.batch_size
        for are_videos, group in itertools.groupby(files, _is_video_file):
            if are_videos:
                yield from prefetch_items(self._decode_videos(map(Path, map(str, group))), prefetch_count)
            else:
                yield from map_with_prefetch(self._decode_image, list(group), self.threads, prefetch_count)

    def _decode_image(self, path: Path | OpenFile) -> _DecodedFrame | TcldsError:
        try:
            return self._prepare_frame(self.processor.clone(str(path), is_still_image=True), path, path, None, 0)
        except TcldsError as error:
            return error

    def _decode_videos(self, paths: Iterable[Path]) -> Iterator[_DecodedFrame | TcldsError]:
        for path in paths:
            try:
                with Camera(create_file_source(path)) as video:
                    processor = self.processor.clone(str(path))
                    yield from (self._prepare_frame(processor, path, *captured) for captured in video)
            except TcldsError as error:
                yield error

    def _prepare_frame(
        self,
        processor: StreamProcessor,
        path: Path | OpenFile,
        image: ImageLike,
        frame_number: int | None,
        timestamp: float,
    ) -> _DecodedFrame:
        min_size = processor.predictor.min_frame_size
        is_video_frame = frame_number is not None
        frame = load_full_frame(image) if processor.roi or is_video_frame else load_frame(image, min_size)
        try:
            request = processor.create_request(frame, timestamp)
        except TcldsError as error:
            raise TcldsError(f"{path}: {error}") from error
        crop = load_frame(request.crop, min_size)
        if not (self.keep_full_frames and is_video_frame):
            frame = load_frame(frame, min_size) if processor.roi else crop
        return _DecodedFrame(str(path), frame_number, frame, request._replace(crop=crop))


def _is_video_file(file: Path | OpenFile) -> bool:
    return isinstance(file, Path) and is_video(file)
