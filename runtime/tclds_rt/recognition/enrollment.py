"""Converts a user's images to what the gallery stores: a reduced JPEG and its descriptors."""

import functools
import hashlib
import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple, TypeGuard

import numpy as np

from tclds_rt.bundle.reading import Bundle
from tclds_rt.errors import TcldsError
from tclds_rt.gallery.names import BACKGROUND
from tclds_rt.gallery.store import NewImage, check_gallery_limits
from tclds_rt.images import context
from tclds_rt.images.boxes import FULL_FRAME_BOX, Boxed, Corners, crop_to_box, validate_box
from tclds_rt.images.context import Context
from tclds_rt.images.frames import ChannelOrder, Frame, Pixels
from tclds_rt.images.jpeg import decode_jpeg, encode_jpeg
from tclds_rt.images.reading import STORED_IMAGE_SIZE, ImageLike, load_downscaled_image, load_full_frame
from tclds_rt.iterators import Progress, batched
from tclds_rt.recognition.session import InferenceSession

STORED_DTYPE = np.dtype("<f2")
_IMAGE_JPEG_QUALITY = 95


class ReducedImage(NamedTuple):
    """An image as the gallery stores it, without its descriptors."""

    digest: str
    source: str
    jpeg: bytes
    context: Context | None


class SourceFrame:
    """A decoded `image` that boxes are cut from. It is reduced and hashed once for all of them."""

    def __init__(self, image: ImageLike, order: ChannelOrder) -> None:
        self.image = image
        self.full_frame = load_full_frame(image, order)

    @functools.cached_property
    def reduced_pixels(self) -> Pixels:
        return load_downscaled_image(self.full_frame, context.MAX_FRAME_SIZE)

    @functools.cached_property
    def digest(self) -> str:
        """The hash of the JPEG, which also identifies the frames of a gallery that was migrated from version 2."""
        return hashlib.sha256(encode_jpeg(self.reduced_pixels, context.JPEG_QUALITY)).hexdigest()


class ImageReducer:
    """Converts images to their stored form. `order` is for arrays, and `box` for images that have no box of their own.

    With `has_stable_images`, consecutive boxes of one image share its decoding. An iterator may refill one array.
    """

    def __init__(self, order: ChannelOrder, box: Corners | None = None, has_stable_images: bool = False) -> None:
        self._order = order
        self._box = box
        self._has_stable_images = has_stable_images
        self._last_source: SourceFrame | None = None

    def reduce_image(self, image: ImageLike | Boxed) -> ReducedImage:
        """Return the stored form of `image`. With a box, that is the crop and its context."""
        box = self._box
        if isinstance(image, Boxed):
            image, box = image.image, image.box
        crop = image
        box_context = None
        if box is not None:
            source = self._load_source(image)
            crop, normalized_box = crop_to_box(source.full_frame, box)
            if normalized_box != FULL_FRAME_BOX:
                box_context = context.cut_context(source.reduced_pixels, source.digest, normalized_box)
        pixels = load_downscaled_image(crop, STORED_IMAGE_SIZE, self._order)
        digest = hashlib.sha256(repr(pixels.shape).encode() + pixels.tobytes()).hexdigest()
        path = os.fsencode(image).decode(errors="replace") if _is_path(image) else ""
        return ReducedImage(digest, path, encode_jpeg(pixels, _IMAGE_JPEG_QUALITY), box_context)

    def _load_source(self, image: ImageLike) -> SourceFrame:
        source = self._last_source
        if source and self._has_stable_images and _identify_image(source.image) == _identify_image(image):
            return source
        source = self._last_source = SourceFrame(image, self._order)
        return source


def reduce_image(image: ImageLike | Boxed, order: ChannelOrder, box: Corners | None = None) -> ReducedImage:
    """Return the stored form of one `image`, as `ImageReducer` does."""
    return ImageReducer(order, box).reduce_image(image)


def count_distinct_images(images: Sequence[ImageLike | Boxed]) -> int:
    """Return the number of `images` that differ in their path, their object identity or their box, without decoding."""
    return len(
        {
            (_identify_image(image.image), validate_box(image.box) if image.box is not None else None)
            if isinstance(image, Boxed)
            else (_identify_image(image), None)
            for image in images
        }
    )


def collect_new_images(name: str, images: Iterable[ReducedImage], enrolled: Mapping[str, bool]) -> list[ReducedImage]:
    """Return the distinct `images` that add an image or a context to class `name`.

    `enrolled` says, for the digest of each image in the class, whether it has a context.
    """
    images_by_digest: dict[str, ReducedImage] = {}
    image_count = len(enrolled)
    for image in images:
        if name == BACKGROUND:  # Outside its box, a background image may show anything.
            image = image._replace(context=None)
        if image.digest not in images_by_digest and image.digest not in enrolled:
            image_count += 1
            check_gallery_limits({name: image_count})
        if image.context or image.digest not in images_by_digest:
            images_by_digest[image.digest] = image
    if not images_by_digest:
        raise TcldsError(f"no images were given for {name or 'the background'!r}")
    return [
        image
        for digest, image in images_by_digest.items()
        if digest not in enrolled or (image.context and not enrolled[digest])
    ]


def extract_support_descriptors(session: InferenceSession[Bundle], images: Iterable[Pixels]) -> Iterator[np.ndarray]:
    """Yield the descriptors of every enrolled view of each of the RGB `images`, in `enrolled_descriptor_shape`."""
    manifest = session.network.manifest
    view_count = len(manifest.views) + len(manifest.turns)
    for batch in batched(images, max(1, session.batch_size // view_count)):
        inputs = []
        for image in batch:
            views = [Frame(image, "rgb").render_view(view, manifest.image_size) for view in manifest.views]
            inputs += views + [np.rot90(views[0], quarter_turns) for quarter_turns in manifest.turns]
        descriptors = session.extract_descriptors(inputs)
        for full_view, *other_views in descriptors.reshape(len(batch), view_count, *descriptors.shape[1:]):
            yield np.concatenate([full_view, *(view[: len(manifest.regions)] for view in other_views)])


def embed_new_images(
    session: InferenceSession[Bundle], images: Mapping[str, Sequence[ReducedImage]], progress: Progress
) -> dict[str, list[NewImage]]:
    """Return each class's `images` with their descriptors, as `Gallery.add_images` takes them."""
    descriptors = iter(embed_jpegs(session, [image.jpeg for group in images.values() for image in group], progress))
    return {
        name: [NewImage(image.digest, image.source, image.jpeg, next(descriptors), image.context) for image in group]
        for name, group in images.items()
    }


def embed_jpegs(session: InferenceSession[Bundle], jpegs: Sequence[bytes], progress: Progress) -> list[bytes]:
    """Return the stored descriptors of `jpegs`. Enrollment embeds the JPEG too, so embedding again is reproducible."""
    arrays = progress(extract_support_descriptors(session, map(decode_jpeg, jpegs)), "Embedding", len(jpegs))
    return [descriptors.astype(STORED_DTYPE).tobytes() for descriptors in arrays]


def _is_path(image: object) -> TypeGuard[str | os.PathLike[str]]:
    return isinstance(image, str | os.PathLike)


def _identify_image(image: ImageLike) -> object:
    return os.fspath(image) if _is_path(image) else id(image)
