"""Changes to a gallery while a classifier uses it."""

import functools
import random
import shutil
import sqlite3
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import pytest

from tclds_rt import TcldsError
from tclds_rt.backends.cpu import CpuBackend
from tclds_rt.drawing import draw_overlay
from tclds_rt.gallery.copying import back_up_gallery, merge_galleries
from tclds_rt.gallery.refresher import Refresher
from tclds_rt.gallery.store import EmptyGalleryError, Gallery
from tests.polling import wait_until

SQLITE_HEADER_BYTES = 100
PAGE_BYTES = 4096


def classify_unless_empty(classifier, frame):
    try:
        return classifier.classify(frame)
    except EmptyGalleryError:
        return None


def get_candidate_labels(classifier, frame):
    return {candidate.label for candidate in classifier.classify(frame).candidates}


def assert_database_integrity(path):
    with closing(sqlite3.connect(path)) as database:
        assert database.execute("PRAGMA integrity_check").fetchall() == [("ok",)]
        assert database.execute("PRAGMA foreign_key_check").fetchall() == []


@pytest.fixture
def frame(generate_images):
    return generate_images(1)[0]


@pytest.fixture
def classifier(open_classifier, generate_images, frame):
    """A classifier on `gallery_path` with the classes a and b, which has already classified a frame."""
    classifier = open_classifier()
    classifier.enroll_classes({"a": generate_images(1), "b": generate_images(2)})
    assert get_candidate_labels(classifier, frame) == {"a", "b"}
    return classifier


@pytest.fixture
def replacement_content(classifier, open_classifier, generate_images, gallery_path, tmp_path, long_refresh_timeout):
    """The bytes of the gallery `replacement`, with the classes c and d and the same SQLite header as `gallery_path`."""
    open_classifier("replacement").enroll_classes({"c": generate_images(3), "d": generate_images(4)})
    content = (tmp_path / "replacement").read_bytes()
    assert content[:SQLITE_HEADER_BYTES] == gallery_path.read_bytes()[:SQLITE_HEADER_BYTES]
    return content


@pytest.mark.parametrize("classify_before_enroll", [False, True])
def test_overwritten_gallery_is_reloaded_and_writable(
    classifier, replacement_content, gallery_path, frame, generate_images, classify_before_enroll
):
    gallery_path.write_bytes(replacement_content)
    if classify_before_enroll:
        assert get_candidate_labels(classifier, frame) == {"c", "d"}
    classifier.enroll("e", generate_images(5))
    assert get_candidate_labels(classifier, frame) == classifier.classes.keys() == {"c", "d", "e"}
    assert_database_integrity(gallery_path)


def test_incomplete_copy_keeps_previous_prototypes_and_rejects_writes(
    classifier, replacement_content, open_classifier, gallery_path, frame, generate_images, caplog
):
    initial_result = classifier.classify(frame)
    size = len(replacement_content)
    with gallery_path.open("wb", buffering=0) as file:
        for end in (0, 1, SQLITE_HEADER_BYTES, PAGE_BYTES, 30_000, size - PAGE_BYTES, size - 100):
            file.write(replacement_content[file.tell() : end])
            assert classifier.classify(frame) == initial_result
            if end:
                with pytest.raises(TcldsError, match="gallery"):
                    classifier.enroll("e", generate_images(5))
        file.write(replacement_content[file.tell() :])
    assert classifier.classify(frame) == open_classifier("replacement").classify(frame)
    assert caplog.text.count("as it was") == 1


def test_in_place_copy_leaves_no_stale_descriptors(
    classifier, replacement_content, open_classifier, gallery_path, frame
):
    """scp does not truncate the file first, so new rows are temporarily paired with old descriptors."""
    chunk_size = 2 * PAGE_BYTES
    with gallery_path.open("r+b", buffering=0) as file:
        for start in range(0, len(replacement_content), chunk_size):
            file.write(replacement_content[start : start + chunk_size])
            classifier.classify(frame)
    assert classifier.classify(frame) == open_classifier("replacement").classify(frame)


def test_inference_continues_while_gallery_is_locked(classifier, gallery_path, frame):
    initial_result = classifier.classify(frame)
    with closing(sqlite3.connect(gallery_path, isolation_level=None)) as writer, ThreadPoolExecutor(1) as pool:
        writer.execute("PRAGMA cache_size = 1")
        writer.execute("BEGIN EXCLUSIVE")
        writer.execute("UPDATE photos SET jpeg = zeroblob(100000)")
        removal = pool.submit(classifier.remove, "b")
        assert [classifier.classify(frame) for _ in range(20)] == [initial_result] * 20
        writer.execute("ROLLBACK")
        removal.result()
    assert get_candidate_labels(classifier, frame) == {"a"}


