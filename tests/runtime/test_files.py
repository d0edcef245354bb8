from concurrent.futures import ThreadPoolExecutor

import pytest

from tclds_rt import TcldsError
from tclds_rt.files import write_atomically
from tclds_rt.gallery.store import Gallery


def test_path_with_unknown_user_is_rejected(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(TcldsError, match="no such user or directory: ~nouser"):
        Gallery("~nouser/x")


def test_file_name_may_start_with_tilde(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert Gallery("~old.gallery").path == tmp_path / "~old.gallery"


def test_atomic_write_accepts_maximum_name_length(tmp_path):
    path = tmp_path / ("é" * 127)
    write_atomically(path, b"content")
    assert list(tmp_path.iterdir()) == [path]


def test_concurrent_writes_are_atomic_and_remove_stale_partial_file(tmp_path):
    (tmp_path / ".file.partial").write_bytes(b"incomplete")

    def write_and_read(value):
        write_atomically(tmp_path / "file", bytes([value]) * 100_000)
        content = (tmp_path / "file").read_bytes()
        return len(content), len(set(content))

    with ThreadPoolExecutor(6) as pool:
        assert set(pool.map(write_and_read, range(30))) == {(100_000, 1)}
    assert [path.name for path in tmp_path.iterdir()] == ["file"]
