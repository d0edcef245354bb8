"""The page's error messages, which are built from the fields of typed errors."""

import copy
import pickle
from pathlib import Path

import pytest

from tclds_rt.gallery.file import BusyGalleryError, GalleryAccessError, GalleryError, InvalidGalleryError
from tclds_rt.gallery.names import BACKGROUND, InvalidClassNameError
from tclds_rt.gallery.store import ClassExistsError, ClassNotFoundError, EmptyGalleryError, ImageNotFoundError
from tclds_rt.images.reading import ImageDecodeError
from tclds_rt.recognition.support import GalleryChangedError
from tclds_rt.video.errors import CameraUnavailableError, VideoReadError
from tclds_rt.web.error_responses import format_error

GALLERY_PATH = Path("/srv/private/parts.gallery")
URL = "rtsp://admin:secret@camera/stream"
GALLERY_ERRORS = [
    GalleryError(GALLERY_PATH, "the gallery is closed"),
    GalleryChangedError(GALLERY_PATH, "the gallery has just changed"),
    BusyGalleryError(GALLERY_PATH, "database is locked"),
    GalleryAccessError(GALLERY_PATH, "Permission denied"),
    InvalidGalleryError(GALLERY_PATH, "not a tclds gallery"),
    EmptyGalleryError(GALLERY_PATH),
    ImageNotFoundError(GALLERY_PATH, 7),
    ClassNotFoundError(GALLERY_PATH, BACKGROUND),
    ClassNotFoundError(GALLERY_PATH, URL),
    ClassExistsError(GALLERY_PATH, URL),
]
OTHER_ERRORS = [
    InvalidClassNameError(URL, "is not valid text"),
    ImageDecodeError(URL, "truncated"),
    VideoReadError(URL, "the video is cut short"),
    CameraUnavailableError(URL, "check the address"),
]


@pytest.mark.parametrize("error", GALLERY_ERRORS)
def test_gallery_message_omits_path_and_command(error):
    assert str(GALLERY_PATH) in str(error)
    assert GALLERY_PATH.name not in format_error(error)
    assert "tclds-rt" not in format_error(error)


@pytest.mark.parametrize("error", GALLERY_ERRORS + OTHER_ERRORS)
def test_message_omits_url_password(error):
    assert "secret" not in str(error) + format_error(error)


@pytest.mark.parametrize("error", GALLERY_ERRORS + OTHER_ERRORS)
def test_error_survives_copy_and_pickle(error):
    for clone in (copy.copy(error), copy.deepcopy(error), pickle.loads(pickle.dumps(error))):
        assert (type(clone), str(clone), vars(clone)) == (type(error), str(error), vars(error))