def test_waiting_frame_runs_between_enrollment_batches(classifier, frame, generate_images, monkeypatch):
    original_extract = CpuBackend.extract_descriptors
    calling_threads = []

    def extract_and_record_thread(backend, images):
        calling_threads.append(threading.current_thread())
        if len(calling_threads) == 1:
            pool.submit(classifier.classify, frame)
            wait_until(classifier._engine.session.lock._queue_lock.locked)
        return original_extract(backend, images)

    monkeypatch.setattr(CpuBackend, "extract_descriptors", extract_and_record_thread)
    with ThreadPoolExecutor(1) as pool:
        classifier.enroll("c", generate_images(3, 4, 5))
    assert calling_threads[1] is not calling_threads[0]


def test_own_change_applies_despite_refresh_timeout(open_classifier, generate_images, frame, monkeypatch):
    monkeypatch.setattr("tclds_rt.gallery.refresher.REFRESH_TIMEOUT_SECONDS", 0)
    classifier = open_classifier()
    for class_count, name in enumerate("abc", 1):
        classifier.enroll(name, generate_images(class_count))
        assert len(get_candidate_labels(classifier, frame)) == class_count


@pytest.mark.usefixtures("long_refresh_timeout")
def test_refresher_computes_lazily_and_once_per_change(open_classifier, generate_images, gallery_path):
    classifier = open_classifier()
    classifier.enroll("a", generate_images(1))
    computed_values = []

    def compute_counts(gallery):
        computed_values.append(gallery.count_images())
        return computed_values[-1]

    with closing(Refresher(gallery_path, lambda gallery: functools.partial(compute_counts, gallery))) as refresher:
        refresher.notify_change()
        assert computed_values == []
        assert refresher.get_latest() is refresher.get_latest()
        classifier.enroll("b", generate_images(2))
        assert refresher.get_latest() == {"a": 1, "b": 1}
        assert len(computed_values) == 2


@pytest.mark.usefixtures("long_refresh_timeout")
def test_watch_continues_while_gallery_is_empty(open_classifier, frame, write_video, gallery_path):
    classifier = open_classifier(threshold=0)
    classifier.enroll("a", frame)
    observations = classifier.watch(write_video([frame] * 5))
    assert next(observations).result.label == "a"
    open_classifier().remove("a")
    empty = next(observations)
    assert (empty.result.label, empty.result.as_dict()["candidates"]) == (None, [])
    assert draw_overlay(empty.frame, empty.result).size == (16, 16)
    gallery_path.unlink()
    assert next(observations).result.label is None
    classifier.enroll("b", frame)
    assert [observation.result.label for observation in observations] == ["b", "b"]


@pytest.mark.slow
@pytest.mark.usefixtures("long_refresh_timeout")
@pytest.mark.parametrize("seed", range(3))
def test_results_match_new_classifier_after_random_changes(
    open_classifier, generate_images, gallery_path, tmp_path, monkeypatch, seed
):
    monkeypatch.setattr("tclds_rt.tasks.classification.prototypes._MIN_CACHED_IMAGES", 3)
    rng = random.Random(seed)
    (frame,) = generate_images(0)
    other_path = tmp_path / "other"
    classifier = open_classifier()
    same_gallery_writer = open_classifier()
    other_gallery_writer = open_classifier(other_path)
    classifier.enroll("a", generate_images(1))
    other_gallery_writer.enroll("b", generate_images(2))

    def apply_random_change(writer):
        image_ids = writer.photo_ids
        name = rng.choice("abcde")
        action = rng.choice(["enroll", "background", "remove", "remove_image", "rename"]) if image_ids else "enroll"
        if action == "enroll" or (action == "rename" and name in image_ids):
            writer.enroll(name, generate_images(*rng.sample(range(9), 2)))
        elif action == "background":
            writer.enroll_background(generate_images(rng.randrange(9)))
        elif action == "remove":
            writer.remove(rng.choice(list(image_ids)))
        elif action == "remove_image":
            writer.remove_photo(rng.choice(rng.choice(list(image_ids.values()))))
        else:
            writer.rename(rng.choice(list(image_ids)), name)

    writers = (classifier, classifier, same_gallery_writer, other_gallery_writer, other_gallery_writer)
    with closing(Gallery(gallery_path)) as gallery, closing(Gallery(other_path)) as other_gallery:
        operations = [
            *(functools.partial(apply_random_change, writer) for writer in writers),
            lambda: merge_galleries(gallery, [other_gallery]),
            lambda: back_up_gallery(gallery, other_path, replace=True),
            lambda: back_up_gallery(other_gallery, gallery_path, replace=True),
            lambda: shutil.copy2(other_path, gallery_path),
            lambda: shutil.copy(other_path, tmp_path / "moved").replace(gallery_path),
        ]
        for iteration in range(10):
            for operation in rng.choices(operations, k=rng.randint(1, 5)):
                operation()
            assert_database_integrity(gallery_path)
            with open_classifier(shutil.copy(gallery_path, tmp_path / f"copy {iteration}")) as reference:
                assert classify_unless_empty(classifier, frame) == classify_unless_empty(reference, frame)
                assert classifier.classes == reference.classes
