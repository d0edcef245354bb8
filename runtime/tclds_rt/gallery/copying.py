"""Backs up and merges galleries, which may be in use. Neither operation loads a model."""

import logging
import os
import sqlite3
import stat
from collections import Counter
from collections.abc import Sequence
from contextlib import ExitStack, closing
from pathlib import Path

from tclds_rt.errors import TcldsError
from tclds_rt.files import replace_atomically
from tclds_rt.gallery.contexts import migrate_scenes
from tclds_rt.gallery.file import GalleryFile
from tclds_rt.gallery.names import BACKGROUND, ClassNameResolver, normalize_class_name, validate_class_name
from tclds_rt.gallery.store import (
    IMAGES_JOIN_CLASSES,
    Gallery,
    check_gallery_limits,
    insert_image,
    record_model,
)
from tclds_rt.gallery.thresholds import read_thresholds, record_threshold_classes, write_threshold

log = logging.getLogger(__name__)


def back_up_gallery(gallery: Gallery, path: Path, replace: bool = False) -> dict[str, int]:
    """Copy a consistent snapshot of `gallery` to `path`, and return the copy's image count for each class.

    An existing gallery at `path` is overwritten only if `replace` is True.
    """
    _require_different_files(gallery.path, path)
    backup_file = GalleryFile(path.absolute())
    with gallery.file.snapshot() as snapshot, closing(backup_file):
        if replace and path.exists():
            backup_file.overwrite_with(snapshot)
        else:
            with backup_file.translate_errors(), replace_atomically(backup_file.path) as partial_path:
                if os.path.lexists(path):
                    raise TcldsError(f"{path} exists: choose another name, or pass --force to replace a gallery")
                partial_path.touch(
                    stat.S_IMODE(gallery.path.stat().st_mode) | stat.S_IWUSR
                )  # As private as the source.
                with closing(sqlite3.connect(partial_path)) as database:
                    database.execute("PRAGMA journal_mode = OFF")
                    snapshot.backup(database)
                    with database:
                        is_migrated = migrate_scenes(database)
                    if is_migrated:
                        database.execute("VACUUM")  # Purges the full frames.
                # SQLite would replay a deleted gallery's journal into the copy.
                Path(f"{path}-journal").unlink(missing_ok=True)
        return gallery.count_images()


def merge_galleries(gallery: Gallery, sources: Sequence[Gallery]) -> dict[str, int]:
    """Add the images of `sources` to `gallery` in one transaction, and return the number of new ones for each class.

    Classes with equivalent names are merged.
    """
    for source in sources:
        _require_different_files(gallery.path, source.path)
    with ExitStack() as snapshots:
        for source in sources:
            snapshots.enter_context(source.file.snapshot())
        keys_by_source = [_read_image_keys(source) for source in sources]
        with gallery.file.transaction() as database:
            record_threshold_classes(database)
            class_names = set(gallery.count_images())
            if not class_names and (model := next(filter(None, map(Gallery.get_enrollment_model, sources)), None)):
                record_model(database, *model)
            _copy_thresholds(database, sources, is_exact_copy=not class_names and len(sources) == 1)
            name_maps = []
            incoming_keys = set()
            for keys in keys_by_source:
                name_map = _map_class_names({name for name, _ in keys}, class_names)
                name_maps.append(name_map)
                class_names.update(name_map.values())
                incoming_keys |= {(name_map[name], digest) for name, digest in keys}
            added_counts = {name: 0 for name, _ in sorted(incoming_keys)}
            total_counts = dict.fromkeys(added_counts, 0) | gallery.count_images()
            for name, _ in incoming_keys - _read_image_keys(gallery):
                added_counts[name] += 1
                total_counts[name] += 1
            check_gallery_limits(total_counts)  # Before any image is copied.
            for source, name_map in zip(sources, name_maps, strict=True):
                for name, image_ids in source.get_image_ids().items():
                    for image in source.read_stored_images(image_ids):
                        insert_image(database, name_map[name], *image)
            snapshots.close()  # Before the commit, or two galleries that merge each other would deadlock.
    return added_counts


def _copy_thresholds(database: sqlite3.Connection, sources: Sequence[Gallery], is_exact_copy: bool) -> None:
    """Copy the thresholds of `sources` only if `is_exact_copy`, since each was measured on its gallery's images."""
    for source in sources:
        thresholds = read_thresholds(source.file)
        if is_exact_copy:
            for threshold in thresholds:
                write_threshold(database, *threshold)
        elif thresholds:
            log.info("The thresholds of %s are not merged: `tclds-rt evaluate` chooses new ones", source.path)


def _map_class_names(source_names: set[str], existing_names: set[str]) -> dict[str, str]:
    """Return the target class for each of `source_names`. Equivalent names within one source stay separate."""
    resolver = ClassNameResolver(existing_names)
    normalized_counts = Counter(map(normalize_class_name, source_names))
    name_map = {}
    for name in source_names:
        normalized_name = normalize_class_name(name)
        is_unambiguous = normalized_name and normalized_counts[normalized_name] == 1
        name_map[name] = resolver.resolve_name(name) if is_unambiguous else name
    return name_map


def _read_image_keys(gallery: Gallery) -> set[tuple[str, str]]:
    """Return the class name and the digest of each image in `gallery`, after validating the names."""
    keys = set(gallery.file.query(f"SELECT name, CAST(digest AS TEXT) FROM {IMAGES_JOIN_CLASSES}"))
    try:
        for name in {name for name, _ in keys} - {BACKGROUND}:
            validate_class_name(name)
    except TcldsError as error:
        raise gallery.file.create_corruption_error(error) from error
    return keys


def _require_different_files(gallery_path: Path, other_path: Path) -> None:
    if gallery_path.exists() and other_path.exists() and gallery_path.samefile(other_path):
        raise TcldsError(f"{other_path} is the gallery itself: specify a different file")
