"""The `backup` and `merge` subcommands."""

from contextlib import ExitStack, closing
from pathlib import Path
from typing import Annotated

import typer

from tclds_rt.cli import options
from tclds_rt.cli.gallery import print_added_counts
from tclds_rt.cli.printing import format_count, print_result
from tclds_rt.files import expand_user_path
from tclds_rt.gallery import copying
from tclds_rt.gallery.store import Gallery


def back_up_gallery(
    file: Annotated[Path, typer.Argument(help="The backup file to write.")],
    force: Annotated[bool, typer.Option("--force", help="Replace FILE if it is an existing gallery.")] = False,
    gallery: options.GalleryFile = None,
    as_json: options.Json = False,
) -> None:
    """Copy the gallery, even while it is in use."""
    with closing(Gallery(gallery)) as store:
        image_count = sum(copying.back_up_gallery(store, expand_user_path(file), replace=force).values())
    text = f"copied {format_count(image_count, 'image')} to {file}"
    print_result(as_json, {"backup": str(file), "photos": image_count}, text)


def merge_galleries(
    files: Annotated[list[Path], typer.Argument(help="The source galleries. They are not modified.")],
    gallery: options.GalleryFile = None,
    as_json: options.Json = False,
) -> None:
    """Add the images of other galleries to the gallery. Classes with the same name are merged."""
    with ExitStack() as stack:
        target, *sources = (stack.enter_context(closing(Gallery(path))) for path in (gallery, *files))
        added_counts = copying.merge_galleries(target, sources)
        total_counts = target.count_images()
    print_added_counts(added_counts, total_counts, as_json)
