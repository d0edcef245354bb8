"""The `images` subcommand."""

from contextlib import closing
from pathlib import Path
from typing import Annotated

import typer

from tclds_rt.cli import options
from tclds_rt.cli.printing import print_result
from tclds_rt.errors import TcldsError
from tclds_rt.files import create_private_directory, expand_user_path
from tclds_rt.gallery.store import Gallery


def save_images(
    directory: Annotated[Path, typer.Argument(help="A new or empty directory for the JPEG files.")],
    gallery: options.GalleryFile = None,
    as_json: options.Json = False,
) -> None:
    """Write out every pixel that the gallery stores: each image, and the context around each box."""
    directory = expand_user_path(directory)
    if directory.exists() and any(directory.iterdir()):
        raise TcldsError(f"{directory} is not empty: specify a new directory")
    with closing(Gallery(gallery)) as store, store.file.snapshot():
        create_private_directory(directory)
        for label, image_ids in store.get_image_ids().items():
            for image_id in image_ids:
                jpegs = {f"{image_id}.jpg": store.get_jpeg(image_id)}  # Named by id: a label may not be a file name.
                if context := store.get_context(image_id):
                    jpegs[f"{image_id}-context.jpg"] = context.jpeg
                for file_name, jpeg in jpegs.items():
                    (directory / file_name).write_bytes(jpeg)
                record = {"label": label or None, "id": image_id, "files": [str(directory / name) for name in jpegs]}
                print_result(as_json, record, f"{label or '(background)'}: {', '.join(jpegs)}")
