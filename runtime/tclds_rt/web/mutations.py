"""Gallery mutations, each of which returns the action that undoes it."""

import threading
from collections.abc import Iterable, Mapping
from contextlib import closing
from functools import partial
from pathlib import Path

from tclds_rt.classifier import Classifier
from tclds_rt.gallery.editor import GalleryEditor
from tclds_rt.gallery.names import BACKGROUND
from tclds_rt.gallery.store import StoredImage
from tclds_rt.gallery.thresholds import read_thresholds
from tclds_rt.images.boxes import Boxed
from tclds_rt.images.frames import Frame
from tclds_rt.web.references import ImageReferences
from tclds_rt.web.schemas import Enrollment
from tclds_rt.web.undo import UndoAction

_MAX_UNDO_BYTES = 200 * 10**6


class GalleryMutator:
    """Modifies the gallery of `classifier`, whose file is `gallery_path`. A class `name` may be `BACKGROUND`."""

    def __init__(self, classifier: Classifier, gallery_path: Path) -> None:
        self._classifier = classifier
        self._gallery_path = gallery_path
        self._references = ImageReferences()
        self._enrollment_lock = threading.Lock()  # each enrollment buffers decoded images, so this bounds memory use

    def enroll_images(
        self, name: str, images: Iterable[Frame | Boxed], anchor_id: int | None = None
    ) -> tuple[Enrollment, UndoAction | None]:
        """Add `images` to the class of the image `anchor_id`, or else to the class `name`."""
        with self._enrollment_lock, self.open_gallery() as gallery:
            old_box_ids = gallery.get_context_versions().keys()
            added = self._classifier.add_images(None if name == BACKGROUND else name, images, anchor_id=anchor_id)
            image_contexts = {}
            if added.context_count:
                new_box_ids = gallery.get_context_versions().keys() - old_box_ids
                digests = gallery.get_image_digests(added.label)
                image_contexts = {image_id: digests[image_id] for image_id in new_box_ids & digests.keys()}
        enrollment = Enrollment(
            label=added.label,
            added=len(added.ids),
            photos=added.image_count,
            contexts_added=added.context_count,
            other_labels=added.other_labels,
        )
        undo = UndoAction(partial(self._erase_additions, added.digests, image_contexts))
        return enrollment, undo if added.ids or image_contexts else None

    def rename_class(self, old_name: str, new_name: str) -> UndoAction:
        self._classifier.rename(old_name, new_name)
        return UndoAction(partial(self._classifier.rename, new_name, old_name))

    def remove_class(self, name: str, undoable: bool) -> UndoAction | None:
        with self.open_gallery() as gallery:
            image_ids = list(gallery.get_image_digests(gallery.create_name_resolver().resolve_name(name)))
            undo = self._create_restore_action(gallery, image_ids) if undoable else None
        if name == BACKGROUND:
            self._classifier.remove_background()
        else:
            self._classifier.remove(name)
        return undo

    def remove_image(self, image_id: int, undoable: bool) -> UndoAction | None:
        with self.open_gallery() as gallery:
            undo = self._create_restore_action(gallery, [image_id]) if undoable else None
        self._classifier.remove_photo(image_id)
        return undo

    def open_gallery(self) -> closing[GalleryEditor]:
        return closing(GalleryEditor(self._gallery_path))

    def _erase_additions(self, images: Mapping[int, str], image_contexts: Mapping[int, str]) -> None:
        """Undo an enrollment that added `images` and `image_contexts`, except what another undo has restored."""
        images = self._references.resolve_ids(images)
        image_contexts = self._references.resolve_ids(image_contexts)
        with self.open_gallery() as gallery:
            gallery.erase_additions(*map(self._references.select_unshared, (images, image_contexts)))
        self._references.release_images(images)

    def _create_restore_action(self, gallery: GalleryEditor, image_ids: list[int]) -> UndoAction | None:
        """Copy the images `image_ids` of one class to memory. Return None if they exceed `_MAX_UNDO_BYTES`."""
        if not image_ids or (name := gallery.get_image_class(image_ids[0])) is None:
            return None
        anchor_id = min(gallery.get_image_digests(name).keys() - image_ids, default=None)  # survives a rename
        images: list[StoredImage] = []
        total_bytes = 0
        for image in gallery.read_stored_images(image_ids):
            total_bytes += image.byte_count
            if total_bytes > _MAX_UNDO_BYTES:
                return None
            images.append(image)
        thresholds = read_thresholds(gallery.file)

        def restore_images() -> None:
            with self.open_gallery() as editor:
                insertions = editor.restore_images(editor.get_image_class(anchor_id) or name, images, thresholds)
            for old_id, insertion in zip(image_ids, insertions, strict=True):
                self._references.record_restore(old_id, insertion.digest, insertion.image_id, not insertion.is_new)

        return UndoAction(restore_images, contains_images=True)
