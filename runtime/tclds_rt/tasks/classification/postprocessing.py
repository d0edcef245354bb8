"""Interprets the classifier head's outputs. Only this module depends on whether a model has patch descriptors."""

from collections.abc import Callable, Iterable

import numpy as np

from tclds_rt.bundle.manifest import Manifest
from tclds_rt.bundle.ranking import RANKING_WIDTH
from tclds_rt.images.boxes import FULL_FRAME_BOX
from tclds_rt.images.views import FULL_VIEW
from tclds_rt.recognition.support import EnrolledClass, RecordReader
from tclds_rt.tasks.classification import background_bias
from tclds_rt.tasks.classification.attribution import HEAT_MAP_GRID_SIZE, Attribution, PatchAttribution
from tclds_rt.tasks.classification.head import MAX_PATCH_IMAGES, ClassifierHead
from tclds_rt.tasks.classification.prototypes import NegativeClasses

ReaderFactory = Callable[[Iterable[EnrolledClass]], RecordReader]


class Postprocessor:
    """For a model that has only region descriptors."""

    _attribution_type = Attribution

    def __init__(self, manifest: Manifest) -> None:
        self._regions = np.array(manifest.regions)
        feature_count = len(manifest.prior[0]) - 1
        # A back end's output row: the ranking, the confidence features, the regions' similarities, the object map.
        self._similarities_start = RANKING_WIDTH + feature_count
        self._object_map_start = self._similarities_start + len(self._regions)

    def read_attribution(self, row: np.ndarray) -> Attribution:
        """Return the attribution in one image's `row` of a back end's output."""
        similarities = row[self._similarities_start : self._object_map_start]
        object_map = row[self._object_map_start :]
        return self._attribution_type(similarities, self._regions, FULL_VIEW, FULL_FRAME_BOX, object_map)

    def compute_selection_map(
        self,
        head: ClassifierHead,
        target: EnrolledClass,
        image_index: int,
        negatives: NegativeClasses,
        create_reader: ReaderFactory,
    ) -> np.ndarray:
        """Return a 2-D map from 0 to 1 of what selection takes for the object in image `image_index` of `target`."""
        descriptors, outputs = _run_selection(head, target, negatives, create_reader)
        similarities = descriptors[image_index, : len(self._regions)].astype(np.float32) @ outputs["means"][0]
        attribution = Attribution(similarities, self._regions, FULL_VIEW)
        return attribution.render_heat_map(HEAT_MAP_GRID_SIZE, HEAT_MAP_GRID_SIZE)

    def find_background_biased_classes(
        self, head: ClassifierHead, classes: list[EnrolledClass], read: RecordReader
    ) -> set[str]:
        """Return the names of the `classes` that their background alone identifies. Regions cannot tell."""
        return set()


class PatchPostprocessor(Postprocessor):
    """For a model that also has a `grid_size` x `grid_size` grid of patch descriptors."""

    _attribution_type = PatchAttribution

    def __init__(self, manifest: Manifest, grid_size: int) -> None:
        super().__init__(manifest)
        self._grid_size = grid_size

    def compute_selection_map(
        self,
        head: ClassifierHead,
        target: EnrolledClass,
        image_index: int,
        negatives: NegativeClasses,
        create_reader: ReaderFactory,
    ) -> np.ndarray:
        # Patches are selected within the class, from its first images, so no other class is read.
        if image_index >= MAX_PATCH_IMAGES:
            target = target.take_images([*range(MAX_PATCH_IMAGES - 1), image_index])
            image_index = MAX_PATCH_IMAGES - 1
        target = target.take_first(MAX_PATCH_IMAGES)
        _, outputs = _run_selection(head, target, negatives._replace(classes=[target]), create_reader)
        return outputs["selection"][image_index].reshape(self._grid_size, -1)

    def find_background_biased_classes(
        self, head: ClassifierHead, classes: list[EnrolledClass], read: RecordReader
    ) -> set[str]:
        return background_bias.find_background_biased_classes(head, classes, read)


def create_postprocessor(manifest: Manifest) -> Postprocessor:
    """Return the post-processor for the model of `manifest`."""
    return PatchPostprocessor(manifest, manifest.patches.grid) if manifest.patches else Postprocessor(manifest)


def _run_selection(
    head: ClassifierHead, target: EnrolledClass, negatives: NegativeClasses, create_reader: ReaderFactory
) -> tuple[np.ndarray, dict[str, np.ndarray]]:
    """Return the descriptors of `target`, and the outputs of selection for it."""
    read = create_reader([target, *negatives.classes, *negatives.backgrounds])
    descriptors = read(target)
    return descriptors, head.select_class(descriptors, False, negatives.compute_contrast(head, read))
