"""The API's request and response models, from which the OpenAPI schema is generated. Field names are public."""

from typing import Literal, TypeAlias

from fastapi import Response
from pydantic import BaseModel, ConfigDict
from pydantic_core import to_json

from tclds_rt.tasks.classification.result import Candidate, Result
from tclds_rt.tasks.detection.result import Detections

NormalizedBox: TypeAlias = tuple[float, float, float, float]
CameraState: TypeAlias = Literal["live", "waiting", "disconnected", "ended"]


class _Schema(BaseModel):
    model_config = ConfigDict(use_attribute_docstrings=True)


class _RequestSchema(_Schema):
    model_config = ConfigDict(extra="forbid")


class ErrorResponse(_Schema):
    detail: str
    """The error, and how to fix it."""


class ServerStatus(_Schema):
    model: str | None
    """The backbone's name and fingerprint. Like `gallery`, it is null while the gallery is unreadable."""
    gallery: str | None
    """A hash of the gallery's current contents. Copies of a gallery have the same hash."""
    backend: str
    camera: str | None
    """The camera's name, without credentials. Null if the server has no camera."""
    max_upload_bytes: int
    max_upload_files: int
    image_suffixes: list[str]
    """The suffixes of the files that are read from an uploaded directory."""


class GalleryClass(_Schema):
    name: str
    photos: list[int]
    """The ids of the class's images, oldest first."""
    boxes: list[int]
    """The ids among `photos` that were enrolled with a box, and so have a context."""


class ImageDetails(_Schema):
    source: str
    """The file that the image was enrolled from. Empty for an upload, a camera frame or an array."""
    has_context: bool
    """Whether the pixels around the image's box are stored too."""


class RenameRequest(_RequestSchema):
    name: str
    """The new name."""


class LayoutRequest(_RequestSchema):
    folders: list[str]
    """The paths of the directories that contain images, such as `parts/bolt`."""


class Enrollment(_Schema):
    label: str
    added: int
    """The number of new images. Duplicates of images in the class are not counted."""
    photos: int
    """The number of images in the class after the enrollment."""
    contexts_added: int
    """The number of boxes that the class already had as close-ups, and that gained a context."""
    other_labels: list[str]
    """The other classes that contain one of the new images. An empty name is the background."""
    passed_over: list[str] = []
    """The names of the skipped files: hidden files, system files, and a directory's files of other types."""


class RecordingEnrollment(Enrollment):
    interrupted: bool
    """Whether the camera stopped sending frames during the recording."""


class _TaskResult(_Schema):
    model: str
    """The model that produced the result, as in `/api/status`."""
    gallery: str
    """The state of the gallery that produced the result, as in `/api/status`."""


class ClassificationResult(_TaskResult):
    label: str | None
    """Null for an empty view, and for an unknown object."""
    confidence: float
    empty: bool
    """Whether `label` is null because the view is empty."""
    candidates: list[Candidate]
    box: NormalizedBox
    """Left, top, right and bottom of the regions that determined the result, in normalized coordinates."""

    @classmethod
    def from_result(cls, result: Result) -> "ClassificationResult":
        return cls.model_validate(result.as_dict())


class DetectedObject(_Schema):
    label: str
    confidence: float
    box: NormalizedBox
    """Left, top, right and bottom, in normalized coordinates."""


class DetectionResult(_TaskResult):
    detections: list[DetectedObject]
    """In order of decreasing confidence."""

    @classmethod
    def from_detections(cls, detections: Detections) -> "DetectionResult":
        return cls.model_validate(detections.as_dict())


class Preview(_Schema):
    jpeg: str
    """The downscaled image with its EXIF orientation applied, in base64."""
    heat: str | None
    """A square, row-major uint8 heat map in base64, to be resized to the image."""


class _UploadResponse(_Schema):
    source: str
    error: str | None = None
    """Why the file has no result."""
    picture: Preview | None = None


class ClassifyResponse(_UploadResponse):
    result: ClassificationResult | None = None


class FindResponse(_UploadResponse):
    result: DetectionResult | None = None


class LiveFrame(_Schema):
    state: CameraState
    """In any state but `live`, the only other field that can be set is `error`."""
    number: int | None = None
    """The frame's number. Pass it as `after` to request the next frame."""
    age: float | None = None
    """The seconds between the frame's arrival and this response."""
    result: ClassificationResult | DetectionResult | None = None
    """The result of `job`. A label is smoothed over time. Null if the gallery is empty, or if there is an `error`."""
    error: str | None = None
    """Why there is no result, why the camera cannot be opened, or why the video ended early."""
    roi: NormalizedBox | None = None
    """The region of interest, in normalized coordinates. Null for the full frame."""
    picture: Preview | None = None


class StartedRecording(_Schema):
    id: str
    max_seconds: float
    """The duration after which no more frames are recorded."""


def create_json_response(content: object) -> Response:
    """Serialize `content` directly, for per-frame routes. FastAPI would validate it again, on another thread."""
    return Response(to_json(content), media_type="application/json")
