"""The live view. Clients request each frame, so a slow network queues none, and no client means no inference."""

import threading
import time
from collections import deque

from tclds_rt.errors import TcldsError
from tclds_rt.gallery.store import EmptyGalleryError
from tclds_rt.images.boxes import Corners, crop_to_box
from tclds_rt.images.frames import Frame
from tclds_rt.live.stream import StreamProcessor
from tclds_rt.tasks.classification.result import Result
from tclds_rt.video.cameras import CapturedFrame
from tclds_rt.web.error_responses import format_error
from tclds_rt.web.previews import create_preview
from tclds_rt.web.schemas import ClassificationResult, DetectionResult, LiveFrame
from tclds_rt.web.shared_camera import SharedCamera

FRAME_TIMEOUT_SECONDS = 1.5
_RETAINED_FRAME_COUNT = 4  # a client shows one frame while it decodes the next and requests a third


class LiveView:
    """Runs `processor` on the requested frames of `camera`. `roi` is the processor's region of interest."""

    def __init__(self, processor: StreamProcessor, camera: SharedCamera, roi: Corners | None) -> None:
        self._processor = processor
        self._camera = camera
        self._roi = roi
        self._latest: tuple[CapturedFrame, LiveFrame] | None = None
        self._sent_frames: deque[CapturedFrame] = deque(maxlen=_RETAINED_FRAME_COUNT)
        self._lock = threading.Lock()

    def get_next_frame(self, after_number: int) -> LiveFrame:
        """Return a frame newer than `after_number` with its result, or the camera's state if none arrives."""
        if (captured := self._camera.read_frame(after_number, FRAME_TIMEOUT_SECONDS)) is None:
            return LiveFrame(state=self._camera.idle_state, error=self._camera.error_message)
        with self._lock:
            if self._latest is None or self._latest[0].number < captured.number:  # clients share a frame's result
                self._latest = captured, self._process_frame(captured)
                self._sent_frames.append(captured)
            captured, response = self._latest
        age = max(0.0, time.time() - captured.timestamp) if self._camera.is_live else 0.0
        return response.model_copy(update={"age": age})

    def get_sent_frame(self, number: int) -> CapturedFrame | None:
        """Return the frame `number` if it is among the last that were sent. This does not wait for inference."""
        return next((captured for captured in self._sent_frames.copy() if captured.number == number), None)

    def _process_frame(self, captured: CapturedFrame) -> LiveFrame:
        frame = Frame(captured.frame, "bgr")
        response = LiveFrame(state="live", number=captured.number)
        heat_map = None
        try:
            if self._roi:
                _, response.roi = crop_to_box(frame, self._roi)
            result = self._processor.process_frame(frame, captured.timestamp)
            if isinstance(result, Result):
                response.result = ClassificationResult.from_result(result)
                heat_map = result.heat_map
            else:
                response.result = DetectionResult.from_detections(result)
        except EmptyGalleryError:
            pass
        except TcldsError as error:
            response.error = format_error(error)
        response.picture = create_preview(frame, heat_map)
        return response
