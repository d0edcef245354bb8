"""Finds the classes that could be recognized by their background alone."""

import numpy as np

from tclds_rt.recognition.support import EnrolledClass, RecordReader
from tclds_rt.tasks.classification.head import MAX_PATCH_IMAGES, ClassifierHead

_SAME_BACKGROUND_COSINE = 0.85  # Between the mean context descriptors of two classes.


def find_background_biased_classes(head: ClassifierHead, classes: list[EnrolledClass], read: RecordReader) -> set[str]:
    """Return the names of the `classes` whose images share one background that no other class has.

    Background images count as classes. `head` must have patch descriptors.
    """
    has_one_background = []
    contexts = []
    for enrolled in classes:
        descriptors = read(enrolled.take_first(MAX_PATCH_IMAGES))
        outputs = head.select_class(descriptors, enrolled.is_background, head.compute_contrast([descriptors]))
        has_one_background.append(outputs["one_place"].item() > 0.5)
        context = outputs["surroundings"].sum((0, 1), np.float32)
        contexts.append(context / (np.linalg.norm(context) + 1e-9))
    context_matrix = np.array(contexts)
    return {
        enrolled.name
        for enrolled, context, is_constant in zip(classes, contexts, has_one_background, strict=True)
        if is_constant and (context_matrix @ context > _SAME_BACKGROUND_COSINE).sum() == 1
    }
