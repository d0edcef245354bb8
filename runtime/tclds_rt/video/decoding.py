"""Decodes a video: applies its rotation, skips corrupt frames, and detects truncation."""

import logging
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from tclds_rt.images.containers import has_trailing_zeros, is_mp4, is_truncated
from tclds_rt.video.errors import VideoReadError
from tclds_rt.video.sources import Source, cv2, open_file_capture

# Bounds on consecutive failed reads. OpenCV fails in the same way at a corrupt frame and at the end of the file.
_MIN_READ_ATTEMPTS = 300
_MAX_READ_ATTEMPTS = 30_000
_MIN_TRUNCATED_FRAMES = 2  # Losing the last second is an error, but only if that is at least this many frames.
_RAW_PACKET_FORMAT = -1  # The `CAP_PROP_FORMAT` that disables decoding.
_ROTATE_CODES = {90: cv2.ROTATE_90_CLOCKWISE, 180: cv2.ROTATE_180, 270: cv2.ROTATE_90_COUNTERCLOCKWISE}

log = logging.getLogger(__name__)


def decode_video(source: Source, capture: Any, frame_rate: float) -> Iterator[tuple[np.ndarray, int, float]]:
    """Yield each BGR frame of `capture` with its number and its timestamp in seconds from the start.

    `frame_rate` supplies missing timestamps. If `source` is truncated, raise `VideoReadError` after the last frame.
    """
    path = source.path if source.path and source.path.is_file() else None  # A pipe cannot be read again.
    rotate_code = _configure_rotation(capture)
    declared_count = int(capture.get(cv2.CAP_PROP_FRAME_COUNT))
    decoded_count = 0
    number = -1
    timestamp = -1 / frame_rate
    while True:
        max_attempts = min(max(declared_count - number, _MIN_READ_ATTEMPTS), _MAX_READ_ATTEMPTS) if path else 1
        frame, failure_count = _read_next_frame(capture, max_attempts)
        if frame is None:
            break
        number += failure_count + 1
        decoded_count += 1
        # Raw streams have no timestamps, and OpenCV 4.6 reports none for the last frames.
        reported_timestamp = capture.get(cv2.CAP_PROP_POS_MSEC) / 1000
        if reported_timestamp > timestamp:
            timestamp = reported_timestamp
        else:
            timestamp += (failure_count + 1) / frame_rate
        yield frame if rotate_code is None else cv2.rotate(frame, rotate_code), number, timestamp

    if path and _is_file_truncated(path):
        raise VideoReadError(source.name, f"the video is truncated after {decoded_count} frames")
    if not decoded_count:
        raise source.create_open_error()
    missing_count = declared_count - decoded_count
    skipped_count = number + 1 - decoded_count
    lost_count = 0
    if path and missing_count > 0:
        lost_count = _count_lost_trailing_frames(path, missing_count, timestamp + 0.5 / frame_rate)
    if lost_count >= max(frame_rate, _MIN_TRUNCATED_FRAMES):
        raise VideoReadError(source.name, f"the video is truncated by corrupt data after {decoded_count} frames")
    # Decoder delay can make a frame count as both skipped and lost.
    if corrupt_count := max(skipped_count, min(skipped_count + lost_count, missing_count)):
        log.warning("%s: skipped %d corrupt frame%s", source.name, corrupt_count, "s" * (corrupt_count > 1))


def _read_next_frame(capture: Any, max_attempts: int) -> tuple[np.ndarray | None, int]:
    """Return the next decodable frame of `capture`, or None after `max_attempts`, and the number of failed reads."""
    for failure_count in range(max_attempts):
        if (frame := capture.read()[1]) is not None:
            return frame, failure_count
    return None, max_attempts


def _configure_rotation(capture: Any) -> int | None:
    """Disable the automatic rotation of `capture`, and return the `cv2.rotate` code for its rotation tag, or None.

    OpenCV 4.6 rotates in the wrong direction, and 4.11 does not rotate.
    """
    if angle := round(capture.get(cv2.CAP_PROP_ORIENTATION_META)):
        capture.set(cv2.CAP_PROP_ORIENTATION_AUTO, 0)
    return _ROTATE_CODES.get((-angle if cv2.__version__.startswith("4.6.") else angle) % 360)


def _is_file_truncated(path: Path) -> bool:
    with path.open("rb") as file:
        return is_truncated(file)


def _count_lost_trailing_frames(path: Path, missing_count: int, end_seconds: float) -> int:
    """Return the number of undecodable frames after `end_seconds` in the video at `path`.

    `missing_count` alone is unreliable: the declared count may be estimated from the audio, or may ignore a trim.
    """
    with path.open("rb") as file:
        if has_trailing_zeros(file):
            return missing_count
        if is_mp4(file):  # A trimmed MP4 still contains the hidden frames.
            return 0
    capture = open_file_capture(path)
    packet_count = 0
    try:
        if capture.set(cv2.CAP_PROP_FORMAT, _RAW_PACKET_FORMAT):
            while capture.grab():
                packet_count += capture.get(cv2.CAP_PROP_POS_MSEC) / 1000 > end_seconds
        return packet_count
    finally:
        capture.release()
