"""Writes annotated frames to a video file."""

import os
from pathlib import Path
from typing import Any

from tclds_rt.errors import TcldsError
from tclds_rt.images.frames import Pixels, cv2, resize
from tclds_rt.video.sources import open_file_capture, use_utf8_path

_CODECS = {".mp4": "mp4v", ".mov": "mp4v", ".mkv": "mp4v", ".avi": "MJPG"}  # Every OpenCV build has these.
_MAX_LIVE_FRAME_RATE = 15.0
_MAX_LIVE_GAP_SECONDS = 2  # A longer camera outage is shortened to this duration.


class VideoWriter:
    """Writes at a constant frame rate, as OpenCV requires. Frames are repeated or dropped to match their timestamps."""

    def __init__(self, path: Path, frame_rate: float, is_live: bool) -> None:
        if path.suffix.lower() not in _CODECS:
            raise TcldsError(f"{path}: the name of a video must end in one of {', '.join(_CODECS)}")
        if os.path.lexists(path):
            raise TcldsError(f"{path} already exists: remove it, or choose another name")
        self._path = path.absolute()
        self._is_live = is_live
        self._frame_rate = min(frame_rate, _MAX_LIVE_FRAME_RATE) if is_live else frame_rate
        self._writer: Any = None
        self._previous_frame: Pixels | None = None
        self._start_timestamp = 0.0
        self._frame_count = 0

    def write_frame(self, rgb: Pixels, timestamp: float) -> None:
        """Write `rgb` at `timestamp` seconds, and fill any gap before it with the previous frame."""
        if self._writer is None:
            self._open_writer(rgb.shape[1], rgb.shape[0])
            self._start_timestamp = timestamp
        frame = cv2.cvtColor(resize(rgb, *self._size), cv2.COLOR_RGB2BGR)  # A camera may reconnect at another size.
        gap_frames = round((timestamp - self._start_timestamp) * self._frame_rate) - self._frame_count
        if self._is_live and (excess_frames := gap_frames - int(_MAX_LIVE_GAP_SECONDS * self._frame_rate)) > 0:
            self._start_timestamp += excess_frames / self._frame_rate
            gap_frames -= excess_frames
        is_due = gap_frames >= (0 if self._is_live else -1)  # Timestamp jitter in a video file must not drop a frame.
        for output_frame in [self._previous_frame] * gap_frames + [frame] * is_due:
            self._frame_count += 1
            self._writer.write(output_frame)
        self._previous_frame = frame

    def close(self) -> None:
        """Finalize the file, and raise `TcldsError` if frames are missing from it."""
        if self._writer is None:
            return
        self._writer.release()
        # OpenCV reports no write errors. One frame may be missing if Ctrl-C came between counting and writing it.
        stored_count = open_file_capture(self._path).get(cv2.CAP_PROP_FRAME_COUNT)
        if stored_count < self._frame_count - 1:
            raise TcldsError(f"{self._path}: the video is incomplete. Check whether the disk is full")

    def _open_writer(self, width: int, height: int) -> None:
        self._path.parent.mkdir(parents=True, exist_ok=True)
        self._size = (width, height)
        codec = cv2.VideoWriter_fourcc(*_CODECS[self._path.suffix.lower()])
        with use_utf8_path(self._path) as file_name:
            writer = cv2.VideoWriter(file_name, cv2.CAP_FFMPEG, codec, round(self._frame_rate, 2), self._size)
        if not writer.isOpened():
            raise TcldsError(f"{self._path}: cannot write the video. Check the directory's permissions")
        self._writer = writer
