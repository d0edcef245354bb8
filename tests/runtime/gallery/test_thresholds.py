import subprocess
import sys
from contextlib import ExitStack, closing

import pytest

from tclds_rt.gallery.copying import back_up_gallery, merge_galleries
from tclds_rt.gallery.store import Gallery, NewImage
from tclds_rt.gallery.thresholds import delete_thresholds
from tests.polling import wait_until

STORE_THRESHOLD_PROGRAM = """
import sys
from tclds_rt import Classifier
with Classifier(*sys.argv[1:], backend="cpu", threads=1, warm_up=False) as classifier:
    classifier.keep_threshold(1)
"""


@pytest.fixture
def open_gallery(tmp_path):
    """A function that opens the gallery `name`. With a `threshold`, it adds a class `name` and stores the threshold."""
    with ExitStack() as stack:

        def open_and_populate(name, threshold=None):
            gallery = stack.enter_context(closing(Gallery(tmp_path / name)))
            if threshold:
                gallery.add_images({name: [NewImage(name, "", b"", b"")]}, "model")
                gallery.store_threshold("model", "find", threshold)
            return gallery

        yield open_and_populate


@pytest.mark.slow
def test_stored_threshold_applies_to_other_process(
    open_classifier, sample_bundle_directory, generate_images, gallery_path
):
    classifier = open_classifier()
    image, other_image = generate_images(1, 2)
    classifier.enroll_classes({"a": image, "b": other_image})
    classifier.keep_threshold(0)
    assert classifier.classify(image).label
    subprocess.run([sys.executable, "-c", STORE_THRESHOLD_PROGRAM, gallery_path, sample_bundle_directory], check=True)
    wait_until(lambda: classifier.classify(image).label is None)
    assert open_classifier(threshold=0).classify(image).label
    classifier.keep_threshold(None)
    assert classifier.kept_thresholds == {}


def test_threshold_is_specific_to_model(open_gallery):
    assert open_gallery("a", 0.7).get_thresholds("other model") == {}


def test_backup_copies_thresholds(open_gallery, tmp_path):
    back_up_gallery(open_gallery("a", 0.7), tmp_path / "backup")
    assert open_gallery("backup").get_thresholds("model") == {"find": 0.7}


@pytest.mark.parametrize(
    ("target_threshold", "source_thresholds", "expected"),
    [(None, [0.9], {"find": 0.9}), (None, [0.7, 0.9], {}), (0.7, [0.9], {"find": 0.7})],
)
def test_merge_copies_thresholds_only_from_single_source_to_empty_target(
    open_gallery, target_threshold, source_thresholds, expected
):
    target = open_gallery("target", target_threshold)
    merge_galleries(target, [open_gallery(f"source {threshold}", threshold) for threshold in source_thresholds])
    assert target.get_thresholds("model") == expected


def test_removing_last_class_deletes_thresholds(open_gallery):
    gallery = open_gallery("mug", 0.7)
    gallery.remove_class("mug")
    assert gallery.get_thresholds("model") == {}


def test_deleting_missing_threshold_creates_no_file(open_gallery):
    gallery = open_gallery("empty")
    gallery.store_threshold("model", "find", None)
    assert delete_thresholds(gallery.file) == 0
    assert not gallery.path.exists()


def add_classes(gallery, names):
    gallery.add_images({name: [NewImage(name, "", b"", b"")] for name in names}, "model")


@pytest.mark.parametrize("has_class_record", [True, False])
def test_threshold_is_deleted_with_most_of_its_classes(open_gallery, has_class_record, caplog):
    gallery = open_gallery("gallery")
    add_classes(gallery, "abcd")
    gallery.store_threshold("model", "find", 0.4)
    if not has_class_record:  # As an earlier release stored it.
        with gallery.file.transaction() as database:
            database.execute("DROP TABLE IF EXISTS threshold_classes")
    add_classes(gallery, "efghijk")
    gallery.rename_class("d", "renamed")
    for name in "abef":
        gallery.remove_class(name)
    add_classes(gallery, "ab")
    assert gallery.get_thresholds("model") == {"find": 0.4}
    gallery.remove_class("c")
    assert gallery.get_thresholds("model") == {}
    assert "Deleted the stored find threshold" in caplog.text
