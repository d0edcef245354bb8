"""The `check` subcommand."""

import dataclasses
import io
import os
from contextlib import closing, suppress
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from tclds_rt.cli import options
from tclds_rt.cli.model_options import ModelOptions, add_model_options
from tclds_rt.cli.new_files import write_new_file
from tclds_rt.cli.printing import print_class_table, print_json
from tclds_rt.errors import TcldsError, escape_unprintable
from tclds_rt.gallery.store import Gallery
from tclds_rt.terminal import print_message

if TYPE_CHECKING:
    from PIL import Image

    from tclds_rt.quality.check import GalleryCheck

# This EXIF entry distinguishes an earlier report, which may be replaced, from any other image.
_EXIF_SOFTWARE_TAG = 0x0131
_EXIF_SOFTWARE_NAME = "tclds-rt check"


@add_model_options
def check_gallery(
    model_options: ModelOptions,
    sheet_path: Annotated[
        Path | None, typer.Option("--save", help="Also draw the report to this .png or .jpg file.")
    ] = None,
    gallery: options.GalleryFile = None,
    as_json: options.Json = False,
) -> None:
    """Cross-validate the gallery: report per-class accuracy, confusions, outlier images and advice."""
    if sheet_path:
        if sheet_path.suffix.lower() not in (".png", ".jpg", ".jpeg"):
            raise typer.BadParameter(f"--save must be a .png or .jpg file, not {sheet_path}")
        _require_replaceable(sheet_path)
    with closing(Gallery(gallery)) as store:
        store.require_classes()
    with model_options.open_classifier(gallery, image_count=0) as classifier:
        report = classifier.check()
        if sheet_path:
            from tclds_rt.cli.check_sheet import draw_check_sheet

            _save_sheet(draw_check_sheet(report, classifier.photo, classifier.selection), sheet_path)
            print_message(f"Wrote {sheet_path}")
    if as_json:
        print_json(dataclasses.asdict(report))
    else:
        _print_report(report)


def _require_replaceable(path: Path) -> None:
    """Raise `TcldsError` if `path` exists and is not an earlier report."""
    from PIL import Image

    if not os.path.lexists(path):
        return
    with suppress(OSError, Image.DecompressionBombError), Image.open(path) as image:
        if image.getexif().get(_EXIF_SOFTWARE_TAG) == _EXIF_SOFTWARE_NAME:
            return
    raise TcldsError(f"{path} already exists, and is not an earlier report: choose another name")


def _save_sheet(sheet: "Image.Image", path: Path) -> None:
    exif = sheet.getexif()
    exif[_EXIF_SOFTWARE_TAG] = _EXIF_SOFTWARE_NAME
    buffer = io.BytesIO()
    sheet.save(buffer, "PNG" if path.suffix.lower() == ".png" else "JPEG", exif=exif)
    _require_replaceable(path)  # The file may have appeared during the check, which can take minutes.
    path.unlink(missing_ok=True)
    write_new_file(path, buffer.getvalue())


def _print_report(report: "GalleryCheck") -> None:
    rows = (
        (row.label, str(len(row.photos)), "-" if row.accuracy is None else f"{row.accuracy:.0%}", row.advice)
        for row in report.classes
    )
    print_class_table(rows, numeric_titles=("images", "accuracy"), text_titles=("advice",))
    for confusion in report.confusions:
        print(escape_unprintable(f"confused: {' and '.join(confusion.labels)}, in {confusion.photos} of their images"))
    outliers = [(row.label, image) for row in report.classes for image in row.photos if image.odd]
    for label, image in outliers:
        source = f" ({image.source})" if image.source else ""
        prediction = image.looks_like or "unknown"
        print(escape_unprintable(f"outlier: image {image.id}{source} of {label} is classified as {prediction}"))
    if outliers:
        _, first_outlier = outliers[0]
        print(f"To remove an image: tclds-rt remove --photo {first_outlier.id}")
