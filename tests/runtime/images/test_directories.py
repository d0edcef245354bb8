import errno
import os
from pathlib import Path

import pytest

from tclds_rt import TcldsError
from tclds_rt.images.directories import expand_path_argument, list_files
from tclds_rt.images.layouts import read_class_layout


def test_symlinks_are_followed_without_loops(create_image_tree):
    root = create_image_tree("set/a set/b external")
    for link, target in {"set/a/more": "external", "set/a/up": "set", "external/back": "set/a"}.items():
        (root / link).symlink_to(root / target)
    expected = [root / "set/a/1.jpg", root / "set/a/more/1.jpg"]
    assert list_files(root / "set/a") == expected
    assert read_class_layout(root / "set").splits[None]["a"] == expected


def test_dangling_symlink_is_an_error(create_image_tree):
    root = create_image_tree("set/a")
    (root / "set/a/dangling").symlink_to(root / "deleted")
    with pytest.raises(TcldsError, match=r"dangling: .*missing"):
        list_files(root)


def test_unreadable_directory_is_an_error(create_image_tree, monkeypatch):
    root = create_image_tree("a b/locked")
    original_scandir = os.scandir

    def scan_unless_locked(directory):  # File permissions would not stop root.
        if Path(directory).name == "locked":
            raise PermissionError(errno.EACCES, "Permission denied", directory)
        return original_scandir(directory)

    with monkeypatch.context() as patch, pytest.raises(TcldsError, match=r"locked: .*Permission denied"):
        patch.setattr(os, "scandir", scan_unless_locked)
        read_class_layout(root)


def test_glob_skips_system_directories(create_image_tree):
    root = create_image_tree(". @eaDir")
    assert expand_path_argument(root / "*") == expand_path_argument(root / "**/*.jpg") == [root / "1.jpg"]
    assert expand_path_argument(root / "@eaDir") == []


@pytest.mark.parametrize(
    ("argument", "expected"), [(".", ["[x].jpg", "a.jpg", "b.PNG"]), ("a*.jpg", ["a.jpg"]), ("[x].jpg", ["[x].jpg"])]
)
def test_path_argument_expands_to_visible_images(tmp_path, argument, expected):
    for name in ("a.jpg", "b.PNG", "._a.jpg", ".DS_Store", "notes.txt", "[x].jpg"):
        (tmp_path / name).touch()
    assert [path.name for path in expand_path_argument(tmp_path / argument)] == expected
