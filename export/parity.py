"""Verifies a bundle against the PyTorch model that it was exported from."""

import numpy as np
import torch

from tclds_rt.backends.onnx_runtime.sessions import create_bundle_session, run_backbone
from tclds_rt.backends.self_check import MIN_COSINE, MismatchError, compute_min_cosine
from tclds_rt.bundle.reading import CPU_BACKBONE_FILES, GPU_BACKBONE_FILES, REFERENCE_FILE, STATIC_INT8_FILE, Bundle
from tclds_rt.tasks.classification.head import ClassifierHead
from training.head.evidence import score_episode
from training.model import TCDSNet

HEAD_TOLERANCE = 5e-3
# The indices of each class's reference images, for one class, two classes, and unequal shot counts.
_TEST_GALLERIES = ([[0]], [[0], [1]], [[0, 3], [1], [2, 0, 1]])


def compare_with_pytorch(bundle: Bundle, model: TCDSNet) -> dict[str, float]:
    """Return the minimum cosine similarity of each backbone file of `bundle` to `model`, on the reference images.

    Raises:
        MismatchError: A backbone or the head exceeds its tolerance.
    """
    pixels = bundle.read_arrays(REFERENCE_FILE)["pixels"]
    with torch.no_grad():
        expected = model(torch.from_numpy(pixels))
    backbone_files = [*CPU_BACKBONE_FILES.items(), *GPU_BACKBONE_FILES.items(), ("int8", STATIC_INT8_FILE)]
    precisions = {name: precision for precision, name in backbone_files if name in bundle}
    cosines = {}
    for name, precision in precisions.items():
        descriptors = run_backbone(create_bundle_session(bundle, name), pixels)
        cosines[name] = compute_min_cosine(descriptors, expected.numpy(), bundle)
        if not cosines[name] >= MIN_COSINE[precision]:
            raise MismatchError(f"{name} differs from PyTorch (cosine {cosines[name]:.4f}), so nothing was written")
    _verify_head(bundle, model, expected)
    return cosines


def _verify_head(bundle: Bundle, model: TCDSNet, descriptors: torch.Tensor) -> None:
    head = ClassifierHead(bundle)
    for gallery in _TEST_GALLERIES:
        support = [descriptors[image_indices] for image_indices in gallery]
        with torch.no_grad():
            expected_outputs = score_episode(model.head, support, descriptors).to_tuple()
        scores = head.score(descriptors.numpy(), head.fit([images.numpy() for images in support]))
        output_pairs = zip(scores[: len(expected_outputs)], expected_outputs, strict=True)
        max_error = np.max([np.abs(actual - expected.numpy()).max() for actual, expected in output_pairs])
        if not max_error <= HEAD_TOLERANCE:
            raise MismatchError(
                f"the head's graphs differ from PyTorch (maximum error {max_error:.4f}), so nothing was written"
            )
