"""The gallery: classes, their images, and the images' descriptors."""

import itertools
import json
import numbers
import os
import sqlite3
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from tclds_rt.errors import TcldsError
from tclds_rt.files import expand_user_path, get_default_gallery_path
from tclds_rt.gallery import contexts
from tclds_rt.gallery.file import LOCK_TIMEOUT_SECONDS, GalleryError, GalleryFile
from tclds_rt.gallery.names import BACKGROUND, ClassNameResolver, validate_class_name
from tclds_rt.gallery.revisions import Revision, read_revision
from tclds_rt.gallery.thresholds import (
    delete_outdated_thresholds,
    read_thresholds,
    record_threshold_classes,
    write_threshold,
)
from tclds_rt.images.context import Context
from tclds_rt.limits import MAX_CLASSES, MAX_IMAGES_PER_CLASS

IMAGES_JOIN_CLASSES = "photos JOIN classes ON photos.class = classes.id"
_FROM_SELECTED_DESCRIPTORS = "FROM descriptors WHERE photo IN (SELECT value FROM json_each(?)) AND model = ?"
_SQLITE_INTEGER_LIMIT = 2**63


class EmptyGalleryError(GalleryError):
    """No class has been enrolled."""

    def __init__(self, path: Path) -> None:
        message = f"the gallery {path} is empty: add a class with `tclds-rt enroll --class NAME IMAGES`"
        super().__init__(path, "the gallery is empty", message)


class ImageNotFoundError(GalleryError):
    """The gallery has no image with the id `image_id`."""

    def __init__(self, path: Path, image_id: object) -> None:
        message = f"{path} has no image with id {image_id!r}: `tclds-rt check --json` lists the ids"
        super().__init__(path, "the image does not exist", message)
        self.image_id = image_id


class ClassNotFoundError(GalleryError):
    """The gallery has no class `name`, which may be `BACKGROUND`."""

    def __init__(self, path: Path, name: str) -> None:
        missing = "background images" if name == BACKGROUND else f"class {name!r}"
        message = f"{path} has no {missing}: `tclds-rt classes` lists its classes"
        super().__init__(path, "the class does not exist", message)
        self.name = name


class ClassExistsError(GalleryError):
    """The gallery already has a class `name`."""

    def __init__(self, path: Path, name: str) -> None:
        message = f"{path} already has a class {name!r}: remove it first, or choose another name"
        super().__init__(path, "the class already exists", message)
        self.name = name


class NewImage(NamedTuple):
    """An image to add to a gallery."""

    digest: str
    """A hash of its pixels, which identifies duplicates."""
    source: str
    """The file that it came from, or an empty string."""
    jpeg: bytes
    descriptors: bytes
    context: Context | None = None


class StoredImage(NamedTuple):
    """Everything that a gallery stores about an image, except its id and class."""

    digest: str
    source: str
    jpeg: bytes
    descriptors: list[tuple[str, bytes]]
    """Pairs of a model's fingerprint and its descriptors."""
    context: Context | None

    @property
    def byte_count(self) -> int:
        context_bytes = len(self.context.jpeg) if self.context else 0
        return len(self.jpeg) + sum(len(data) for _, data in self.descriptors) + context_bytes


class Insertion(NamedTuple):
    """What inserting one image changed."""

    image_id: int
    digest: str
    is_new: bool
    has_new_context: bool


class AddedImages(NamedTuple):
    """The result of adding images to one class.

    Attributes:
        label: The stored name of the class that received the images.
        digests: Each new image's content hash, by id. Ids alone can be reused if the gallery file is replaced.
        image_count: The number of images in the class after the addition.
        context_count: The number of images that the class already had as close-ups, and that gained a context.
        other_labels: The other classes that contain one of the new images. An empty name is the background.
    """

    label: str
    digests: dict[int, str]
    image_count: int
    context_count: int
    other_labels: list[str]

    @property
    def ids(self) -> list[int]:
        """The ids of the new images, oldest first. Duplicates of images in the class are omitted."""
        return list(self.digests)


