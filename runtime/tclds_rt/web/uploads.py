"""Adapts uploaded files to the image reader. A client's file name is never used as a path."""

from collections.abc import Sequence
from pathlib import PurePosixPath
from typing import Annotated

from fastapi import File, UploadFile

from tclds_rt.errors import TcldsError
from tclds_rt.images.directories import IMAGE_SUFFIXES, is_hidden_or_system_name
from tclds_rt.images.reading import OpenFile

UPLOAD_FIELD = "photos"
MAX_UPLOAD_FILES = 1000  # enforced by Starlette's form parser
_MAX_NAMES_IN_MESSAGE = 3

ImageUploads = Annotated[list[UploadFile], File(alias=UPLOAD_FIELD, description="Image files.")]


def open_uploads(uploads: Sequence[UploadFile]) -> list[OpenFile]:
    return [OpenFile(upload.filename or f"file {number}", upload.file) for number, upload in enumerate(uploads, 1)]


def filter_image_files(files: Sequence[OpenFile]) -> tuple[list[OpenFile], list[str]]:
    """Return the images among `files`, and the names of the skipped files."""
    skipped_names = [file.name for file in files if _should_skip(file.name)]
    if len(skipped_names) == len(files):
        examples = ", ".join(skipped_names[:_MAX_NAMES_IN_MESSAGE])
        raise TcldsError(f"no images were sent, only hidden, system or non-image files: {examples}")
    return [file for file in files if not _should_skip(file.name)], skipped_names


def _should_skip(name: str) -> bool:
    """Return whether `name` is hidden, a system file, or a file in a directory that lacks an image suffix."""
    path = PurePosixPath(name)
    inner_parts = path.parts[1:]
    if any(map(is_hidden_or_system_name, inner_parts or path.parts)):
        return True
    return bool(inner_parts) and path.suffix.lower() not in IMAGE_SUFFIXES
