"""Full disks and read-only file systems."""

import errno
import json
import os
import resource
import shutil
import subprocess
import sys
from contextlib import closing, contextmanager

import numpy as np
import pytest

from tclds_rt import Classifier, TcldsError
from tclds_rt.bundle import weights
from tclds_rt.bundle.catalogue import DEFAULT
from tclds_rt.bundle.loading import open_bundle
from tclds_rt.bundle.reading import Bundle
from tclds_rt.bundle.writing import write_bundle
from tclds_rt.gallery.copying import back_up_gallery, merge_galleries
from tclds_rt.gallery.store import Gallery

NOISE_IMAGES = list(np.random.default_rng(0).integers(0, 256, (4, 200, 200, 3), np.uint8))
OFFLINE_MAIN = """
import os, sys
sys.addaudithook(lambda event, _: event in ("socket.connect", "socket.getaddrinfo") and os._exit(99))
from tclds_rt.cli import main
main()
"""


def mount_tmpfs(directory, options):
    """Mount a tmpfs with `options` on `directory`, and return whether that succeeded."""
    command = ["mount", "-t", "tmpfs", "-o", options, "tmpfs", directory]
    return subprocess.run(command, capture_output=True).returncode == 0


@pytest.fixture
def disk(tmp_path):
    """A directory with its own 4 MB file system, if this user may mount one."""
    (directory := tmp_path / "disk").mkdir()
    is_mounted = mount_tmpfs(directory, "size=4m")
    yield directory
    if is_mounted:
        subprocess.run(["umount", "--lazy", directory], check=True)


@contextmanager
def fill_disk(disk):
    """Leave little free space on `disk`. If it is not a mount, limit the file size instead."""
    soft_limit, hard_limit = resource.getrlimit(resource.RLIMIT_FSIZE)
    free_bytes = 100_000
    if disk.is_mount():
        (disk / "filler").write_bytes(bytes(shutil.disk_usage(disk).free - free_bytes))
    else:
        resource.setrlimit(resource.RLIMIT_FSIZE, (free_bytes + 100_000, hard_limit))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, (soft_limit, hard_limit))
        (disk / "filler").unlink(missing_ok=True)


@pytest.mark.slow
def test_full_disk_leaves_gallery_unchanged(disk, tmp_path, conv4_bundle):
    with Classifier(tmp_path / "other", conv4_bundle.directory, backend="cpu", threads=1) as classifier:
        classifier.enroll("imported", NOISE_IMAGES)
    with (
        Classifier(disk / "gallery", conv4_bundle.directory, backend="cpu", threads=1) as classifier,
        closing(Gallery(disk / "gallery")) as gallery,
        closing(Gallery(tmp_path / "other")) as other_gallery,
    ):
        classifier.enroll("existing", NOISE_IMAGES[0][:20, :20])
        for write in (
            lambda: classifier.enroll("new", NOISE_IMAGES),
            lambda: merge_galleries(gallery, [other_gallery]),
            lambda: back_up_gallery(other_gallery, disk / "gallery", replace=True),
            lambda: back_up_gallery(other_gallery, disk / "copy"),
        ):
            with fill_disk(disk), pytest.raises(TcldsError, match=f"{disk}.*disk"):
                write()
            assert classifier.classes == {"existing": 1}
            assert [path.name for path in disk.iterdir()] == ["gallery"]
        assert classifier.enroll("new", NOISE_IMAGES) == len(NOISE_IMAGES)


@pytest.mark.slow
def test_full_disk_leaves_bundle_unchanged(disk, conv4_bundle):
    write_bundle(disk, conv4_bundle.manifest, {"a": b"old", "b": b"old"})
    with fill_disk(disk), pytest.raises(TcldsError, match="cannot write the bundle"):
        write_bundle(disk, conv4_bundle.manifest, {"a": b"new", "b": bytes(300_000)})
    assert Bundle(disk).read_all() == {"a": b"old", "b": b"old"}
    assert len(list(disk.iterdir())) == 3


def test_full_disk_during_download_is_reported(monkeypatch):
    def download(*arguments, **options):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr("huggingface_hub.hf_hub_download", download)
    with pytest.raises(TcldsError, match="No space left"):
        weights.fetch_weights(DEFAULT)


def test_unwritable_cache_error_names_alternatives(tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    monkeypatch.setenv("TCLDS_CACHE", str(tmp_path / "file" / "cache"))
    with pytest.raises(TcldsError, match=r"TCLDS_CACHE.*--model"):
        open_bundle()


@pytest.mark.slow
def test_copied_files_work_offline_and_read_only(disk, tmp_path, conv4_bundle, load_sample_image):
    with Classifier(tmp_path / "gallery", conv4_bundle.directory, backend="cpu", threads=1) as classifier:
        classifier.enroll_classes({name: load_sample_image(name) for name in ("chelsea", "coffee")})
    shutil.copy(tmp_path / "gallery", disk)
    shutil.copytree(conv4_bundle.directory, disk / "bundle")
    load_sample_image("coffee").save(disk / "cup.png")
    original_paths = set(disk.rglob("*"))
    for path in (disk, *original_paths):
        path.chmod(0o555)
    assert not disk.is_mount() or mount_tmpfs(disk, "remount,ro")  # Root ignores permissions.
    arguments = ["classify", "cup.png", "--gallery", "gallery", "--model", "bundle", "--threads", "1", "--json"]
    environment = {"HOME": str(disk), "PATH": os.environ["PATH"]}
    output = subprocess.check_output([sys.executable, "-c", OFFLINE_MAIN, *arguments], cwd=disk, env=environment)
    assert json.loads(output)["candidates"][0]["label"] == "coffee"
    assert set(disk.rglob("*")) == original_paths