class Gallery:
    """Thread-safe access to the gallery at `path`, or the default one. Reading never creates or modifies the file.

    `read_timeout` is the number of seconds that a read waits for a lock. With `validate`, a corrupt or foreign file
    is rejected on construction. A `fingerprint` parameter identifies the model that descriptors belong to.
    """

    def __init__(
        self,
        path: str | os.PathLike[str] | None = None,
        read_timeout: float = LOCK_TIMEOUT_SECONDS,
        validate: bool = True,
    ) -> None:
        self.path = expand_user_path(path or get_default_gallery_path())
        self.file = GalleryFile(self.path, read_timeout)
        if validate:
            self.count_images()

    def count_images(self) -> dict[str, int]:
        """Return the number of images in each class, including `BACKGROUND`, sorted by name."""
        return dict(self.file.query(f"SELECT name, count(*) FROM {IMAGES_JOIN_CLASSES} GROUP BY name ORDER BY name"))

    def create_name_resolver(self) -> ClassNameResolver:
        """Return a resolver for the class names that are stored now."""
        return ClassNameResolver(name for (name,) in self.file.query("SELECT name FROM classes"))

    def get_revision(self) -> Revision:
        """Return the file's current revision, without taking a lock."""
        with self.file.translate_errors():
            return read_revision(self.path)

    def get_enrollment_model(self) -> tuple[str, str] | None:
        """Return the name or directory, and the fingerprint, of the last model that enrolled. Old files have None."""
        if not self.file.has_table("model"):
            return None
        for name, fingerprint in self.file.query("SELECT CAST(name AS BLOB), CAST(fingerprint AS TEXT) FROM model"):
            if name and b"\0" not in name:
                return os.fsdecode(name), fingerprint
        return None

    def get_thresholds(self, fingerprint: str) -> dict[str, float]:
        """Return the stored thresholds for the model `fingerprint`, keyed by task: "classify" or "find"."""
        return {row.job: row.threshold for row in read_thresholds(self.file) if row.model == fingerprint}

    def store_threshold(self, fingerprint: str, task: str, value: float | None) -> None:
        """Store `value` as the threshold for the model `fingerprint` and `task`. None deletes it."""
        if value is not None or task in self.get_thresholds(fingerprint):
            self.require_classes()
            with self.file.transaction() as database:
                write_threshold(database, fingerprint, task, value)
                record_threshold_classes(database)

    def get_oldest_fingerprint(self) -> str | None:
        """Return the fingerprint of the model with the oldest descriptors, or None if there are none."""
        rows = self.file.query("SELECT model FROM descriptors ORDER BY rowid LIMIT 1")
        return rows[0][0] if rows else None

    def has_all_descriptors(self, fingerprint: str) -> bool:
        """Return whether there are images, and all have descriptors from the model `fingerprint`."""
        statement = "SELECT count(*) > 0 AND count(*) = (SELECT count(*) FROM photos) FROM descriptors WHERE model = ?"
        return self.file.query(statement, fingerprint) == [(1,)]

    def get_digests(self) -> dict[str, dict[str, bool]]:
        """Return whether each image has a context, keyed by class name and then by the image's digest."""
        context_versions = self.get_context_versions()
        digests: dict[str, dict[str, bool]] = {}
        for name, image_id, digest in self.list_images():
            digests.setdefault(name, {})[digest] = image_id in context_versions
        return digests

    def list_images(self) -> list[tuple[str, int, str]]:
        """Return each image's class name, id and digest, in an order that is independent of enrollment order."""
        return self.file.query(f"SELECT name, photos.id, digest FROM {IMAGES_JOIN_CLASSES} ORDER BY name, digest")

    def get_descriptors(self, image_ids: Sequence[int], fingerprint: str) -> dict[str, bytes]:
        """Return the existing descriptors of `image_ids` for `fingerprint`, by digest, since a restore changes ids."""
        statement = f"SELECT (SELECT digest FROM photos WHERE id = photo), data {_FROM_SELECTED_DESCRIPTORS}"
        return dict(self.file.query(statement, json.dumps(image_ids), fingerprint))

    def find_missing_descriptors(self, image_ids: Sequence[int], fingerprint: str, byte_count: int) -> list[int]:
        """Return those of `image_ids` that lack descriptors of `byte_count` bytes from the model `fingerprint`."""
        statement = f"SELECT photo, length(data) {_FROM_SELECTED_DESCRIPTORS}"
        byte_counts = dict(self.file.query(statement, json.dumps(image_ids), fingerprint))
        return [image_id for image_id in image_ids if byte_counts.get(image_id) != byte_count]

    def get_image_ids(self) -> dict[str, list[int]]:
        """Return the image ids of each class, oldest first."""
        image_ids: dict[str, list[int]] = {}
        statement = f"SELECT name, photos.id FROM {IMAGES_JOIN_CLASSES} ORDER BY name, photos.id"
        for name, image_id in self.file.query(statement):
            image_ids.setdefault(name, []).append(image_id)
        return image_ids

    def get_image_sources(self) -> dict[int, str]:
        """Return the file that each image came from, or an empty string, keyed by id."""
        return dict(self.file.query("SELECT id, source FROM photos"))

    def get_jpeg(self, image_id: int) -> bytes:
        """Return the stored JPEG of `image_id`, or raise `ImageNotFoundError`."""
        return self._get_image_row("jpeg", image_id)[0]

    def get_jpegs(self, image_ids: Sequence[int]) -> dict[str, bytes]:
        """Return the JPEGs of those of `image_ids` that exist, keyed by digest."""
        statement = "SELECT digest, jpeg FROM photos WHERE id IN (SELECT value FROM json_each(?))"
        return dict(self.file.query(statement, json.dumps(image_ids)))

    def get_context(self, image_id: int) -> Context | None:
        """Return the pixels stored around the box of `image_id`, or None if it was enrolled without a box."""
        return self.file.read(lambda database: contexts.read_context(database, image_id), None)

    def get_context_versions(self) -> dict[int, int]:
        """Return a number for each image that has a context, by id, which changes when that context does."""
        return self.file.read(contexts.read_context_versions, {})

    def read_stored_images(self, image_ids: Sequence[int]) -> Iterator[StoredImage]:
        """Yield the stored data of each of `image_ids`, one at a time, because a gallery may be larger than memory."""
        for image_id in image_ids:
            descriptors = self.file.query("SELECT model, data FROM descriptors WHERE photo = ?", image_id)
            digest, source, jpeg = self._get_image_row("digest, source, jpeg", image_id)
            yield StoredImage(digest, source, jpeg, descriptors, self.get_context(image_id))

    def get_image_class(self, image_id: int | None) -> str | None:
        """Return the name of the class that contains `image_id`, or None if there is no such image."""
        rows = self.file.query(f"SELECT name FROM {IMAGES_JOIN_CLASSES} WHERE photos.id = ?", image_id)
        return rows[0][0] if rows else None

    def add_images(
        self,
        images: Mapping[str, Sequence[NewImage]],
        fingerprint: str,
        model_name: str = "",
        anchor_ids: Mapping[str, int] | None = None,
    ) -> dict[str, AddedImages]:
        """Add `images`, keyed by class name, in one transaction, and return the additions under the same keys.

        Their descriptors are from the model `fingerprint`, which is recorded under `model_name` if any image is new.
        `anchor_ids` maps a name to an existing image. That image's class is used instead of the name, so that a
        concurrent rename does not split the class.
        """
        for name in images:
            if name != BACKGROUND:
                validate_class_name(name)
        labels: dict[str, str] = {}
        insertions: dict[str, list[Insertion]] = {}
        with self.file.transaction() as database:
            record_threshold_classes(database)
            resolver = self.create_name_resolver()
            for name, class_images in images.items():
                anchor_class = self.get_image_class(anchor_ids.get(name)) if anchor_ids else None
                label = labels[name] = anchor_class or resolver.resolve_name(name)
                insertions[name] = [
                    insert_image(database, label, digest, source, jpeg, [(fingerprint, descriptors)], context)
                    for digest, source, jpeg, descriptors, context in itertools.starmap(NewImage, class_images)
                ]
            counts = self.count_images()
            check_gallery_limits(counts)
            new_digests = {
                name: {insertion.image_id: insertion.digest for insertion in group if insertion.is_new}
                for name, group in insertions.items()
            }
            if model_name and any(new_digests.values()):
                record_model(database, model_name, fingerprint)
            labels_by_digest = self._find_shared_images()
        results = {}
        for name, label in labels.items():
            digests = new_digests[name]
            other_labels = {other for digest in digests.values() for other in labels_by_digest.get(digest, ())}
            context_count = sum(insertion.has_new_context and not insertion.is_new for insertion in insertions[name])
            results[name] = AddedImages(
                label, digests, counts.get(label, 0), context_count, sorted(other_labels - {label})
            )
        return results

    def store_descriptors(self, descriptors: Mapping[str, bytes], fingerprint: str) -> None:
        """Store `descriptors`, keyed by image digest, for the model `fingerprint`. Other models' are retained."""
        with self.file.transaction(migrate=False) as database:  # Inference alone never changes a file's format.
            rows = [
                (image_id, fingerprint, descriptors[digest])
                for _, image_id, digest in self.list_images()
                if digest in descriptors
            ]
            database.executemany("INSERT OR REPLACE INTO descriptors VALUES (?, ?, ?)", rows)

    def remove_class(self, name: str) -> None:
        """Erase the class `name` and its images."""
        self._get_stored_name(name)  # Fails before the transaction, which would create a missing file.
        with self.file.erasing_transaction() as database:
            statement = f"SELECT photos.id FROM {IMAGES_JOIN_CLASSES} WHERE name = ?"
            rows = database.execute(statement, [self._get_stored_name(name)])
            self._delete_images(database, [image_id for (image_id,) in rows])

    def remove_image(self, image_id: int) -> None:
        """Erase `image_id`, and its class if that becomes empty."""
        self._get_image_row("id", image_id)
        with self.file.erasing_transaction() as database:
            self._delete_images(database, self._get_image_row("id", image_id))

    def rename_class(self, old_name: str, new_name: str) -> None:
        """Rename the class `old_name` to `new_name`, which is stored without normalization."""
        self._get_stored_name(validate_class_name(old_name))
        with self.file.transaction() as database:
            old_name = self._get_stored_name(old_name)  # Again, now that no other process can remove it.
            other_names = self.count_images().keys() - {old_name}
            if validate_class_name(new_name) != old_name:
                resolved_name = ClassNameResolver(other_names).resolve_name(new_name)
                if resolved_name in other_names:
                    raise ClassExistsError(self.path, resolved_name)
            database.execute("UPDATE classes SET name = ? WHERE name = ?", [new_name, old_name])

    def require_classes(self) -> None:
        """Raise `EmptyGalleryError` if there is no class other than `BACKGROUND`."""
        if not self._has_classes():
            raise self.create_empty_error()

    def create_empty_error(self) -> TcldsError:
        return EmptyGalleryError(self.path)

    def close(self) -> None:
        self.file.close()

    def _has_classes(self) -> bool:
        return bool(self.count_images().keys() - {BACKGROUND})

    def _delete_images(self, database: sqlite3.Connection, image_ids: Sequence[int]) -> None:
        """Delete `image_ids`, their pixels in other images' contexts, and the classes and thresholds left invalid."""
        record_threshold_classes(database)
        contexts.erase_objects(database, image_ids)
        database.execute("DELETE FROM photos WHERE id IN (SELECT value FROM json_each(?))", [json.dumps(image_ids)])
        database.execute("DELETE FROM classes WHERE id NOT IN (SELECT class FROM photos)")
        delete_outdated_thresholds(database)

    def _find_shared_images(self) -> dict[str, list[str]]:
        """Return the class names of each image that several classes contain, by digest."""
        statement = f"SELECT digest, json_group_array(name) FROM {IMAGES_JOIN_CLASSES} GROUP BY 1 HAVING count(*) > 1"
        return {digest: json.loads(names) for digest, names in self.file.query(statement)}

    def _get_stored_name(self, name: str) -> str:
        """Return the stored form of the class name `name`, or raise `ClassNotFoundError`."""
        stored_name = self.create_name_resolver().resolve_name(name)
        if not self.file.query("SELECT 1 FROM classes WHERE name = ?", stored_name):
            raise ClassNotFoundError(self.path, name)
        return stored_name

    def _get_image_row(self, columns: str, image_id: int) -> tuple:
        """Return `columns` of the row of `image_id`, which may be any user input, or raise `ImageNotFoundError`."""
        is_number = isinstance(image_id, numbers.Real) and not isinstance(image_id, bool)
        is_valid_id = is_number and 0 <= image_id < _SQLITE_INTEGER_LIMIT and not image_id % 1
        # Without `int`, SQLite would bind a numpy integer as a blob.
        if is_valid_id and (rows := self.file.query(f"SELECT {columns} FROM photos WHERE id = ?", int(image_id))):
            return rows[0]
        raise ImageNotFoundError(self.path, image_id)


