import json
import shutil
import sqlite3
import subprocess
import sys
from contextlib import closing

import pytest
from typer.testing import CliRunner

from tclds_rt import TcldsError
from tclds_rt.cli import make_app
from tclds_rt.gallery.store import BACKGROUND, Gallery, NewImage

DIGESTS_BY_GALLERY = {"local": {"cup": "ab", "cat": "c"}, "remote": {"cup": "bd", BACKGROUND: "e"}}


@pytest.fixture(autouse=True)
def galleries(tmp_path, monkeypatch):
    """The default gallery `local`, and `remote`. Each one's name is also its fingerprint and its descriptor data."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("TCLDS_GALLERY", "local")
    for path, classes in DIGESTS_BY_GALLERY.items():
        images = {
            name: [NewImage(digest, f"{digest}.jpg", digest.encode(), path.encode()) for digest in digests]
            for name, digests in classes.items()
        }
        with closing(Gallery(path)) as gallery:
            gallery.add_images(images, fingerprint=path)


def run_command(*arguments):
    invocation = CliRunner().invoke(make_app(), [*arguments, "--json"], catch_exceptions=False)
    return [json.loads(line) for line in invocation.stdout.splitlines()]


def dump_database(path):
    with closing(sqlite3.connect(path)) as database:
        return list(database.iterdump())


def read_files(directory):
    return {path: path.read_bytes() for path in directory.iterdir()}


def test_backup_preserves_content_and_permissions(tmp_path):
    (tmp_path / "local").chmod(0o600)
    assert run_command("backup", "new/copy") == [{"backup": "new/copy", "photos": 3}]
    assert dump_database("new/copy") == dump_database("local")
    assert [(path.name, path.stat().st_mode & 0o777) for path in (tmp_path / "new").iterdir()] == [("copy", 0o600)]


def test_backup_excludes_uncommitted_changes():
    with Gallery().file.transaction() as database:
        database.execute("DELETE FROM classes")
        run_command("backup", "copy")
    assert Gallery("copy").count_images() == {"cat": 1, "cup": 2}


def test_backup_does_not_overwrite_without_force():
    initial_dump = dump_database("remote")
    with pytest.raises(TcldsError, match="--force"):
        run_command("backup", "remote")
    assert dump_database("remote") == initial_dump


def test_forced_backup_overwrites_and_changes_revision():
    reader = Gallery("remote")
    initial_revision = reader.get_revision()
    run_command("backup", "remote", "--force")
    assert dump_database("remote") == dump_database("local")
    assert reader.get_revision() != initial_revision


def test_backup_ignores_stale_journal():
    with Gallery("remote").file.transaction() as database:
        database.execute("PRAGMA cache_size = 1")
        database.execute("UPDATE photos SET jpeg = zeroblob(100000)")
        shutil.copy("remote-journal", "copy-journal")
    run_command("backup", "copy")
    assert dump_database("copy") == dump_database("local")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["backup", "local", "--force"], "itself"),
        (["backup", ".", "--force"], "not a tclds gallery"),
        (["backup", "copy", "--gallery", "typo"], "typo: no such gallery"),
        (["merge", "local"], "itself"),
        (["merge", "remote", "typo"], "typo: no such gallery"),
    ],
)
def test_invalid_arguments_modify_no_file(tmp_path, arguments, message):
    initial_files = read_files(tmp_path)
    with pytest.raises(TcldsError, match=message):
        run_command(*arguments)
    assert read_files(tmp_path) == initial_files


def test_merge_reports_only_new_images():
    assert run_command("merge", "remote") == [
        {"label": None, "added": 1, "photos": 1},
        {"label": "cup", "added": 1, "photos": 3},
    ]
    assert [record["added"] for record in run_command("merge", "remote")] == [0, 0]


def test_merge_copies_images_and_descriptors():
    run_command("merge", "remote")
    gallery = Gallery()
    sources = gallery.get_image_sources()
    descriptors = gallery.get_descriptors(list(sources), "remote")
    assert [
        (name, gallery.get_jpeg(image_id), sources[image_id], descriptors.get(digest))
        for name, image_id, digest in gallery.list_images()
    ] == [
        (BACKGROUND, b"e", "e.jpg", b"remote"),
        ("cat", b"c", "c.jpg", None),
        ("cup", b"a", "a.jpg", None),
        ("cup", b"b", "b.jpg", b"remote"),
        ("cup", b"d", "d.jpg", b"remote"),
    ]


def test_merge_does_not_modify_source(tmp_path):
    initial_content = (tmp_path / "remote").read_bytes()
    run_command("merge", "remote")
    assert (tmp_path / "remote").read_bytes() == initial_content


@pytest.mark.slow
def test_backup_and_merge_do_not_load_model():
    program = "import sys; sys.modules.update(onnxruntime=None, cv2=None); from tclds_rt.cli import main; main()"
    for arguments in (["merge", "local", "remote"], ["backup", "copy"]):
        subprocess.run([sys.executable, "-c", program, *arguments, "--gallery", "merged"], check=True)
    assert Gallery("copy").count_images() == {BACKGROUND: 1, "cat": 1, "cup": 3}
