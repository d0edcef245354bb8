"""Class names, image ids and numbers in the forms that callers pass them."""

import unicodedata

import numpy as np
import pytest

from tclds_rt import TcldsError
from tclds_rt.cli.gallery import print_added_counts
from tclds_rt.gallery.copying import merge_galleries
from tclds_rt.gallery.store import Gallery, NewImage, insert_image

NFC_NAME = unicodedata.normalize("NFC", "café")
NFD_NAME = unicodedata.normalize("NFD", "café")


def create_legacy_gallery(path, *names):
    """Return a gallery at `path` with one image for each of `names`, which are stored without normalization."""
    gallery = Gallery(path)
    with gallery.file.transaction() as database:
        for name in names:
            insert_image(database, name, f"digest of {name}", "", b"", [])
    return gallery


def test_enroll_merges_equivalent_names(open_classifier, generate_images, capsys):
    classifier = open_classifier()
    added_counts = classifier.enroll_classes(
        {"hat ": generate_images(1), "hat": generate_images(1, 2), NFD_NAME: generate_images(3)}
    )
    assert added_counts == {"hat ": 1, "hat": 1, NFD_NAME: 1}
    assert classifier.enroll(NFC_NAME, generate_images(3, 4)) == 1
    assert classifier.enroll("\ufeffhat\u00a0", generate_images(1)) == 0
    assert classifier.classes == {NFC_NAME: 2, "hat": 2}
    print_added_counts(added_counts, classifier.classes, as_json=False)
    assert capsys.readouterr().out.startswith("hat: 2 images added, 2 in total")


def test_rename_and_remove_match_equivalent_names(open_classifier, generate_images):
    classifier = open_classifier()
    classifier.enroll_classes({"hat": generate_images(1, 2), NFC_NAME: generate_images(3)})
    with pytest.raises(TcldsError, match="already has"):
        classifier.rename("hat", NFD_NAME)
    classifier.rename(" hat", "top hat ")
    classifier.enroll("top  hat", generate_images(5))
    classifier.remove(NFD_NAME)
    assert classifier.classes == {"top hat ": 3}


def test_legacy_equivalent_names_stay_separately_addressable(tmp_path):
    legacy = create_legacy_gallery(tmp_path / "legacy", "hat", "hat ", NFD_NAME)
    legacy.add_images({name: [NewImage("extra", "", b"", b"")] for name in ("hat ", NFC_NAME)}, "model")
    assert legacy.count_images() == {NFD_NAME: 2, "hat": 1, "hat ": 2}
    merged = create_legacy_gallery(tmp_path / "merged", NFC_NAME)
    merge_galleries(merged, [legacy])
    assert merged.count_images() == {NFC_NAME: 3, "hat": 1, "hat ": 2}
    merged.remove_class("hat ")
    assert merged.count_images() == {NFC_NAME: 3, "hat": 1}
    legacy.rename_class("hat ", "cap")
    assert legacy.count_images() == {NFD_NAME: 2, "cap": 2, "hat": 1}


def test_numpy_scalars_are_accepted(open_classifier, generate_images):
    classifier = open_classifier(threshold=np.float32(0.5), threads=np.int64(1), device=np.int32(0))
    classifier.enroll(np.str_("a"), generate_images(1, 2))
    first_id, second_id = np.array(classifier.photo_ids["a"])
    assert type(classifier.threshold) is float
    assert classifier.photo(first_id).shape == (16, 16, 3)
    classifier.remove_photo(first_id)
    assert classifier.photo_ids == {"a": [second_id]}


@pytest.mark.parametrize("image_id", [2, np.uint8(2), -1, 2**70, 1.5, float("nan"), True, "1", None])
def test_unknown_image_id_is_rejected(open_classifier, generate_images, image_id):
    classifier = open_classifier()
    classifier.enroll("a", generate_images(1))
    for method in (classifier.photo, classifier.remove_photo):
        with pytest.raises(TcldsError, match="no image with id"):
            method(image_id)
