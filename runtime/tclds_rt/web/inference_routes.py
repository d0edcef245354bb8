"""The routes that run inference on uploaded images."""

from collections.abc import Iterator
from typing import Annotated

from fastapi import APIRouter, Query, Response, UploadFile

from tclds_rt.classifier import Classifier
from tclds_rt.errors import TcldsError
from tclds_rt.images.frames import Frame
from tclds_rt.images.reading import OpenFile, load_frame
from tclds_rt.iterators import batched
from tclds_rt.recognition.task import Task
from tclds_rt.web.decoding import DecoderPool
from tclds_rt.web.error_responses import format_error
from tclds_rt.web.previews import JPEG_RESPONSES, create_jpeg_response, create_preview
from tclds_rt.web.schemas import (
    ClassificationResult,
    ClassifyResponse,
    DetectionResult,
    FindResponse,
    create_json_response,
)
from tclds_rt.web.uploads import ImageUploads, open_uploads

_STILL_IMAGE_SIZE = 1280

IncludePreviews = Annotated[
    bool, Query(alias="pictures", description="Also return a preview of each image, with its heat map if it has one.")
]


def create_inference_router(classifier: Classifier, decoder: DecoderPool) -> APIRouter:
    router = APIRouter(tags=["inference"])

    def decode_uploads(
        uploads: list[UploadFile], min_size: int, prefetch_count: int = 1
    ) -> Iterator[tuple[str, Frame | str]]:
        """Yield the name of each of `uploads`, with its frame or an error message."""

        def decode_file(file: OpenFile) -> tuple[str, Frame | str]:
            try:
                return file.name, load_frame(file, min_size)
            except TcldsError as error:
                return file.name, format_error(error)  # the exception would keep a partly decoded image in memory

        return decoder.decode_files(decode_file, open_uploads(uploads), prefetch_count)

    @router.post("/classify", name="classify", response_model=list[ClassifyResponse])
    def classify_images(uploads: ImageUploads, include_previews: IncludePreviews = False) -> Response:
        """Return a result for each image, in order. An unreadable image gets an `error`, and the others continue."""
        responses = []
        batch_size = classifier.batch_size
        for batch in batched(decode_uploads(uploads, classifier.least_side, batch_size), batch_size):
            results = iter(classifier.classify_batch([frame for _, frame in batch if isinstance(frame, Frame)]))
            for source, frame in batch:
                response = ClassifyResponse(source=source)
                if isinstance(frame, str):
                    response.error = frame
                else:
                    result = next(results)
                    response.result = ClassificationResult.from_result(result)
                    response.picture = create_preview(frame, result.heat_map) if include_previews else None
                responses.append(response)
        return create_json_response(responses)

    @router.post("/find", name="find")
    def find_objects(uploads: ImageUploads, include_previews: IncludePreviews = False) -> list[FindResponse]:
        """Return the detections of each image, in order. The first call is slow, because it prepares the detector."""
        return [
            FindResponse(source=source, error=frame)
            if isinstance(frame, str)
            else FindResponse(
                source=source,
                result=DetectionResult.from_detections(classifier.find(frame)),
                picture=create_preview(frame) if include_previews else None,
            )
            for source, frame in decode_uploads(uploads, classifier.get_predictor(Task.FIND).min_frame_size)
        ]

    @router.post("/preview", name="preview", response_class=Response, responses=JPEG_RESPONSES)
    def convert_to_jpeg(uploads: ImageUploads) -> Response:
        """Return one image as a downscaled JPEG with its EXIF orientation applied, which any browser can show."""
        if len(uploads) > 1:
            raise TcldsError(f"a preview takes one image, but {len(uploads)} were sent")
        ((_, frame),) = decode_uploads(uploads, _STILL_IMAGE_SIZE // 2)
        if isinstance(frame, str):
            raise TcldsError(frame)
        return create_jpeg_response(frame, _STILL_IMAGE_SIZE)

    return router
