import random
import sqlite3
import tempfile
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tclds_rt import TcldsError
from tclds_rt.gallery.copying import merge_galleries
from tclds_rt.gallery.store import Gallery, NewImage, insert_image

NAMES = st.sampled_from(["007", "7", "crème brûlée", "猫", "a/b", "<b>", "'; DROP TABLE photos"])
ACTIONS = st.sampled_from(["add", "add", "remove", "rename", "merge"])
DESCRIPTORS = b"descriptors"


def create_image(digest):
    return NewImage(str(digest), "", f"secret image {digest}".encode(), DESCRIPTORS)


@pytest.mark.slow
@settings(max_examples=40, deadline=None, derandomize=True)
@given(st.lists(st.tuples(st.booleans(), ACTIONS, NAMES, NAMES, st.integers(0, 2)), min_size=6))
def test_random_operations_match_dictionary_model(steps):
    with tempfile.TemporaryDirectory() as directory:
        pairs = [(Gallery(Path(directory, name)), {}) for name in "ab"]  # A gallery and its expected digests by class.
        for gallery, _ in pairs:
            gallery.add_images({}, "model")
        for index, action, name, new_name, digest in steps:
            gallery, expected = pairs[index]
            if action == "add":
                gallery.add_images({name: [create_image(digest)]}, "model")
                expected.setdefault(name, set()).add(str(digest))
            elif action == "merge":
                source, source_digests = pairs[not index]
                added = {label: digests - expected.get(label, set()) for label, digests in source_digests.items()}
                assert merge_galleries(gallery, [source]) == {label: len(digests) for label, digests in added.items()}
                expected.update({label: expected.get(label, set()) | digests for label, digests in added.items()})
            elif name not in expected or (action == "rename" and new_name != name and new_name in expected):
                with pytest.raises(TcldsError):
                    gallery.remove_class(name) if action == "remove" else gallery.rename_class(name, new_name)
            elif action == "remove":
                gallery.remove_class(name)
                del expected[name]
            else:
                gallery.rename_class(name, new_name)
                expected[new_name] = expected.pop(name)
        for gallery, expected in pairs:
            assert {name: set(digests) for name, digests in gallery.get_digests().items()} == expected
            image_ids = list(gallery.get_image_sources())
            assert gallery.find_missing_descriptors(image_ids, "model", len(DESCRIPTORS)) == []


def test_read_creates_no_file(tmp_path):
    assert Gallery(tmp_path / "new" / "gallery").count_images() == {}
    assert list(tmp_path.iterdir()) == []


def test_removed_image_is_erased_from_disk(tmp_path, gallery_path):
    gallery = Gallery(gallery_path)
    gallery.add_images({"a": [create_image(1)], "b": [create_image(2)]}, "model")
    gallery.remove_class("a")
    (path,) = tmp_path.iterdir()
    assert b"secret image 1" not in path.read_bytes()
    assert b"secret image 2" in path.read_bytes()


@pytest.mark.slow
def test_rows_moved_between_pages_are_erased(gallery_path):
    gallery = Gallery(gallery_path)
    rng = random.Random(0)
    names = [f"secret {index:02}" for index in range(40)]
    with gallery.file.transaction() as database:
        for index, name in enumerate(rng.choices(names, k=800)):
            data = name.encode() * rng.randrange(20, 400)
            insert_image(database, name, f"{name} {rng.random()}", f"{name}/{index}.jpg", data, [("m", data)])
    for name in names:
        gallery.remove_class(name)
        assert name.encode() not in gallery_path.read_bytes()


def test_revision_changes_on_external_write_and_replacement(tmp_path, gallery_path):
    reader = Gallery(gallery_path)
    revisions = [reader.get_revision()]
    for digest in (1, 2):
        Gallery(gallery_path).add_images({"a": [create_image(digest)]}, "model")
        revisions.append(reader.get_revision())
    Gallery(tmp_path / "other").add_images({"b": [create_image(3)]}, "model")
    (tmp_path / "other").replace(gallery_path)
    assert len({*revisions, reader.get_revision()}) == 4
    assert reader.get_revision() == reader.get_revision()
    assert reader.count_images() == {"b": 1}


@pytest.mark.parametrize("kind", ["text", "one byte", "foreign", "newer"])
def test_unsupported_file_is_rejected_and_unmodified(gallery_path, kind):
    if kind == "newer":
        Gallery(gallery_path).add_images({"a": [create_image(1)]}, "model")
    if kind in ("text", "one byte"):
        gallery_path.write_text("plain text file\n" if kind == "text" else "x")
    else:
        sqlite3.connect(gallery_path).executescript("CREATE TABLE t (x); PRAGMA user_version = 99").connection.close()
    initial_content = gallery_path.read_bytes()
    with pytest.raises(TcldsError, match="newer" if kind == "newer" else "not a tclds gallery"):
        Gallery(gallery_path).add_images({"b": [create_image(2)]}, "model")
    assert gallery_path.read_bytes() == initial_content


@pytest.mark.parametrize("name", [" ", "x" * 201, "a\0b", "\udcff", 7])
def test_invalid_class_name_adds_no_images(gallery_path, name):
    gallery = Gallery(gallery_path)
    with pytest.raises(TcldsError, match="name"):
        gallery.add_images({"valid": [create_image(1)], name: [create_image(2)]}, "model")
    assert gallery.count_images() == {}
