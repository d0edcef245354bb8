"""What a gallery stores around an enrolled box, and what a removal erases."""

import hashlib
import io
import sqlite3
import subprocess
import sys
from contextlib import closing

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image

from tclds_rt import Boxed, TcldsError
from tclds_rt.gallery.copying import back_up_gallery, merge_galleries
from tclds_rt.gallery.store import Gallery
from tclds_rt.images.boxes import Box
from tclds_rt.images.context import cut_context, erase_boxes, render_frame
from tclds_rt.images.jpeg import encode_jpeg
from tclds_rt.limits import MAX_IMAGES_PER_CLASS
from tclds_rt.recognition import enrollment
from tclds_rt.recognition.support import list_classes

PRIVATE_COLOR = (255, 0, 255)
CUP_BOX = (100, 100, 200, 200)
NEAR_BOX = (205, 120, 245, 180)  # Within the cup's context.
FAR_BOX = (500, 350, 600, 450)
FRAME_SIZE = (640, 480)


def create_frame(*private_boxes):
    """Return a gray, noisy RGB frame with PRIVATE_COLOR in each of `private_boxes`."""
    frame = np.random.default_rng(0).integers(90, 160, (*FRAME_SIZE[::-1], 1), np.uint8).repeat(3, -1)
    for left, top, right, bottom in private_boxes:
        frame[top:bottom, left:right] = PRIVATE_COLOR
    return frame


def has_private_color(pixels):
    return bool((pixels[..., 0].astype(int) - pixels[..., 1] > 60).any())


def stores_private_color(path):
    """Return whether a JPEG in any table of the gallery at `path` shows PRIVATE_COLOR."""
    with closing(sqlite3.connect(path)) as database:
        tables = [name for (name,) in database.execute("SELECT name FROM sqlite_master WHERE type = 'table'")]
        values = [value for table in tables for row in database.execute(f"SELECT * FROM {table}") for value in row]
    jpegs = [value for value in values if isinstance(value, bytes) and value.startswith(b"\xff\xd8\xff")]
    return any(has_private_color(np.asarray(Image.open(io.BytesIO(jpeg)))) for jpeg in jpegs)


def get_version(path):
    return Gallery(path).file.query("PRAGMA user_version")[0][0]


@pytest.fixture
def version_2_frame(open_classifier, gallery_path):
    """The full frame of a version 2 gallery, with a cup, a person near it, and a bystander who is not enrolled."""
    frame = create_frame(NEAR_BOX, FAR_BOX)
    jpeg = encode_jpeg(frame, 90)
    digest = hashlib.sha256(jpeg).hexdigest()
    with open_classifier() as classifier:
        for name, (left, top, right, bottom) in (("cup", CUP_BOX), ("person", NEAR_BOX)):
            classifier.enroll(name, frame[top:bottom, left:right], "rgb")
    with closing(sqlite3.connect(gallery_path)) as database, database:
        database.execute("CREATE TABLE scenes (digest TEXT PRIMARY KEY, jpeg BLOB NOT NULL)")
        database.execute(
            "CREATE TABLE boxes (photo INTEGER PRIMARY KEY REFERENCES photos ON DELETE CASCADE, scene TEXT NOT NULL, "
            "x0 REAL NOT NULL, y0 REAL NOT NULL, x1 REAL NOT NULL, y1 REAL NOT NULL)"
        )
        database.execute("INSERT INTO scenes VALUES (?, ?)", [digest, jpeg])
        for image_id, box in enumerate((CUP_BOX, NEAR_BOX), 1):
            corners = np.divide(box, FRAME_SIZE * 2).tolist()
            database.execute("INSERT INTO boxes VALUES (?, ?, ?, ?, ?, ?)", [image_id, digest, *corners])
            database.execute("INSERT INTO descriptors VALUES (?, 'finder-test', x'01')", [image_id])
        database.execute("PRAGMA user_version = 2")
    return jpeg


