"""Writes the results of `classify` and `find` to standard output, overlay images, a video and a window."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from tclds_rt.cli.new_files import write_unique_file
from tclds_rt.cli.printing import print_result
from tclds_rt.cli.window import MAX_WINDOW_SIZE, Window
from tclds_rt.errors import TcldsError
from tclds_rt.images.reading import load_downscaled_image
from tclds_rt.live.playback import FrameResult
from tclds_rt.live.tracks import Crossing, Tracks, format_totals
from tclds_rt.tasks.classification.result import Result
from tclds_rt.tasks.detection.result import Detections
from tclds_rt.terminal import print_message

if TYPE_CHECKING:
    from tclds_rt.cli.video_writer import VideoWriter

_MAX_OVERLAY_SIZE = 8192  # JPEG limits the side of an image, which a long strip can exceed.


@dataclass
class ResultWriter:
    """Sends each result to every output that the options enable."""

    as_json: bool
    changes_only: bool
    overlay_directory: Path | None
    window: Window | None = None
    video: "VideoWriter | None" = None
    has_errors: bool = False
    _previous_keys: dict[str | None, object] = field(default_factory=dict)
    """The change key of each source's previous result. All still images share the source None."""
    _totals_by_source: dict[str, Mapping[str, Mapping[str, int]]] = field(default_factory=dict)

    @property
    def has_visual_output(self) -> bool:
        return bool(self.overlay_directory or self.window or self.video)

    def report_error(self, error: TcldsError) -> None:
        """Print `error`, and record that an input failed."""
        self.has_errors = True
        print_message(f"error: {error}")

    def write_result(self, frame: FrameResult) -> None:
        """Send the result of `frame`, and its line crossings, to the outputs."""
        crossings: Sequence[Crossing] = ()
        # The totals are recorded first, because Ctrl-C can interrupt any later statement.
        if isinstance(tracks := frame.result, Tracks) and tracks.line:
            self._totals_by_source[frame.source] = tracks.totals
            crossings = tracks.crossings
        source = None if frame.frame_number is None else frame.source
        change_key = _get_change_key(frame.result)
        if not self.changes_only or change_key != self._previous_keys.get(source):
            self._print_frame_result(frame)
        self._previous_keys[source] = change_key
        for crossing in crossings:
            self._print_line(frame, crossing.as_dict(), crossing)
        if self.video or self.window:
            self._render_frame(frame)

    def print_totals(self) -> None:
        """Print the line-crossing totals of each source."""
        for source, totals in self._totals_by_source.items():
            fields = {"source": source, "event": "totals", "totals": totals}
            print_result(self.as_json, fields, f"{source} totals: {'; '.join(format_totals(totals)) or 'nothing'}")

    def _print_frame_result(self, frame: FrameResult) -> None:
        fields = frame.result.as_dict() if self.as_json else {}
        if self.overlay_directory:
            fields["saved"] = str(_save_overlay(self.overlay_directory, frame))
        self._print_line(frame, fields, frame.result)

    def _print_line(self, frame: FrameResult, fields: Mapping[str, object], text: object) -> None:
        frame_fields = {} if frame.frame_number is None else {"frame": frame.frame_number, "timestamp": frame.timestamp}
        prefix = frame.source if frame.frame_number is None else f"{frame.source} frame {frame.frame_number}"
        print_result(self.as_json, {"source": frame.source, **frame_fields, **fields}, f"{prefix}: {text}")

    def _render_frame(self, frame: FrameResult) -> None:
        from tclds_rt.drawing import draw_overlay

        if self.video:
            self.video.write_frame(np.asarray(draw_overlay(frame.image.to_rgb(), frame.result)), frame.timestamp)
        if self.window:
            overlay = draw_overlay(load_downscaled_image(frame.image, MAX_WINDOW_SIZE), frame.result)
            self.window.show_image(overlay, frame.source, wait_for_key=frame.frame_number is None)


def _get_change_key(result: Result | Detections) -> object:
    """Return the part of `result` that `--changes` compares."""
    if isinstance(result, Result):
        return result.label, result.empty
    return sorted((getattr(detection, "id", 0), detection.label) for detection in result)


def _save_overlay(directory: Path, frame: FrameResult) -> Path:
    """Write the overlay of `frame` to a new file in `directory`, and return its path. No file is replaced."""
    from tclds_rt.drawing import draw_overlay, encode_image

    overlay = draw_overlay(load_downscaled_image(frame.image, _MAX_OVERLAY_SIZE), frame.result)
    tag = "" if frame.frame_number is None else f"-{frame.frame_number:06d}"
    return write_unique_file(directory, Path(frame.source).stem, tag, ".jpg", encode_image(overlay, ".jpg"))
