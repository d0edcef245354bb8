"""Splits a data set into the images that adaptation trains on and those that validate it."""

import hashlib
from pathlib import Path
from typing import NamedTuple

from tclds_rt.errors import TcldsError
from tclds_rt.images.layouts import PathsByClass, read_class_layout
from tclds_rt.quality.labelled import UNKNOWN_DIRECTORY
from training.data.layouts import Layout
from training.data.samples import check_class_sizes, decode_images, limit_images_per_class
from training.recipe import Recipe

_MAX_SHOT_COUNT = 5  # Support images per class in the validation gallery.
_MIN_CLASSES_FOR_CLASS_HOLDOUT = 25  # The held-out fifth then makes a gallery of five classes.
_HELD_OUT_IMAGE_FRACTION = 0.4
_MAX_UNKNOWN_QUERIES = 200


class HoldoutSplit(NamedTuple):
    trial_images: PathsByClass
    """The training set of the trial model."""
    support: PathsByClass
    """The images that validation enrolls."""
    queries: PathsByClass
    """Other images of the support classes, which are not in `trial_images`."""
    unknown_queries: list[Path]
    """Images that must get no label."""
    all_images: PathsByClass
    """The training set of the final model."""

    @property
    def has_held_out_classes(self) -> bool:
        return self.trial_images.keys().isdisjoint(self.support)

    def __str__(self) -> str:
        trial_count, query_count = (sum(map(len, part.values())) for part in (self.trial_images, self.queries))
        query_classes = f"{len(self.support)} other classes" if self.has_held_out_classes else "the same classes"
        unknown = f" and {len(self.unknown_queries)} in {UNKNOWN_DIRECTORY}/" if self.unknown_queries else ""
        return (
            f"training a trial model on {trial_count} images of {len(self.trial_images)} classes, "
            f"and validating it on {query_count} images of {query_classes}{unknown}"
        )

    def compute_digest(self, image_size: int) -> str:
        """Return a hash of every image's pixels at `image_size`, and of its role.

        This decodes every image, so all unreadable files are reported before training starts.
        """
        images = decode_images(self.all_images | {UNKNOWN_DIRECTORY: self.unknown_queries}, image_size)
        sizes = [[len(paths) for paths in part.values()] for part in (self.trial_images, self.support, self.queries)]
        return hashlib.sha256(f"{images.compute_digest()} {sizes}".encode()).hexdigest()[:32]


def create_holdout_split(data_directory: Path, layout: Layout, recipe: Recipe) -> HoldoutSplit:
    """Split `layout`, the contents of `data_directory`, within the per-class limits of `recipe`.

    It holds out whole classes if there are enough, and otherwise images. A provided test split is never used.
    """
    classes = _collect_non_test_images(data_directory, layout)
    unknown_class = {UNKNOWN_DIRECTORY: classes.pop(UNKNOWN_DIRECTORY, [])}
    unknown_queries = limit_images_per_class(unknown_class, _MAX_UNKNOWN_QUERIES)[UNKNOWN_DIRECTORY]
    if len(classes) < 2:
        raise TcldsError(f"adaptation requires at least 2 classes; {data_directory} contains {len(classes)}")
    check_class_sizes(classes, recipe.episodes.shot)

    held_out = {name: paths for name, paths in classes.items() if name in layout.splits["val"]}
    has_enough_classes = len(classes) >= _MIN_CLASSES_FOR_CLASS_HOLDOUT or not layout.is_auto_split
    if has_enough_classes and 2 <= len(held_out) <= len(classes) - 2:
        trial_classes = {name: paths for name, paths in classes.items() if name not in held_out}
        trial_images = limit_images_per_class(trial_classes, recipe.training_photos)
        held_out = limit_images_per_class(held_out, recipe.validation_photos)
        shot_counts = {name: min(_MAX_SHOT_COUNT, len(paths) // 2) for name, paths in held_out.items()}
        support, queries = _split_each_class(held_out, shot_counts)
        return HoldoutSplit(trial_images, support, queries, unknown_queries, trial_images | held_out)

    classes = limit_images_per_class(classes, recipe.training_photos)
    trial_counts = {}
    for name, paths in classes.items():
        query_count = min(round(_HELD_OUT_IMAGE_FRACTION * len(paths)), recipe.validation_photos)
        trial_counts[name] = max(recipe.episodes.shot + 1, len(paths) - query_count)
    trial_images, queries = _split_each_class(classes, trial_counts)
    support = limit_images_per_class(trial_images, _MAX_SHOT_COUNT)
    return HoldoutSplit(trial_images, support, queries, unknown_queries, classes)


def _collect_non_test_images(data_directory: Path, layout: Layout) -> PathsByClass:
    if not layout.is_auto_split:
        return layout.splits["train"] | layout.splits["val"]
    test_paths = {path for paths in read_class_layout(data_directory).splits.get("test", {}).values() for path in paths}
    classes = {name: [path for path in paths if path not in test_paths] for name, paths in layout.classes.items()}
    return {name: paths for name, paths in sorted(classes.items()) if paths}


def _split_each_class(classes: PathsByClass, first_counts: dict[str, int]) -> tuple[PathsByClass, PathsByClass]:
    """Return the first `first_counts` images of each of `classes`, and the rest.

    The split follows file-name order, so that consecutive frames of a video stay in the same part.
    """
    first = {name: paths[: first_counts[name]] for name, paths in classes.items()}
    rest = {name: paths[first_counts[name] :] for name, paths in classes.items()}
    return first, rest
