"""The routes of the live view, and of enrollment from the camera."""

from typing import Annotated, Literal

from fastapi import APIRouter, Query, Response

from tclds_rt.classifier import Classifier
from tclds_rt.errors import TcldsError
from tclds_rt.images.boxes import FULL_FRAME_BOX, Corners, crop_to_box
from tclds_rt.images.frames import Frame
from tclds_rt.live.stream import StreamProcessor
from tclds_rt.recognition.task import Task
from tclds_rt.web.live_view import FRAME_TIMEOUT_SECONDS, LiveView
from tclds_rt.web.mutations import GalleryMutator
from tclds_rt.web.parameters import AnchorId, ClassName
from tclds_rt.web.previews import JPEG_RESPONSES, create_jpeg_response
from tclds_rt.web.recording import MAX_RECORDING_SECONDS, Recorder
from tclds_rt.web.schemas import LiveFrame, RecordingEnrollment, StartedRecording, create_json_response
from tclds_rt.web.shared_camera import NO_FRAME_NUMBER, SharedCamera
from tclds_rt.web.undo import UndoRequest

_MAX_STILL_SIZE = 4096
_STILL_JPEG_QUALITY = 95


def create_camera_router(
    classifier: Classifier, mutator: GalleryMutator, camera: SharedCamera, roi: Corners | None
) -> APIRouter:
    router = APIRouter(tags=["camera"])
    recorder = Recorder(classifier, camera, roi)
    views = {
        task: LiveView(StreamProcessor(classifier.get_predictor(task), roi, smooth=task is Task.CLASSIFY), camera, roi)
        for task in (Task.CLASSIFY, Task.FIND)
    }

    @router.get("/live", name="live", response_model=LiveFrame)
    def get_live_frame(
        after: Annotated[int, Query(description="The `number` of the last frame received.")] = NO_FRAME_NUMBER,
        task: Annotated[Literal["classify", "find"], Query(alias="job")] = "classify",
    ) -> Response:
        """Return the newest frame and its result. If no frame arrives within a short timeout, `state` says why."""
        return create_json_response(views[Task(task)].get_next_frame(after))

    @router.get("/frame", name="frame", response_class=Response, responses=JPEG_RESPONSES)
    def get_still_frame(
        number: Annotated[int | None, Query(description="The `number` of a recent frame of `/api/live`.")] = None,
    ) -> Response:
        """Return the region of interest of the frame `number`, or of the newest, as a JPEG fit for enrollment."""
        if number is None:
            captured = camera.read_frame(NO_FRAME_NUMBER, FRAME_TIMEOUT_SECONDS)
            message = "the camera is sending no frames: wait until the live view resumes"
        else:
            captured = next(filter(None, (view.get_sent_frame(number) for view in views.values())), None)
            message = f"frame {number} is not among the last frames of the live view"
        if captured is None:
            raise TcldsError(message)
        region, _ = crop_to_box(Frame(captured.frame, "bgr"), roi or FULL_FRAME_BOX)
        return create_jpeg_response(region, _MAX_STILL_SIZE, _STILL_JPEG_QUALITY)

    @router.post("/recordings")
    def start_recording() -> StartedRecording:
        """Start collecting sharp, varied keyframes. Any earlier recording is discarded."""
        return StartedRecording(id=recorder.start_recording(), max_seconds=MAX_RECORDING_SECONDS)

    @router.post("/recordings/{id}/enroll")
    def enroll_recording(
        id: str, name: ClassName, undo_request: UndoRequest, anchor_id: AnchorId = None
    ) -> RecordingEnrollment:
        """Stop the recording `id`, and add its keyframes to the class `name`."""
        keyframes, is_interrupted = recorder.stop_recording(id).result()
        enrollment, undo = mutator.enroll_images(name, keyframes, anchor_id)
        undo_request.register_action(undo)
        return RecordingEnrollment(**dict(enrollment), interrupted=is_interrupted)

    @router.delete("/recordings/{id}", status_code=204)
    def discard_recording(id: str) -> None:
        """Stop the recording `id` without enrolling its frames."""
        recorder.stop_recording(id)

    return router
