"""Records keyframes from the camera while the user holds the page's "Hold to teach" button."""

import secrets
import threading
from concurrent.futures import Future
from typing import NamedTuple

from tclds_rt.classifier import Classifier
from tclds_rt.errors import TcldsError
from tclds_rt.images.boxes import Corners
from tclds_rt.images.frames import Frame
from tclds_rt.live.recording import Recording
from tclds_rt.video.cameras import CapturedFrame
from tclds_rt.web.shared_camera import NO_FRAME_NUMBER, SharedCamera

MAX_RECORDING_SECONDS = 30.0  # the browser may disconnect without stopping the recording
_FRAME_INTERVAL_SECONDS = 0.05  # frames at shorter intervals are near-duplicates
_MIN_INTERRUPTION_SECONDS = 1.0
_ID_BYTES = 8


class RecordingResult(NamedTuple):
    keyframes: list[Frame]
    is_interrupted: bool


class Recorder:
    """Records the `roi` of `camera`, without the frames that match a background image of `classifier`.

    There is one recording at a time: a new one replaces it.
    """

    def __init__(self, classifier: Classifier, camera: SharedCamera, roi: Corners | None) -> None:
        self._classifier = classifier
        self._camera = camera
        self._roi = roi
        self._active: dict[str, tuple[Recording, Future[RecordingResult]]] = {}
        self._lock = threading.Lock()

    def start_recording(self) -> str:
        """Start recording on a new thread, and return the recording's id."""
        recording_id = secrets.token_hex(_ID_BYTES)
        recording = Recording("the camera", self._roi)
        future: Future[RecordingResult] = Future()
        with self._lock:
            for previous_recording, _ in self._active.values():
                previous_recording.stop()
            self._active = {recording_id: (recording, future)}
        # A daemon thread, unlike an executor's, does not delay the exit.
        threading.Thread(
            target=self._record_frames, args=(recording, future), name="tclds recording", daemon=True
        ).start()
        return recording_id

    def stop_recording(self, recording_id: str) -> Future[RecordingResult]:
        """Stop the recording `recording_id`, without waiting for its result."""
        with self._lock:
            if recording_id not in self._active:
                raise TcldsError("that recording has ended, or a newer one has replaced it: record again")
            recording, future = self._active.pop(recording_id)
        recording.stop()
        return future

    def _record_frames(self, recording: Recording, future: Future[RecordingResult]) -> None:
        last_number = NO_FRAME_NUMBER
        is_interrupted = False

        def read_frame(timeout_seconds: float) -> CapturedFrame | None:
            nonlocal last_number, is_interrupted
            if captured := self._camera.read_frame(last_number, timeout_seconds):
                last_number = captured.number
            elif timeout_seconds >= _MIN_INTERRUPTION_SECONDS:  # the final timeout may be too short to indicate one
                is_interrupted = True
            return captured

        try:
            recording.record_frames(read_frame, MAX_RECORDING_SECONDS, _FRAME_INTERVAL_SECONDS)
            backgrounds = map(self._classifier.photo, self._classifier.background_ids)
            future.set_result(RecordingResult(recording.select_keyframes(backgrounds), is_interrupted))
        except Exception as error:
            future.set_exception(error)
