"""The inference loop of `classify` and `find`: reads files or cameras, and sends each result to the outputs."""

from collections.abc import Callable, Generator
from contextlib import ExitStack, closing
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

import typer

from tclds_rt.errors import TcldsError
from tclds_rt.images.directories import IMAGE_SUFFIXES, VIDEO_SUFFIXES, expand_path_argument
from tclds_rt.terminal import track_progress

if TYPE_CHECKING:
    from tclds_rt.classifier import Classifier
    from tclds_rt.cli.outputs import ResultWriter
    from tclds_rt.live.playback import FrameResult
    from tclds_rt.live.stream import StreamProcessor
    from tclds_rt.video.groups import CameraGroup


def validate_inputs(paths: list[str] | None, cameras: list[str] | None, save_video: Path | None) -> None:
    """Raise a usage error unless exactly one of `paths` and `cameras` is given, with one video for `save_video`."""
    if bool(paths) == bool(cameras):
        raise typer.BadParameter("specify either input files or --camera")
    from tclds_rt.video.sources import is_video

    if save_video and (len(paths or cameras or ()) > 1 or (paths and not is_video(Path(paths[0])))):
        raise typer.BadParameter("--save-video requires exactly one video, or one --camera")


@dataclass(frozen=True)
class InferenceLoop:
    """Runs one task on the inputs of a subcommand."""

    progress_title: str
    open_classifier: Callable[[int | None], "Classifier"]
    """Takes the number of images, or None if it is unknown."""
    create_processor: Callable[["Classifier"], "StreamProcessor"]
    writer: "ResultWriter"
    requires_videos: bool = False
    keep_full_frames: bool = False
    """Whether the caller needs video frames at full resolution. Visual outputs always get them."""

    def process_inputs(
        self, paths: list[str] | None, cameras: list[str] | None, show: bool, save_video: Path | None
    ) -> Generator["FrameResult", None, None]:
        """Yield the result of each frame of `paths` or `cameras`, after it was written to the outputs.

        `show` adds a window to the outputs, and `save_video` a video file.
        """
        from tclds_rt.cli.video_writer import VideoWriter
        from tclds_rt.cli.window import Window
        from tclds_rt.video.cameras import Camera
        from tclds_rt.video.groups import CameraGroup
        from tclds_rt.video.sources import create_file_source

        writer = self.writer
        # The generators are lazy, so an error in the window, a camera or the video path precedes loading the model.
        with ExitStack() as stack:
            if show:
                writer.window = stack.enter_context(closing(Window(len(cameras or ()) or 1)))
            if cameras:
                camera_group = stack.enter_context(closing(CameraGroup(cameras)))
                results = self._process_cameras(camera_group)
            else:
                results = self._process_files(paths or [])
            if save_video:
                if paths:
                    source = stack.enter_context(Camera(create_file_source(Path(paths[0]))))
                else:
                    (source,) = camera_group.cameras.values()
                writer.video = stack.enter_context(closing(VideoWriter(save_video, source.frame_rate, source.is_live)))
            stack.callback(writer.print_totals)  # Also after Ctrl-C, which is how counting on a camera ends.
            for result in stack.enter_context(closing(results)):
                writer.write_result(result)
                yield result
                if writer.window and writer.window.is_closed:
                    break

    def _process_files(self, paths: list[str]) -> Generator["FrameResult", None, None]:
        from tclds_rt.live.playback import FileProcessor
        from tclds_rt.video.sources import is_video

        files = []
        for path in paths:
            try:
                if "://" in path:
                    raise TcldsError(f"{path} is not a file: pass a stream with --camera")
                matches = expand_path_argument(path, IMAGE_SUFFIXES | VIDEO_SUFFIXES)
                if self.requires_videos and not (matches := list(filter(is_video, matches))):
                    raise TcldsError(f"{path} contains no video, and still images cannot be tracked")
                files += matches
            except TcldsError as error:
                self.writer.report_error(error)
        if not files:
            if not self.writer.has_errors:
                raise TcldsError(f"no images found: {paths[0]} is a hidden or system path")
            return
        image_count = None if any(map(is_video, files)) else len(files)
        keep_full_frames = self.keep_full_frames or self.writer.has_visual_output
        with self.open_classifier(image_count) as classifier:
            file_processor = FileProcessor(self.create_processor(classifier), classifier.threads, keep_full_frames)
            for result in track_progress(file_processor.process_files(files), self.progress_title, image_count):
                if isinstance(result, TcldsError):
                    self.writer.report_error(result)
                else:
                    yield result

    def _process_cameras(self, camera_group: "CameraGroup") -> Generator["FrameResult", None, None]:
        from tclds_rt.images.frames import Frame
        from tclds_rt.live.playback import FrameResult

        with self.open_classifier(None) as classifier:
            for observation in self.create_processor(classifier).process_sources(camera_group):
                yield FrameResult(
                    source=observation.source,
                    frame_number=observation.number,
                    timestamp=observation.timestamp,
                    image=Frame(observation.frame, "bgr"),
                    result=observation.result,
                )
