"""Eviction of models and engines from the cache."""

import json
import os
import shutil
import subprocess
import sys
import time
from types import SimpleNamespace

import pytest

from tclds_rt.backends.tensorrt.store import EngineStore
from tclds_rt.bundle import cache
from tclds_rt.bundle.catalogue import DEFAULT
from tclds_rt.bundle.loading import open_bundle
from tclds_rt.bundle.reading import MANIFEST_FILE, SCORE_FILE, Bundle
from tclds_rt.bundle.writing import write_bundle
from tests.runtime.backends.fake_gpu import FakeDriver

LOCKING_SCRIPT = """
import pathlib, sys
from tclds_rt.bundle.cache import lock_cache_entry
lock_cache_entry(pathlib.Path(sys.argv[1]))
print()
input()
"""
IDLE_SECONDS = 90 * 24 * 3600


@pytest.fixture(scope="module")
def manifest():
    return Bundle(DEFAULT.template_directory).manifest


def simulate_idle_period(directory):
    """Release this process's cache locks, and move all times in `directory` back by `IDLE_SECONDS`."""
    while cache._lock_descriptors:
        os.close(cache._lock_descriptors.popitem()[1])
    for path in (*directory.rglob("*"), directory):
        os.utime(path, (path.stat().st_mtime - IDLE_SECONDS,) * 2)


@pytest.fixture
def models_directory(default_bundle, tmp_path, monkeypatch):
    """A private model cache that contains the default model."""
    monkeypatch.setenv("TCLDS_CACHE", str(tmp_path / "cache"))
    directory = cache.get_models_directory()
    shutil.copytree(default_bundle.directory, directory / default_bundle.directory.name, copy_function=os.link)
    return directory


@pytest.mark.slow
def test_other_release_is_evicted_only_if_idle_and_unmodified(models_directory, default_bundle, tmp_path):
    def write_release(directory):
        return write_bundle(directory, default_bundle.manifest, {SCORE_FILE: b""}).directory

    idle, recently_read, locked, extended, foreign = (
        write_release(models_directory / f"small-{digit * 12}") for digit in "01234"
    )
    custom = write_release(models_directory / "small-custom")
    other_model = write_release(models_directory / f"base-{'0' * 12}")
    link_target = write_release(tmp_path / "linked")
    (models_directory / f"small-{'5' * 12}").symlink_to(link_target)
    (extended / "notes.txt").write_text("user data")
    (foreign / MANIFEST_FILE).write_text(json.dumps({"format": "another", "files": [SCORE_FILE]}))
    command = [sys.executable, "-uc", LOCKING_SCRIPT, locked]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as process:
        process.stdout.readline()
        simulate_idle_period(tmp_path)
        os.utime(recently_read / SCORE_FILE, (time.time(), 0))
        open_bundle()
        process.communicate("\n")
    assert open_bundle().read(SCORE_FILE) == default_bundle.read(SCORE_FILE)
    assert not idle.exists()
    for directory in (recently_read, locked, extended, foreign, custom, other_model, link_target):
        assert (directory / SCORE_FILE).exists()


@pytest.fixture
def load_engine(manifest, tmp_path, monkeypatch):
    """A function that writes a bundle with one graph, reads or builds its engine, and returns the engine's path."""
    monkeypatch.setenv("TCLDS_CACHE", str(tmp_path / "cache"))

    def load_engine(bundle_name, graph, tensorrt_version="10.3", **gpu_attributes):
        bundle = write_bundle(tmp_path / bundle_name, manifest, {SCORE_FILE: graph})
        driver = FakeDriver()
        vars(driver).update(gpu_attributes)
        store = EngineStore(SimpleNamespace(title=tensorrt_version), driver, bundle)
        if not store.read_plan(SCORE_FILE, 1):
            store.save_plan(SCORE_FILE, 1, b"plan")
        return tmp_path / "cache/engines" / store.get_file_name(SCORE_FILE, 1)

    return load_engine


def test_engine_is_evicted_once_superseded_for_all_bundles(load_engine, tmp_path):
    superseded_by_export = load_engine("a", b"1")
    superseded_by_upgrade = load_engine("b", b"2")
    shared = load_engine("c", b"3")
    assert load_engine("copy of c", b"3") == shared
    unrecorded = shutil.copy(shared, shared.with_name(f"score-batch1-{'0' * 16}.engine"))
    expected = [shared, unrecorded, load_engine("deleted", b"4"), load_engine("a", b"1", name="another GPU")]
    shutil.rmtree(tmp_path / "deleted")
    simulate_idle_period(tmp_path)
    expected += [
        load_engine("d", b"5"),  # Superseded by the next engine, but used recently.
        load_engine("d", b"6"),
        load_engine("a", b"7"),
        load_engine("b", b"2", tensorrt_version="10.16"),
        load_engine("c", b"8"),
    ]
    assert sorted(shared.parent.glob("*.engine")) == sorted(expected)
    assert {superseded_by_export, superseded_by_upgrade}.isdisjoint(expected)


def test_engine_of_release_without_usage_records_is_evicted(load_engine, tmp_path):
    old_engine = load_engine(f"cache/models/small-{'0' * 12}", b"1")
    shutil.rmtree(old_engine.parent / "uses")
    simulate_idle_period(tmp_path)
    new_engine = load_engine(f"cache/models/small-{'1' * 12}", b"2")
    assert list(old_engine.parent.glob("*.engine")) == [new_engine]
