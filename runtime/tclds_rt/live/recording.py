"""Records a few seconds of camera frames, and selects the keyframes to enroll."""

import threading
import time
from collections.abc import Callable, Iterable

from tclds_rt.errors import TcldsError
from tclds_rt.images.boxes import Corners
from tclds_rt.images.frames import Frame, Pixels
from tclds_rt.video.cameras import CapturedFrame
from tclds_rt.video.keyframes import DEFAULT_KEYFRAME_COUNT, KeyframeSelector

_READ_TIMEOUT_SECONDS = 1.0


class Recording:
    """Up to `keyframe_count` keyframes of one source, cropped to `roi`. `source_name` appears in error messages."""

    def __init__(
        self, source_name: str, roi: Corners | None = None, keyframe_count: int = DEFAULT_KEYFRAME_COUNT
    ) -> None:
        self._source_name = source_name
        self._selector = KeyframeSelector(keyframe_count, roi)
        self._frame_count = 0
        self._stopped = threading.Event()

    def add_frame(self, frame: Frame) -> None:
        """Consider `frame` as a keyframe."""
        self._selector.add_frame(*frame)
        self._frame_count += 1

    def record_frames(
        self, read_frame: Callable[[float], CapturedFrame | None], duration_seconds: float, interval_seconds: float = 0
    ) -> None:
        """Add frames from `read_frame(timeout)`, `interval_seconds` apart, for `duration_seconds` or until `stop`."""
        deadline = time.monotonic() + duration_seconds
        while (remaining_seconds := deadline - time.monotonic()) > 0:
            if captured := read_frame(min(remaining_seconds, _READ_TIMEOUT_SECONDS)):
                self.add_frame(Frame(captured.frame, "bgr"))
            if self._stopped.wait(interval_seconds):
                return

    def stop(self) -> None:
        """End `record_frames`. This method is thread-safe."""
        self._stopped.set()

    def select_keyframes(self, backgrounds: Iterable[Pixels] = ()) -> list[Frame]:
        """Return the cropped keyframes that show an object, given the RGB `backgrounds` that are known to show none.

        Raise `TcldsError` if there were no frames, or only blank ones, or only the background.
        """
        self._require_frames()
        if not (keyframes := self._selector.select_keyframes(backgrounds)):
            raise TcldsError(
                f"{self._source_name} showed only the background, so nothing was enrolled: keep the object in view "
                "during the recording, and out of the background images"
            )
        return keyframes

    def select_background_keyframes(self) -> list[Frame]:
        """Return the cropped keyframes of an empty view. Raise `TcldsError` if there were no frames but blank ones."""
        self._require_frames()
        return self._selector.select_background_keyframes()

    def _require_frames(self) -> None:
        if not self._frame_count:
            raise TcldsError(f"{self._source_name} delivered no frames, so nothing was enrolled: check the camera")
        if self._selector.is_blank:
            raise TcldsError(
                f"{self._source_name} delivered only blank frames, so nothing was enrolled: "
                "check the lens cap and the lighting"
            )
