"""Verifies a back end against PyTorch's outputs for the bundle's reference images."""

import hashlib
import os
from contextlib import suppress
from typing import TypeVar

import numpy as np

from tclds_rt.backends.base import Backend, PrecisionError, Scorer
from tclds_rt.backends.cpu_info import list_cpu_features
from tclds_rt.bundle.reading import Network
from tclds_rt.files import get_cache_directory, write_atomically

MIN_COSINE = {"fp32": 0.9999, "fp16": 0.998, "int8": 0.97}
_PATCH_TOLERANCE_FACTOR = 3  # Merged tokens share a descriptor, so patches may have this multiple of a region's error.
_NORM_EPSILON = 1e-12

BackendT = TypeVar("BackendT", bound=Backend)


class MismatchError(PrecisionError):
    """A back end's outputs differ from the reference outputs."""


def compute_min_cosine(descriptors: np.ndarray, expected: np.ndarray, network: Network | None = None) -> float:
    """Return the minimum over images of the mean cosine similarity of `descriptors` and `expected`, both (B, m, d).

    The rows in which `network` packs patch descriptors are compared separately, with a wider tolerance.
    """
    region_count = descriptors.shape[1] - (network.packed_row_count if network else 0)
    cosines = [(descriptors[:, :region_count] * expected[:, :region_count]).sum(-1).mean(-1)]
    if region_count < descriptors.shape[1]:
        patches = descriptors[:, region_count:]
        expected_patches = expected[:, region_count:]
        norms = np.linalg.norm(patches, axis=(1, 2)) * np.linalg.norm(expected_patches, axis=(1, 2))
        patch_cosines = (patches * expected_patches).sum((1, 2)) / (norms + _NORM_EPSILON)
        cosines.append(1 - (1 - patch_cosines) / _PATCH_TOLERANCE_FACTOR)
    return float(np.min(cosines))


def verify_backend(backend: BackendT, network: Network, scorer: Scorer) -> BackendT:
    """Return `backend` if it reproduces the reference descriptors of `network` and the scores of `scorer`.

    Otherwise close it and raise MismatchError.
    """
    try:
        _compare_with_reference(backend, network, scorer)
    except BaseException:
        backend.close()
        raise
    return backend


def verify_backend_once(backend: BackendT, network: Network, scorer: Scorer, graph_name: str) -> BackendT:
    """Call `verify_backend`, unless the cache records a pass for `graph_name` with this library and CPU type."""
    key = ascii([network.get_sha256(graph_name), type(backend).__name__, backend.device_name, list_cpu_features()])
    marker_path = get_cache_directory() / "checked" / hashlib.sha256(key.encode()).hexdigest()[:32]
    if not os.path.exists(marker_path):  # noqa: PTH110  # Path.exists can raise PermissionError.
        verify_backend(backend, network, scorer)
        with suppress(OSError):  # A read-only cache only slows start-up.
            write_atomically(marker_path, b"")
    return backend


def _compare_with_reference(backend: Backend, network: Network, scorer: Scorer) -> None:
    """Check, and so warm up, the single-frame and batch paths. The reference score inputs remain set on `backend`."""
    images, expected, row_stride = network.load_reference()
    image_count = len(images)
    score_inputs = scorer.build_reference_inputs(expected)
    backend.set_score_inputs(score_inputs)
    # Repeat the images to fill a batch, because a back end runs a small batch one image at a time.
    full_batch = np.resize(images, (max(image_count, backend.batch_size), *images.shape[1:]))
    for batches in (images[:, None], [full_batch])[: backend.batch_size]:
        descriptors = np.concatenate([backend.extract_descriptors(batch) for batch in batches])[:image_count]
        sampled = descriptors.reshape(image_count, -1, descriptors.shape[-1])[:, ::row_stride][:, : expected.shape[1]]
        cosine = compute_min_cosine(sampled, expected, network)
        if not cosine >= MIN_COSINE[backend.precision]:  # NaN fails too.
            raise MismatchError(
                f"{backend.name} in {backend.precision} does not reproduce the bundle's reference descriptors "
                f"(cosine {cosine:.4f}, minimum {MIN_COSINE[backend.precision]})"
            )
        outputs = [output for batch in batches for output in backend.compute_scores(batch)]
        scores = np.concatenate(outputs)[:image_count].reshape(image_count, -1)
        cpu_scores = scorer.score_descriptors(descriptors, score_inputs.to_graph_inputs()).reshape(scores.shape)
        if not np.isfinite(scores).all() or not scorer.is_within_tolerance(scores, cpu_scores):
            raise MismatchError(f"{backend.name} does not reproduce the bundle's reference scores")
