"""The train and val splits of a data set, validated and decoded before training starts."""

from pathlib import Path

import torch

from tclds_rt.errors import TcldsError
from tclds_rt.terminal import print_message
from training.data.layouts import MIN_SPLIT_CLASS_COUNT, SPLITS, Layout, PathsByClass, find_layout
from training.data.samples import LabeledSamples, check_class_sizes, decode_images, limit_images_per_class
from training.distillation import TeacherOutputs, compute_teacher_outputs
from training.model import TCDSNet
from training.recipe import Recipe
from training.seen_classes import SeenClasses


class TrainingData:
    """The decoded `train` and `val` images of a data set, and caches of what is computed from them."""

    def __init__(self, root: Path, recipe: Recipe, layout: Layout | None = None) -> None:
        """Decode the images in `root` that `recipe` uses. Pass a known `layout` to avoid scanning `root` again."""
        self.root = root
        self.layout = layout or find_layout(root)
        for split in ("train", "val"):
            if (class_count := len(self.layout.splits[split])) < MIN_SPLIT_CLASS_COUNT:
                raise TcldsError(
                    f"{root}: training requires at least {2 * MIN_SPLIT_CLASS_COUNT} classes, {MIN_SPLIT_CLASS_COUNT} "
                    f"each in the train and val splits, but the {split} split has {class_count}"
                )
        train, val, test = (self.layout.splits[split] for split in SPLITS)
        classes = limit_images_per_class(train, recipe.training_photos)
        # The test split is decoded too, so that an unreadable file in it is reported before training.
        classes |= limit_images_per_class(val | test, recipe.validation_photos)
        check_class_sizes(classes, recipe.episodes.shot)
        images = decode_images(classes, recipe.model.image_size)
        self.train, self.val, _ = images.split_classes([len(train), len(val), len(test)])
        self.digest = self.train.compute_digest() + self.val.compute_digest()
        self._features: tuple[LabeledSamples, LabeledSamples] | None = None
        self._teacher_outputs: dict[str | Path, TeacherOutputs] = {}
        print_message(
            f"{root}: training on {len(self.train.items)} images of {len(train)} classes, validating on "
            f"{len(self.val.items)} images of {len(val)} classes, and holding out {len(test)} classes for testing"
        )

    def extract_features(self, model: TCDSNet, device: torch.device) -> tuple[LabeledSamples, LabeledSamples]:
        """Return the train and val features of the frozen backbone of `model`, computed once on `device`."""
        if self._features is None:
            model.to(device).eval()
            self._features = (
                self.train.compute_embeddings(model.extract_features, device, "Embedding train"),
                self.val.compute_embeddings(model.extract_features, device, "Embedding val"),
            )
        return self._features

    def get_teacher_outputs(self, checkpoint: str | Path, device: torch.device) -> TeacherOutputs:
        """Return the embeddings of the training images by `checkpoint`, computed once on `device`."""
        if checkpoint not in self._teacher_outputs:
            self._teacher_outputs[checkpoint] = compute_teacher_outputs(checkpoint, self.train, device)
        return self._teacher_outputs[checkpoint]

    def get_test_classes(self, seen_classes: SeenClasses) -> PathsByClass:
        """Return the test classes that are not in `seen_classes`."""
        classes = seen_classes.reassign_splits(self.layout).splits["test"]
        if len(classes) < MIN_SPLIT_CLASS_COUNT:
            raise TcldsError(
                f"{self.root}: testing requires at least {MIN_SPLIT_CLASS_COUNT} classes that training has not seen, "
                f"but there are {len(classes)}"
            )
        return classes
