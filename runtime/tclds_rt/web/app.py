"""Assembles the FastAPI application: the page, the API and the middleware."""

from contextlib import suppress
from pathlib import Path

from fastapi import APIRouter, Depends, FastAPI, Security
from fastapi.exceptions import RequestValidationError
from fastapi.responses import FileResponse, JSONResponse
from fastapi.security import HTTPBearer
from fastapi.staticfiles import StaticFiles

from tclds_rt.classifier import Classifier
from tclds_rt.errors import TcldsError
from tclds_rt.gallery.store import Gallery
from tclds_rt.images.boxes import Box
from tclds_rt.images.directories import IMAGE_SUFFIXES
from tclds_rt.web.access import AccessMiddleware
from tclds_rt.web.body_limit import BodyLimitMiddleware
from tclds_rt.web.camera_routes import create_camera_router
from tclds_rt.web.decoding import DecoderPool
from tclds_rt.web.enrollment_routes import create_enrollment_router
from tclds_rt.web.error_responses import handle_error
from tclds_rt.web.gallery_routes import create_gallery_router
from tclds_rt.web.inference_routes import create_inference_router
from tclds_rt.web.mutations import GalleryMutator
from tclds_rt.web.schemas import ErrorResponse, ServerStatus
from tclds_rt.web.shared_camera import SharedCamera
from tclds_rt.web.undo import UndoRegistry
from tclds_rt.web.unknown_parameters import reject_unknown_parameters
from tclds_rt.web.uploads import MAX_UPLOAD_FILES

_PAGE_DIRECTORY = Path(__file__).parent / "page"


def create_app(
    classifier: Classifier,
    gallery_path: Path | None,
    camera: SharedCamera | None = None,
    *,
    roi: Box | None = None,
    token: str | None = None,
    max_upload_bytes: int,
) -> FastAPI:
    """Return the application that serves `classifier`, which was opened with `gallery_path`.

    `roi` applies to the frames of `camera`. Without a `token`, only loopback host names are served. The caller closes
    `classifier` and `camera`.
    """
    mutator = GalleryMutator(classifier, Gallery(gallery_path, validate=False).path)
    decoder = DecoderPool(classifier.threads)
    api = APIRouter(
        # This only documents the token in the OpenAPI schema. `AccessMiddleware` enforces it.
        dependencies=[Security(HTTPBearer(auto_error=False))] if token else [],
        responses={"4XX": {"model": ErrorResponse, "description": "The request was rejected, and changed nothing."}},
        generate_unique_id_function=lambda route: route.name,  # generated clients use it as the method's name
    )

    @api.get("/status", name="status")
    def get_status() -> ServerStatus:
        """Return the server's model, gallery, camera and upload limits."""
        origin = None
        with suppress(TcldsError):  # the gallery's routes report the error
            origin = classifier.origin
        return ServerStatus(
            model=origin.model if origin else None,
            gallery=origin.gallery if origin else None,
            backend=classifier.summary,
            camera=camera.name if camera else None,
            max_upload_bytes=max_upload_bytes,
            max_upload_files=MAX_UPLOAD_FILES,
            image_suffixes=sorted(IMAGE_SUFFIXES),
        )

    api.include_router(create_inference_router(classifier, decoder))
    api.include_router(create_enrollment_router(mutator, decoder))
    api.include_router(create_gallery_router(classifier, mutator))
    if camera:
        corners = tuple(roi) if roi else None  # error messages would show the repr of a Box
        api.include_router(create_camera_router(classifier, mutator, camera, corners))

    # Without `openapi_url`, no FastAPI release adds its documentation pages, which load from a CDN.
    app = FastAPI(title="tclds", version="1", openapi_url=None)
    app.add_route("/openapi.json", lambda request: JSONResponse(app.openapi()), include_in_schema=False)
    app.state.undo_registry = UndoRegistry()
    app.include_router(api, prefix="/api", dependencies=[Depends(reject_unknown_parameters)])
    app.add_route("/", lambda request: FileResponse(_PAGE_DIRECTORY / "index.html"), include_in_schema=False)
    app.mount("/page", StaticFiles(directory=_PAGE_DIRECTORY))
    for error_type in (TcldsError, RequestValidationError, OSError, Exception):
        app.add_exception_handler(error_type, handle_error)
    app.add_middleware(BodyLimitMiddleware, max_upload_bytes=max_upload_bytes)
    app.add_middleware(AccessMiddleware, token=token)  # the last middleware added is the outermost
    return app
