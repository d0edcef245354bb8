"""The routes that enroll uploaded images."""

from typing import Annotated

from fastapi import APIRouter, Query, UploadFile

from tclds_rt.errors import TcldsError
from tclds_rt.gallery.names import BACKGROUND
from tclds_rt.images.boxes import Boxed, crop_to_box, validate_box
from tclds_rt.images.frames import Frame
from tclds_rt.images.reading import STORED_IMAGE_SIZE, OpenFile, load_downscaled_image, load_full_frame
from tclds_rt.web.decoding import DecoderPool
from tclds_rt.web.directory_layout import infer_class_names
from tclds_rt.web.mutations import GalleryMutator
from tclds_rt.web.parameters import AnchorId, ClassName
from tclds_rt.web.schemas import Enrollment, LayoutRequest
from tclds_rt.web.undo import UndoRequest
from tclds_rt.web.uploads import ImageUploads, filter_image_files, open_uploads

BoxText = Annotated[str | None, Query(description="L,T,R,B in each image, in pixels or in normalized coordinates.")]


def create_enrollment_router(mutator: GalleryMutator, decoder: DecoderPool) -> APIRouter:
    router = APIRouter(tags=["enrollment"])

    def enroll_uploads(
        name: str, uploads: list[UploadFile], undo_request: UndoRequest, box: str | None, anchor_id: int | None = None
    ) -> Enrollment:
        corners = None if box is None else _parse_box(box)

        def decode_file(file: OpenFile) -> Frame | Boxed:
            if corners is None:
                return Frame(load_downscaled_image(file, STORED_IMAGE_SIZE), "rgb")
            full_frame = load_full_frame(file)  # a small box needs the full resolution
            return crop_to_box(full_frame, corners)[0] if name == BACKGROUND else Boxed(full_frame, corners)

        files, skipped_names = filter_image_files(open_uploads(uploads))
        enrollment, undo = mutator.enroll_images(name, decoder.decode_files(decode_file, files), anchor_id)
        undo_request.register_action(undo)
        return enrollment.model_copy(update={"passed_over": skipped_names})

    @router.post("/enroll", name="enroll")
    def enroll_images(
        name: ClassName,
        uploads: ImageUploads,
        undo_request: UndoRequest,
        box: BoxText = None,
        anchor_id: AnchorId = None,
    ) -> Enrollment:
        """Add images to the class `name`, which may be new. If one is unreadable, none is added.

        Hidden and system files are skipped.
        """
        return enroll_uploads(name, uploads, undo_request, box, anchor_id)

    @router.post("/background")
    def enroll_background(uploads: ImageUploads, undo_request: UndoRequest, box: BoxText = None) -> Enrollment:
        """Add background images, cropped to `box` if it is given. The response's `label` is empty."""
        return enroll_uploads(BACKGROUND, uploads, undo_request, box)

    @router.post("/layout", name="layout")
    def infer_layout(body: LayoutRequest) -> list[str | None]:
        """Return the class that each path suggests: empty if it is unknown, and null for a system directory."""
        return infer_class_names(body.folders)

    return router


def _parse_box(text: str) -> tuple[float, ...]:
    try:
        return tuple(validate_box(text.split(",")))
    except TcldsError as error:
        raise TcldsError("the box must be four numbers: left, top, right and bottom, as in 0.1,0.2,0.5,0.9") from error
