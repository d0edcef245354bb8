"""Reads animated GIF, PNG, WebP and AVIF files as videos. Pillow decodes them, because FFmpeg lacks some formats."""

from pathlib import Path

import numpy as np

from tclds_rt.images.frames import cv2
from tclds_rt.video.errors import VideoReadError

_ANIMATION_SUFFIXES = (".gif", ".png", ".apng", ".webp", ".avif")
_DEFAULT_FRAME_DURATION_MS = 100  # What browsers use for a frame that declares no duration.


def is_animation(path: Path) -> bool:
    """Return whether `path` is an image file with several frames over time."""
    if path.suffix.lower() not in _ANIMATION_SUFFIXES or not path.is_file():
        return False
    from tclds_rt.images.pillow import open_image  # Cameras and videos do not need Pillow.

    try:
        with path.open("rb") as file, open_image(file) as image:
            return image.format != "MPO" and getattr(image, "is_animated", False)
    except Exception:  # The image reader reports the error.
        return False


class AnimationCapture:
    """Implements the subset of `cv2.VideoCapture` that decoding a file needs, for the animation at `path`."""

    def __init__(self, path: Path) -> None:
        from tclds_rt.images.pillow import open_image

        self._path = path
        self._file = path.open("rb")
        self._image = open_image(self._file)
        self._frame_index = 0
        self._next_timestamp_ms = 0.0
        self._has_ended = False
        self._properties = {cv2.CAP_PROP_FPS: 1000 / self._get_frame_duration_ms()}

    def get(self, property_id: int) -> float:
        return self._properties.get(property_id, 0)

    def read(self) -> tuple[bool, np.ndarray | None]:
        from tclds_rt.images.reading import load_full_frame

        if self._has_ended:
            return False, None
        try:
            self._image.seek(self._frame_index)
            frame = cv2.cvtColor(load_full_frame(self._image).to_rgb(), cv2.COLOR_RGB2BGR)
        except EOFError:
            self._has_ended = True
            return False, None
        except Exception as error:  # Each of Pillow's decoders raises different exception types.
            raise VideoReadError(str(self._path), f"truncated or corrupt after {self._frame_index} frames") from error
        self._properties[cv2.CAP_PROP_POS_MSEC] = self._next_timestamp_ms
        self._frame_index += 1
        self._next_timestamp_ms += self._get_frame_duration_ms()
        return True, frame

    def release(self) -> None:
        self._file.close()

    def _get_frame_duration_ms(self) -> float:
        return self._image.info.get("duration") or _DEFAULT_FRAME_DURATION_MS
