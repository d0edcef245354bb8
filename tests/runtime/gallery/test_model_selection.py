"""Which model is used for a gallery when the caller specifies none."""

import logging
import shutil
from contextlib import closing

import pytest

from tclds_rt.bundle.catalogue import MODELS_BY_NAME
from tclds_rt.bundle.reading import Bundle
from tclds_rt.gallery.copying import merge_galleries
from tclds_rt.gallery.store import Gallery, NewImage
from tclds_rt.recognition.model_selection import open_model

FINGERPRINTS = {name: Bundle(model.template_directory).manifest.fingerprint for name, model in MODELS_BY_NAME.items()}


@pytest.fixture
def select_model(monkeypatch, caplog, gallery_path):
    """A function that returns the name of the model selected for `gallery_path`, and the log's text."""
    monkeypatch.setattr("tclds_rt.recognition.model_selection.open_bundle", lambda name: None)

    def get_name_and_log(model=None):
        with caplog.at_level(logging.INFO), closing(Gallery(gallery_path)) as gallery:
            return open_model(gallery, model)[1], caplog.text

    return get_name_and_log


def create_gallery(path, fingerprint, model_name=""):
    gallery = Gallery(path)
    gallery.add_images({"a": [NewImage("1", "", b"", b"")]}, fingerprint, model_name)
    return gallery


def test_recorded_bundle_is_used_and_logged(
    open_classifier, generate_images, sample_bundle_directory, gallery_path, tmp_path, caplog
):
    classifier = open_classifier()
    classifier.enroll("a", generate_images(1))
    merge_galleries(Gallery(tmp_path / "merged"), [Gallery(gallery_path)])
    (query,) = generate_images(2)
    with caplog.at_level(logging.INFO):
        for name in (gallery_path, "merged"):
            assert open_classifier(name, model=None).classify(query) == classifier.classify(query)
    assert caplog.text.count(f"Using the model {sample_bundle_directory}") == 2


@pytest.mark.parametrize("recorded_name", ["base", ""])
def test_pretrained_model_is_selected_by_name_or_fingerprint(select_model, gallery_path, recorded_name):
    create_gallery(gallery_path, FINGERPRINTS["base"], recorded_name)
    assert select_model("small") == ("small", "")
    name, log_text = select_model()
    assert name == "base"
    assert "Using the model base" in log_text


def test_default_model_is_selected_if_it_has_all_descriptors(select_model, gallery_path):
    create_gallery(gallery_path, FINGERPRINTS["base"], "base").store_descriptors({"1": b""}, FINGERPRINTS["small"])
    name, log_text = select_model()
    assert name == "small"
    assert "made with the model base" in log_text


@pytest.mark.parametrize("recorded_name", ["/deleted/bundle", "bundle", ""])
def test_missing_model_is_logged(
    select_model, gallery_path, tmp_path, sample_bundle_directory, monkeypatch, recorded_name
):
    shutil.copytree(sample_bundle_directory, tmp_path / "bundle")
    monkeypatch.chdir(tmp_path)
    create_gallery(gallery_path, "0123abcd", recorded_name)
    name, log_text = select_model()
    assert name == "small"
    assert (recorded_name or "0123abcd") in log_text


@pytest.mark.parametrize("recorded_name", ["small", ""])
def test_default_model_is_not_logged(select_model, gallery_path, recorded_name):
    assert select_model() == ("small", "")
    create_gallery(gallery_path, FINGERPRINTS["small"], recorded_name)
    assert select_model() == ("small", "")
