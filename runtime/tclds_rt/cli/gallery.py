"""The `classes`, `remove` and `rename` subcommands."""

from collections import Counter
from contextlib import closing
from typing import Annotated

import typer

from tclds_rt.cli import options
from tclds_rt.cli.printing import format_count, print_result
from tclds_rt.gallery.names import BACKGROUND, ClassNameResolver, validate_class_name
from tclds_rt.gallery.store import Gallery
from tclds_rt.gallery.thresholds import delete_thresholds, read_thresholds
from tclds_rt.terminal import print_message

_SHORT_FINGERPRINT_LENGTH = 12


def list_classes(
    thresholds: Annotated[bool, typer.Option("--thresholds", help="List the stored thresholds instead.")] = False,
    gallery: options.GalleryFile = None,
    as_json: options.Json = False,
) -> None:
    """List the classes and the number of images in each."""
    with closing(Gallery(gallery)) as store:
        if not (image_counts := store.count_images()):
            print_message(store.create_empty_error())
        stored_thresholds = read_thresholds(store.file)
        model_name, fingerprint = store.get_enrollment_model() or ("", "")
    if not thresholds:
        for label, count in image_counts.items():
            text = f"{_format_label(label)}: {format_count(count, 'image')}"
            print_result(as_json, {"label": label or None, "photos": count}, text)
    for stored in stored_thresholds:
        model = model_name if stored.model == fingerprint else stored.model[:_SHORT_FINGERPRINT_LENGTH]
        text = f"{stored.job} requires a confidence of {stored.threshold:g} with the model {model}"
        if thresholds:
            print_result(as_json, stored._asdict(), text)
        else:  # Standard output has only one line for each class.
            print_message(f"Stored threshold: {text}. `tclds-rt remove --thresholds` deletes it")


def remove_entries(
    name: Annotated[str | None, typer.Argument(help="The class to remove.")] = None,
    image_id: Annotated[
        int | None, typer.Option("--photo", help="Remove one image instead, by the id that `check` reports.")
    ] = None,
    background: Annotated[bool, typer.Option("--background", help="Remove the background images instead.")] = False,
    thresholds: Annotated[bool, typer.Option("--thresholds", help="Remove the stored thresholds instead.")] = False,
    gallery: options.GalleryFile = None,
    as_json: options.Json = False,
) -> None:
    """Erase a class and its images."""
    if (name is not None) + (image_id is not None) + background + thresholds != 1:
        raise typer.BadParameter("specify exactly one of a class name, --photo, --background and --thresholds")
    with closing(Gallery(gallery)) as store:
        if thresholds:
            count = delete_thresholds(store.file)
            print_result(as_json, {"thresholds": count}, f"removed {format_count(count, 'stored threshold')}")
            return
        if image_id is None:
            store.remove_class(BACKGROUND if name is None else validate_class_name(name))
        else:
            store.remove_image(image_id)
    description = _format_label(name or BACKGROUND) if image_id is None else f"image {image_id}"
    print_result(as_json, {"label": name, "photo": image_id}, f"removed {description}")


def rename_class(old: str, new: str, gallery: options.GalleryFile = None, as_json: options.Json = False) -> None:
    """Rename the class OLD to NEW."""
    with closing(Gallery(gallery)) as store:
        store.rename_class(old, new)
    print_result(as_json, {"renamed": old, "label": new}, f"renamed {old} to {new}")


def print_added_counts(added_counts: dict[str, int], total_counts: dict[str, int], as_json: bool) -> None:
    """Print a result for each class in `added_counts`, with its stored name and its total from `total_counts`."""
    resolver = ClassNameResolver(total_counts)
    counts_by_label = Counter[str]()
    for name, added_count in added_counts.items():
        counts_by_label[resolver.resolve_name(name)] += added_count
    for label, added_count in counts_by_label.items():
        total_count = total_counts.get(label, 0)
        text = f"{_format_label(label)}: {format_count(added_count, 'image')} added, {total_count} in total"
        print_result(as_json, {"label": label or None, "added": added_count, "photos": total_count}, text)


def _format_label(label: str) -> str:
    return label or "(background)"
