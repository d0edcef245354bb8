import json

import numpy as np
import pytest
import torch

from export.graphs import compute_fingerprint
from export.parity import compare_with_pytorch
from tclds_rt import Classifier
from tclds_rt.bundle.reading import REFERENCE_FILE, Bundle
from tclds_rt.gallery.store import Gallery
from training.checkpoint import load_checkpoint

IMAGE_IDS = range(1, 6)


def open_classifier(sample_directory):
    """Open the sample at the precision of its predictions: FP32 from version 3, and before that the bundle's own."""
    gallery_path = sample_directory / "sample.gallery"
    precision = "fp32" if sample_directory.name not in ("version-1", "version-2") else None
    return Classifier(gallery_path, sample_directory / "bundle", backend="cpu", precision=precision, threads=1)


@pytest.mark.parametrize("delete_descriptors", [False, True])
def test_stored_gallery_and_bundle_reproduce_stored_predictions(sample_directory, snapshot_files, delete_descriptors):
    if delete_descriptors:
        with Gallery(sample_directory / "sample.gallery").file.transaction() as database:
            database.execute("DELETE FROM descriptors")
    original_files = snapshot_files()
    with open_classifier(sample_directory) as classifier:
        assert classifier.classes == {"007": 1, "crème brûlée": 1, "猫": 2}
        assert [classifier.photo(image_id).shape for image_id in IMAGE_IDS] == [(32, 32, 3)] * len(IMAGE_IDS)
        for file_name, expected in json.loads((sample_directory / "answers.json").read_text()).items():
            result = classifier.classify(sample_directory / file_name)
            assert result.label == expected["label"]
            probabilities = {candidate.label: candidate.probability for candidate in result.candidates}
            assert probabilities == pytest.approx(expected["candidates"], abs=0.01)
    assert (snapshot_files() != original_files) == delete_descriptors


def test_stored_gallery_can_be_modified(sample_directory):
    gallery = Gallery(sample_directory / "sample.gallery")
    original_boxes = [context.box for context in map(gallery.get_context, IMAGE_IDS) if context]
    with open_classifier(sample_directory) as classifier:
        classifier.remove_background()
        classifier.rename("猫", "cat")
        classifier.enroll("rocket", sample_directory / "rocket.png")
        assert classifier.classify(sample_directory / "chelsea.png").label == "cat"
        assert classifier.classify(sample_directory / "rocket.png").label == "rocket"
    assert [context.box for context in map(gallery.get_context, IMAGE_IDS) if context] == original_boxes


def test_stored_checkpoint_matches_stored_bundle(sample_directory):
    model = load_checkpoint(sample_directory / "model.ckpt")
    bundle = Bundle(sample_directory / "bundle")
    assert compute_fingerprint(model) == bundle.manifest.fingerprint
    reference = bundle.read_arrays(REFERENCE_FILE)
    with torch.no_grad():
        np.testing.assert_allclose(model(torch.from_numpy(reference["pixels"])), reference["descriptors"], atol=1e-4)
    assert compare_with_pytorch(bundle, model).keys() == {name for name in bundle.manifest.files if "backbone" in name}


@pytest.mark.slow
def test_stored_gallery_supports_detection_and_preserves_contexts(sample_directory, default_bundle):
    gallery = Gallery(sample_directory / "sample.gallery")
    original_contexts = list(map(gallery.get_context, IMAGE_IDS))
    with Classifier(gallery.path, "small", backend="cpu", threshold=0, quick_start=True) as classifier:
        assert classifier.find(sample_directory / "chelsea.png")[0].label == "猫"
    assert list(map(gallery.get_context, IMAGE_IDS)) == original_contexts
    (version,) = gallery.file.query("PRAGMA user_version")[0]
    assert [context.box for context in original_contexts if context] == [(0.5, 0, 1, 1)] * (version > 1)