def test_box_does_not_store_distant_pixels(open_classifier, gallery_path):
    open_classifier().enroll("cup", create_frame(FAR_BOX), "rgb", box=CUP_BOX)
    assert not stores_private_color(gallery_path)
    assert get_version(gallery_path) == 3


def test_gallery_without_class_boxes_stays_version_1(open_classifier, gallery_path):
    classifier = open_classifier()
    classifier.enroll("full frame", create_frame())
    classifier.enroll_background(create_frame(), box=CUP_BOX)
    assert get_version(gallery_path) == 1


@pytest.mark.parametrize("removes_class", [True, False])
def test_removal_erases_object_from_other_contexts_and_backups(open_classifier, gallery_path, tmp_path, removes_class):
    classifier = open_classifier()
    for name, box in (("person", NEAR_BOX), ("cup", CUP_BOX)):
        classifier.enroll(name, create_frame(NEAR_BOX), "rgb", box=box)
    gallery = Gallery(gallery_path)
    (cup_id,) = classifier.photo_ids["cup"]
    gallery.store_descriptors(dict.fromkeys(gallery.get_jpegs([cup_id]), b"record"), "finder-test")
    assert stores_private_color(gallery_path)
    old_jpeg = gallery.get_context(cup_id).jpeg
    old_classes = list_classes(gallery)
    if removes_class:
        classifier.remove("person")
    else:
        classifier.remove_photo(*classifier.photo_ids["person"])
    back_up_gallery(gallery, tmp_path / "backup")
    for path in (gallery_path, tmp_path / "backup"):
        assert not stores_private_color(path)
        assert old_jpeg[-300:-200] not in path.read_bytes()
    assert gallery.get_descriptors([cup_id], "finder-test") == {}
    assert list_classes(gallery) != old_classes[:1]  # So a running detector computes the cup's prototypes again.


def test_merge_copies_context(open_classifier, gallery_path, tmp_path):
    open_classifier().enroll("cup", create_frame(), box=CUP_BOX)
    target = Gallery(tmp_path / "target")
    merge_galleries(target, [Gallery(gallery_path)])
    assert target.get_context(1) == Gallery(gallery_path).get_context(1) is not None


def test_first_change_migrates_version_2_and_keeps_detector_records(version_2_frame, open_classifier, gallery_path):
    classifier = open_classifier()
    assert classifier.photo_context(1).shape == (*FRAME_SIZE[::-1], 3)
    assert get_version(gallery_path) == 2
    classifier.rename("cup", "mug")
    assert (get_version(gallery_path), classifier.classes) == (3, {"mug": 1, "person": 1})
    assert version_2_frame[-300:-200] not in gallery_path.read_bytes()
    assert classifier.photo_context(1).shape == (300, 300, 3)
    assert len(Gallery(gallery_path).get_descriptors([1, 2], "finder-test")) == 2


def test_removal_from_version_2_erases_object(version_2_frame, open_classifier, gallery_path):
    open_classifier().remove("person")
    assert not stores_private_color(gallery_path)


@pytest.mark.parametrize("operation", ["backup", "backup --force", "merge"])
def test_copy_of_version_2_has_no_full_frame(version_2_frame, open_classifier, gallery_path, tmp_path, operation):
    original_content = gallery_path.read_bytes()
    if operation == "merge":
        merge_galleries(Gallery(tmp_path / "copy"), [Gallery(gallery_path)])
    else:
        if operation == "backup --force":
            open_classifier("copy").enroll("old", create_frame())
        back_up_gallery(Gallery(gallery_path), tmp_path / "copy", replace=True)
    assert version_2_frame[-300:-200] not in (tmp_path / "copy").read_bytes()
    assert open_classifier("copy").photo_context(1).shape == (300, 300, 3)
    assert gallery_path.read_bytes() == original_content


