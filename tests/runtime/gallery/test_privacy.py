import stat
from contextlib import closing

import pytest
from typer.testing import CliRunner

from tclds_rt.cli import make_app
from tclds_rt.gallery.copying import back_up_gallery
from tclds_rt.gallery.store import Gallery, NewImage


def get_mode(path):
    return stat.S_IMODE(path.stat().st_mode)


@pytest.fixture
def prototype_file(open_classifier, generate_images, tmp_path):
    """The cached prototypes of the gallery at `gallery_path`."""
    with open_classifier(quick_start=True) as classifier:
        classifier.enroll("a", generate_images(1, 2))
        classifier.classify(*generate_images(1))
    (path,) = (tmp_path / "cache" / "class-vectors").iterdir()
    return path


def test_prototype_file_is_private(prototype_file):
    assert (get_mode(prototype_file), get_mode(prototype_file.parent)) == (0o600, 0o700)


@pytest.mark.parametrize("method", ["library", "cli_class", "cli_image", "cli_moved_gallery", "restore"])
def test_removal_erases_prototype_file(
    prototype_file, open_classifier, generate_images, gallery_path, tmp_path, method
):
    if method == "library":
        open_classifier().remove("a")
    elif method == "restore":
        open_classifier("backup").enroll("b", generate_images(3))
        back_up_gallery(Gallery(tmp_path / "backup"), gallery_path, replace=True)
    else:
        path = gallery_path.rename(tmp_path / "moved") if method == "cli_moved_gallery" else gallery_path
        arguments = ["--photo", "1"] if method == "cli_image" else ["a"]
        assert CliRunner().invoke(make_app(), ["remove", *arguments, "--gallery", str(path)]).exit_code == 0
    assert list(prototype_file.parent.iterdir()) == []


@pytest.mark.parametrize("directory_exists", [False, True])
def test_default_gallery_is_private(tmp_path, monkeypatch, directory_exists):
    monkeypatch.delenv("TCLDS_GALLERY")
    monkeypatch.setattr("platformdirs.user_data_path", lambda name: tmp_path / name)
    if directory_exists:
        (tmp_path / "tclds").mkdir(0o755)
    with closing(Gallery()) as gallery:
        gallery.add_images({"a": [NewImage("1", "", b"", b"")]}, "model")
    assert (get_mode(gallery.path), get_mode(gallery.path.parent)) == (0o600, 0o700)
