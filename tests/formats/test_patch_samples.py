import json
import tarfile
from pathlib import Path

import pytest

from export.bundling import load_published_weights
from export.graphs import compute_fingerprint
from tclds_rt import Classifier
from tclds_rt.bundle.assembly import assemble_bundle
from tclds_rt.bundle.reading import Bundle
from tclds_rt.bundle.writing import write_bundle
from training.checkpoint import load_checkpoint


@pytest.mark.slow
def test_stored_patch_model_reproduces_stored_predictions(tmp_path):
    with tarfile.open(Path(__file__).with_name("patches-2.tar.xz")) as archive:
        archive.extractall(tmp_path, filter="data")
    model = load_checkpoint(tmp_path / "model.ckpt")
    template = Bundle(tmp_path / "bundle")
    assert (template.manifest.version, template.manifest.fingerprint) == (2, compute_fingerprint(model))
    files = assemble_bundle(template, load_published_weights(model))
    bundle = write_bundle(tmp_path / "assembled", template.manifest, files)
    with Classifier(tmp_path / "sample.gallery", bundle.directory, backend="cpu", precision="fp32") as classifier:
        for file_name, expected in json.loads((tmp_path / "answers.json").read_text()).items():
            result = classifier.classify(tmp_path / file_name)
            assert result.label == expected["label"]
            probabilities = {candidate.label: candidate.probability for candidate in result.candidates}
            assert probabilities == pytest.approx(expected["candidates"], abs=0.02)
