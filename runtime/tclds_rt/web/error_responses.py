"""Formats errors for the page's users. No message contains a server path or a command to type."""

from fastapi import Request
from fastapi.exceptions import RequestValidationError
from fastapi.responses import JSONResponse

from tclds_rt.errors import TcldsError, escape_unprintable, redact_urls
from tclds_rt.gallery.file import BusyGalleryError, GalleryAccessError, GalleryError, InvalidGalleryError
from tclds_rt.gallery.names import BACKGROUND, InvalidClassNameError
from tclds_rt.gallery.store import ClassExistsError, ClassNotFoundError, EmptyGalleryError, ImageNotFoundError
from tclds_rt.images.reading import ImageDecodeError

_FIXED_MESSAGES = {
    EmptyGalleryError: "the gallery is empty: teach a class first",
    ImageNotFoundError: "the gallery has no such photo: it may have been removed",
    BusyGalleryError: "another program is using the gallery: try again when it has finished",
    GalleryAccessError: "the gallery cannot be used: check its permissions and the free space",
    InvalidGalleryError: "the gallery is damaged, or is some other file: restore a backup",
}


def format_error(error: TcldsError) -> str:
    """Return the message that the page shows for `error`, built from its type and fields."""
    match error:
        case ClassNotFoundError(name=name):
            missing = "background photos" if name == BACKGROUND else f"class {_quote_name(name)}"
            message = f"the gallery has no {missing}: it may have been renamed or removed"
        case ClassExistsError(name=name):
            message = f"the gallery already has a class {_quote_name(name)}: remove it first, or choose another name"
        case InvalidClassNameError():
            message = f"the class name {_quote_name(error.name)} {error.reason}"
        case GalleryError():
            message = _FIXED_MESSAGES.get(type(error), error.reason)
        case ImageDecodeError():
            message = f"{error.source_name}: the image is damaged or cut short"
        case _:
            return str(error)
    return redact_urls(message)


async def handle_error(request: Request, error: Exception) -> JSONResponse:
    """Return the response for `error`. Every failure has the same JSON schema."""
    if isinstance(error, TcldsError):
        return _create_response(404 if isinstance(error, ImageNotFoundError) else 400, format_error(error))
    if isinstance(error, RequestValidationError):
        return _create_response(422, "; ".join(f"{item['loc'][-1]}: {item['msg']}" for item in error.errors()))
    if isinstance(error, OSError):  # for example, an upload has filled the disk
        return _create_response(500, f"the server cannot use its files ({error.strerror}): check its free space")
    return _create_response(500, "the server had an internal error, which its log describes: try again")


def _create_response(status_code: int, detail: str) -> JSONResponse:
    return JSONResponse({"detail": detail}, status_code)


def _quote_name(name: str) -> str:
    return f"“{escape_unprintable(name)}”"
