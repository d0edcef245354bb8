"""Incrementally built and cached prototypes equal those of a full computation."""

import shutil

import numpy as np
import pytest

from tclds_rt.gallery.names import BACKGROUND
from tclds_rt.gallery.store import Gallery, NewImage
from tclds_rt.recognition.gallery_cache import GalleryCache
from tclds_rt.recognition.support import create_descriptor_reader, list_classes
from tclds_rt.tasks.classification.pipeline import ClassifierPipeline, open_session
from tclds_rt.tasks.classification.prototypes import MAX_CONTRASTED_CLASSES


@pytest.fixture(scope="module")
def pipeline(default_bundle):
    return ClassifierPipeline(open_session(default_bundle), 2, lambda items, *_: items)


@pytest.fixture
def gallery(tmp_path, monkeypatch, pipeline):
    monkeypatch.setenv("TCLDS_CACHE", str(tmp_path / "cache"))
    gallery = Gallery(tmp_path / "gallery")
    add_random_images(gallery, pipeline, {f"class {seed}": seed for seed in range(MAX_CONTRASTED_CLASSES + 40)})
    return gallery


def add_random_images(gallery, pipeline, seeds_by_class):
    manifest = pipeline.session.network.manifest

    def create_image(seed):
        descriptors = np.random.default_rng(seed).normal(size=manifest.enrolled_descriptor_shape) / 384**0.5
        return NewImage(str(seed), "", b"", descriptors.astype("<f2").tobytes())

    gallery.add_images({name: [create_image(seed)] for name, seed in seeds_by_class.items()}, manifest.fingerprint)


def create_cache(gallery, pipeline):
    return GalleryCache(gallery, pipeline.session.network.manifest, pipeline.create_prototype_builder(gallery))


def build_prototypes(gallery, pipeline):
    return create_cache(gallery, pipeline).read_current()[0]


def assert_prototypes_equal(actual, expected):
    assert actual.names == expected.names
    np.testing.assert_equal(actual.score_inputs.to_graph_inputs(), expected.score_inputs.to_graph_inputs())


def test_incremental_updates_equal_full_computation(gallery, pipeline, tmp_path):
    cache = create_cache(gallery, pipeline)
    rng = np.random.default_rng(0)
    for step in range(8):
        cache.read_current()
        name = str(rng.choice(sorted(gallery.count_images().keys() - {BACKGROUND})))
        if step % 4 == 3:
            gallery.remove_class(name)
        else:
            add_random_images(gallery, pipeline, {[f"new {step}", name, BACKGROUND][step % 4]: 1000 + step})
        expected = build_prototypes(Gallery(shutil.copy(gallery.path, tmp_path / f"copy {step}")), pipeline)
        assert_prototypes_equal(build_prototypes(gallery, pipeline), expected)
        assert_prototypes_equal(cache.read_current()[0], expected)


def test_cached_start_reads_no_descriptors(gallery, pipeline, monkeypatch):
    expected = build_prototypes(gallery, pipeline)
    monkeypatch.delattr(Gallery, "get_descriptors")
    assert_prototypes_equal(build_prototypes(gallery, pipeline), expected)


def test_corrupt_cache_file_is_recomputed(gallery, pipeline, tmp_path):
    expected = build_prototypes(gallery, pipeline)
    (cache_path,) = (tmp_path / "cache").rglob("*.npz")
    content = cache_path.read_bytes()
    version_offset = content.index(b"PK\x01\x02") + 6  # In the directory: the ZIP version that an entry needs.
    unsupported = content[:version_offset] + b"\xff" + content[version_offset + 1 :]
    for corrupt_content in (b"", content[:9000], content[:9000] + b"flipped" + content[9007:], unsupported):
        cache_path.write_bytes(corrupt_content)
        assert_prototypes_equal(build_prototypes(gallery, pipeline), expected)


def test_class_removed_during_read_is_omitted(gallery, pipeline, monkeypatch):
    get_descriptors = gallery.get_descriptors

    def remove_class_and_read(*arguments):
        if "class 3" in gallery.count_images():
            Gallery(gallery.path).remove_class("class 3")
        return get_descriptors(*arguments)

    monkeypatch.setattr(gallery, "get_descriptors", remove_class_and_read)
    assert build_prototypes(gallery, pipeline).names == list(gallery.count_images())


def test_small_gallery_equals_single_fit(tmp_path, pipeline):
    gallery = Gallery(tmp_path / "gallery")
    add_random_images(gallery, pipeline, {"c": 1, "a": 2, BACKGROUND: 3, "b": 4, "copy of a": 2})
    classes = list_classes(gallery)
    read = create_descriptor_reader(gallery, pipeline.session, classes, None)
    expected = pipeline.head.fit(list(map(read, classes)), background_count=1)
    names, score_inputs = build_prototypes(gallery, pipeline)
    assert names == ["a", "b", "c", "copy of a"]
    np.testing.assert_allclose(score_inputs.per_class["vectors"], expected.per_class["vectors"], atol=1e-4)