def record_model(database: sqlite3.Connection, name: str, fingerprint: str) -> None:
    """Store in `database` the `name` or directory, and the `fingerprint`, of the model that enrolled last."""
    database.execute(
        "CREATE TABLE IF NOT EXISTS model (id INTEGER PRIMARY KEY, name BLOB NOT NULL, fingerprint TEXT NOT NULL)"
    )
    database.execute("INSERT OR REPLACE INTO model VALUES (1, ?, ?)", [os.fsencode(name), fingerprint])


def insert_image(
    database: sqlite3.Connection,
    name: str,
    digest: str,
    source: str,
    jpeg: bytes,
    descriptors: Iterable[tuple[str, bytes]],
    context: Context | None = None,
) -> Insertion:
    """Insert an image into class `name`. `descriptors` pairs model fingerprints with data.

    If the class already contains `digest`, add only the descriptors and the `context` that it lacks.
    """
    database.execute("INSERT OR IGNORE INTO classes (name) VALUES (?)", [name])
    cursor = database.execute(
        "INSERT OR IGNORE INTO photos (class, digest, source, jpeg) SELECT id, ?, ?, ? FROM classes WHERE name = ?",
        [digest, source, jpeg, name],
    )
    is_new = bool(cursor.rowcount)
    statement = f"SELECT photos.id FROM {IMAGES_JOIN_CLASSES} WHERE name = ? AND digest = ?"
    (image_id,) = database.execute(statement, [name, digest]).fetchone()
    has_new_context = context is not None and contexts.insert_context(database, image_id, context)
    if has_new_context:
        contexts.delete_detector_records(database, image_id)
    rows = [(image_id, fingerprint, data) for fingerprint, data in descriptors]
    database.executemany("INSERT OR IGNORE INTO descriptors VALUES (?, ?, ?)", rows)
    return Insertion(image_id, digest, is_new, has_new_context)


def check_gallery_limits(counts: Mapping[str, int]) -> None:
    """Raise `TcldsError` if `counts`, the number of images in each class, exceeds a gallery's limits."""
    class_count = len(counts.keys() - {BACKGROUND}) + counts.get(BACKGROUND, 0)
    if class_count > MAX_CLASSES:
        raise TcldsError(f"{class_count:,} classes and background images exceed a gallery's limit of {MAX_CLASSES:,}")
    for name, count in counts.items():
        if count > MAX_IMAGES_PER_CLASS:
            raise TcldsError(
                f"{count:,} images of {name or 'the background'!r} exceed the limit of {MAX_IMAGES_PER_CLASS:,}"
            )
