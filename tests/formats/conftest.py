import tarfile
from pathlib import Path

import pytest

ARCHIVES = sorted(Path(__file__).parent.glob("version-*.tar.xz"))


@pytest.fixture(params=ARCHIVES, ids=lambda path: path.name.removesuffix(".tar.xz"))
def sample_directory(request, tmp_path):
    """A checkpoint, a bundle and a gallery that an earlier release wrote, with that release's predictions."""
    directory = tmp_path / request.param.name.removesuffix(".tar.xz")
    with tarfile.open(request.param) as archive:
        archive.extractall(directory, filter="data")
    return directory


@pytest.fixture
def snapshot_files(tmp_path):
    """A function that returns the content of every file in `tmp_path`, to detect modifications."""
    return lambda: {path: path.read_bytes() for path in tmp_path.rglob("*") if path.is_file()}