@pytest.mark.slow
def test_images_command_writes_every_stored_jpeg(open_classifier, gallery_path, tmp_path):
    classifier = open_classifier()
    classifier.enroll("a/b", create_frame(), box=CUP_BOX)
    classifier.enroll_background(create_frame())
    command = [sys.executable, "-m", "tclds_rt", "images", tmp_path / "out", "--gallery", gallery_path]
    assert "a/b: 1.jpg, 1-context.jpg" in subprocess.check_output(command, text=True)
    assert sorted(path.name for path in (tmp_path / "out").iterdir()) == ["1-context.jpg", "1.jpg", "2.jpg"]
    np.testing.assert_array_equal(Image.open(tmp_path / "out/1-context.jpg"), classifier.photo_context(1))
    assert "is not empty" in subprocess.run(command, capture_output=True, text=True).stderr


def test_close_up_gains_context_when_enrolled_as_box(open_classifier, gallery_path):
    classifier = open_classifier()
    classifier.enroll("cup", create_frame()[100:200, 100:200])
    gallery = Gallery(gallery_path)
    gallery.store_descriptors(dict.fromkeys(gallery.get_jpegs([1]), b"record"), "finder-test")
    added = classifier.add_images("cup", create_frame(), box=CUP_BOX)
    assert get_version(gallery_path) > 1
    assert (added.ids, added.context_count, classifier.classes) == ([], 1, {"cup": 1})
    assert gallery.get_descriptors([1], "finder-test") == {}
    assert classifier.add_images("cup", create_frame(), box=CUP_BOX).context_count == 0


def test_same_box_under_second_name_is_reported(open_classifier, caplog):
    classifier = open_classifier()
    classifier.enroll("cup", create_frame(), box=CUP_BOX)
    added = classifier.add_images("mug", create_frame(), box=CUP_BOX)
    assert "An image of 'mug' is also enrolled as 'cup'" in caplog.text
    assert added.other_labels == ["cup"]


def test_too_many_boxes_are_rejected_before_decoding(open_classifier, tmp_path):
    boxes = [Boxed(tmp_path / "missing.jpg", (0, 0, 9, 9 + index)) for index in range(MAX_IMAGES_PER_CLASS + 1)]
    with pytest.raises(TcldsError, match="limit"):
        open_classifier().enroll("cup", boxes)


def test_boxes_of_one_file_share_its_decoding(open_classifier, tmp_path, monkeypatch):
    Image.fromarray(create_frame()).save(tmp_path / "frame.png")
    paths = []
    load_full_frame = enrollment.load_full_frame
    monkeypatch.setattr(enrollment, "load_full_frame", lambda path, order: paths.append(path) or load_full_frame(path))
    boxes = [Boxed(tmp_path / "frame.png", box) for box in (CUP_BOX, NEAR_BOX, FAR_BOX)]
    assert (open_classifier().enroll("cup", boxes), len(paths)) == (3, 1)


@st.composite
def pixel_boxes(draw):
    left = draw(st.integers(0, FRAME_SIZE[0] - 2))
    top = draw(st.integers(0, FRAME_SIZE[1] - 2))
    return left, top, draw(st.integers(left + 2, FRAME_SIZE[0])), draw(st.integers(top + 2, FRAME_SIZE[1]))


@pytest.mark.slow
@settings(derandomize=True, max_examples=40, deadline=None)
@given(pixel_boxes(), pixel_boxes())
def test_erased_object_remains_only_within_own_box(own_box, erased_box):
    own, erased = (Box(*np.divide(box, FRAME_SIZE * 2)) for box in (own_box, erased_box))
    context = erase_boxes(cut_context(create_frame(erased_box), "", own), [erased])
    frame = np.zeros((*FRAME_SIZE[::-1], 3), np.uint8)
    region = context.region.to_slices(*frame.shape[:2])
    frame[region] = render_frame(context)[region]
    left, top, right, bottom = own_box
    frame[max(top - 8, 0) : bottom + 8, max(left - 8, 0) : right + 8] = 0  # With the JPEG blocks that it touches.
    assert not has_private_color(frame)
