import re
import subprocess
import sys
from pathlib import Path

import pytest

from tclds_rt.bundle.catalogue import DEFAULT
from tclds_rt.bundle.reading import MANIFEST_FILE, Bundle
from tclds_rt.bundle.writing import write_bundle


@pytest.mark.slow
def test_killed_jobs_lose_no_data():
    command = [sys.executable, Path(__file__).parents[2] / "benchmarks" / "kills.py", "--kills", "12", "--seed", "0"]
    process = subprocess.run(command, capture_output=True, text=True)
    assert process.returncode == 0, process.stderr
    assert len(re.findall(r": 3 kills, .*no errors", process.stdout)) == 4


@pytest.mark.parametrize("rename_count", range(3))
def test_interrupted_bundle_replacement_is_atomic(tmp_path, monkeypatch, rename_count):
    manifest = Bundle(DEFAULT.template_directory).manifest
    new_files = {"a": b"new", "b": b"newer"}
    write_bundle(tmp_path, manifest, {"a": b"old", "c": b"older"})
    allowed_renames = iter([Path.replace] * rename_count)
    with monkeypatch.context() as patch, pytest.raises(SystemExit):
        patch.setattr(Path, "replace", lambda path, target: (next(allowed_renames, None) or sys.exit())(path, target))
        write_bundle(tmp_path, manifest, new_files)
    assert Bundle(tmp_path).read_all() == new_files
    write_bundle(tmp_path, manifest, {"d": b"newest"})
    assert sorted(path.name for path in tmp_path.iterdir()) == ["d", MANIFEST_FILE]
