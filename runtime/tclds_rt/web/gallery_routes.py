"""The routes that list, rename and remove the gallery's classes and images."""

from fastapi import APIRouter, HTTPException, Request, Response

from tclds_rt.classifier import Classifier
from tclds_rt.errors import TcldsError
from tclds_rt.gallery.names import BACKGROUND
from tclds_rt.images import context
from tclds_rt.images.frames import Frame
from tclds_rt.quality.check import GalleryCheck
from tclds_rt.web.error_responses import format_error
from tclds_rt.web.mutations import GalleryMutator
from tclds_rt.web.parameters import ClassName, ImageId
from tclds_rt.web.previews import JPEG_RESPONSES, create_heat_map, create_jpeg_response, create_preview
from tclds_rt.web.schemas import GalleryClass, ImageDetails, Preview, RenameRequest
from tclds_rt.web.undo import UNDO_HEADER, UndoRequest

_THUMBNAIL_SIZE = 192


def create_gallery_router(classifier: Classifier, mutator: GalleryMutator) -> APIRouter:
    router = APIRouter(tags=["gallery"])

    @router.get("/classes", name="classes")
    def list_classes() -> list[GalleryClass]:
        """Return all classes, sorted by name, including the changes of other processes."""
        with mutator.open_gallery() as gallery:
            box_ids = gallery.get_context_versions()
        return [
            GalleryClass(name=name, photos=image_ids, boxes=[id for id in image_ids if id in box_ids])
            for name, image_ids in classifier.photo_ids.items()
        ]

    @router.patch("/classes", status_code=204)
    def rename_class(name: ClassName, body: RenameRequest, undo_request: UndoRequest) -> None:
        """Rename the class `name`. This fails if another class has the new name."""
        undo_request.register_action(mutator.rename_class(name, body.name))

    @router.delete("/classes", status_code=204)
    def remove_class(name: ClassName, undo_request: UndoRequest) -> None:
        """Erase the class `name` and its images."""
        undo_request.register_action(mutator.remove_class(name, undo_request.undoable))

    @router.get("/background", name="background")
    def list_background_ids() -> list[int]:
        """Return the ids of the background images, oldest first."""
        return classifier.background_ids

    @router.delete("/background", status_code=204)
    def remove_background(undo_request: UndoRequest) -> None:
        """Erase all background images."""
        undo_request.register_action(mutator.remove_class(BACKGROUND, undo_request.undoable))

    @router.get("/photos/{id}", name="thumbnail", response_class=Response, responses=JPEG_RESPONSES)
    def get_thumbnail(id: ImageId) -> Response:
        """Return a JPEG thumbnail of the image `id`."""
        return create_jpeg_response(Frame(classifier.photo(id), "rgb"), _THUMBNAIL_SIZE)

    @router.get("/photos/{id}/selection", name="selection")
    def get_selection(id: ImageId) -> Preview:
        """Return the image `id` with a heat map of the regions selected as its object. A background image has none."""
        image = Frame(classifier.photo(id), "rgb")
        heat_map = None if id in classifier.background_ids else create_heat_map(classifier.selection(id))
        return create_preview(image, heat_map)

    @router.get("/photos/{id}/details", name="details")
    def get_image_details(id: ImageId) -> ImageDetails:
        """Return what is stored for the image `id` besides its pixels."""
        with mutator.open_gallery() as gallery:
            source = gallery.get_image_source(id)
            return ImageDetails(source=source, has_context=id in gallery.get_context_versions())

    @router.get("/photos/{id}/context", name="context", response_class=Response, responses=JPEG_RESPONSES)
    def get_context(id: ImageId) -> Response:
        """Return a JPEG of all pixels that are stored around the box of the image `id`."""
        if (pixels := classifier.photo_context(id)) is None:
            raise HTTPException(404, "that photo was enrolled without a box, so it has no context")
        return create_jpeg_response(Frame(pixels, "rgb"), context.MAX_FRAME_SIZE, context.JPEG_QUALITY)

    @router.delete("/photos/{id}", name="remove_photo", status_code=204)
    def remove_image(id: ImageId, undo_request: UndoRequest) -> None:
        """Erase the image `id`, and its class if that becomes empty."""
        undo_request.register_action(mutator.remove_image(id, undo_request.undoable))

    @router.get("/check", name="check")
    def check_gallery() -> GalleryCheck:
        """Return each class's accuracy, the confused classes, the outlier images, and advice."""
        return classifier.check()

    @router.post("/undo/{id}", name="undo", status_code=204)
    def undo_mutation(id: str, request: Request) -> None:
        """Undo a change that was sent with `undoable=true`. A removal can be undone for one minute.

        A rejected request has an `Undo` header if it can be retried.
        """
        registry = request.app.state.undo_registry
        try:
            registry.run_action(id)
        except TcldsError as error:
            headers = {UNDO_HEADER: id} if registry.has_action(id) else None
            raise HTTPException(400, format_error(error), headers) from error

    return router
