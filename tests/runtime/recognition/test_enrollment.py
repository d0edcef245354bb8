"""Enrollment and its effect on classification, with the default model on real images."""

import logging
import shutil
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from PIL import Image, ImageFilter

from tclds_rt import Classifier, TcldsError
from tclds_rt.backends.cpu import CpuBackend
from tclds_rt.drawing import draw_overlay


@pytest.fixture(scope="module", autouse=True)
def cached_descriptors(default_bundle):
    """Memoize the backbone, since these tests run the same few images many times."""
    extract = CpuBackend.extract_descriptors
    cache = {}

    def extract_cached(backend, images):
        keys = [((backend.precision, image.tobytes()), image) for image in images]
        cache.update({key: extract(backend, [image]) for key, image in keys if key not in cache})
        return np.concatenate([cache[key] for key, _ in keys])

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(CpuBackend, "extract_descriptors", extract_cached)
        yield


@pytest.fixture
def classifier(tmp_path):
    with Classifier(tmp_path / "gallery", backend="cpu") as opened:
        yield opened


@pytest.fixture(scope="module")
def unrelated_images(load_sample_image):
    noise = np.random.default_rng(0).integers(0, 256, (240, 320, 3), np.uint8)
    return [
        np.zeros_like(noise),
        np.full_like(noise, 205),
        noise,
        load_sample_image("brick"),
        load_sample_image("grass"),
    ]


def classify_labels(classifier, images):
    return [result.label for result in classifier.classify_batch(images)]


@pytest.mark.parametrize("names", [["cat"], ["cat", "cup"], ["cat", "cup", "rocket", "bike"]])
@pytest.mark.parametrize("shots", [(1,), (1, 2, 3)])
def test_only_enrolled_classes_get_labels(classifier, load_views, unrelated_images, names, shots):
    classifier.enroll_classes({name: load_views(name, *shots) for name in names})
    assert classify_labels(classifier, [view for name in names for view in load_views(name, 9)]) == names
    for result in classifier.classify_batch(unrelated_images + load_views("person", 9)):
        assert (result.label, result.confidence < 0.3) == (None, True)
        assert result.candidates[0].probability == result.confidence


def test_class_size_does_not_bias_confidence(classifier, load_views):
    """The cup's 200 images are copies of three views."""
    classifier.enroll_classes(
        {"cat": load_views("cat", 1), "rocket": load_views("rocket", 1, 2, 3), "cup": load_views("cup", 1, 2, 3)}
    )
    queries = [view for name in ("cat", "rocket", "cup", "person") for view in load_views(name, 9)]
    before = classifier.classify_batch(queries)
    gallery = classifier._gallery
    fingerprint = classifier._engine.manifest.fingerprint
    stored = list(gallery.get_descriptors(classifier.photo_ids["cup"], fingerprint).values())
    gallery.add_images({"cup": [(f"copy {index}", "", b"", stored[index % 3]) for index in range(197)]}, fingerprint)
    after = classifier.classify_batch(queries)
    assert classifier.classes == {"cat": 1, "cup": 200, "rocket": 3}
    assert [result.label for result in after] == ["cat", "rocket", "cup", None]
    np.testing.assert_allclose(
        [result.confidence for result in after], [result.confidence for result in before], atol=0.02
    )


def test_results_ignore_order_duplicates_and_removed_classes(tmp_path, classifier, load_views):
    queries = load_views("cat", 9) + load_views("cup", 9) + load_views("person", 9)
    classifier.enroll_classes({"cat": load_views("cat", 1, 2, 3), "cup": load_views("cup", 1)})
    with Classifier(tmp_path / "other", backend="cpu") as other:
        other.enroll("cup", load_views("cup", 1, 1))
        other.enroll("cat", load_views("cat", 3))
        other.enroll("person", load_views("person", 1))
        assert other.classify(queries[2]).label == "person"
        assert other.enroll("cat", load_views("cat", 2, 3, 1)) == 2
        other.remove("person")
        assert other.classes == classifier.classes
        assert other.classify_batch(queries) == classifier.classify_batch(queries)


def test_class_may_have_two_appearances(classifier, load_views):
    classifier.enroll_classes(
        {"vehicle": load_views("rocket", 1, 2) + load_views("bike", 1, 2, 3), "cup": load_views("cup", 1, 2, 3)}
    )
    assert classify_labels(classifier, load_views("rocket", 9) + load_views("bike", 9) + load_views("cat", 9)) == [
        "vehicle",
        "vehicle",
        None,
    ]


def test_near_duplicates_do_not_lower_confidence(classifier, load_views):
    first, later = load_views("cup", 1, 9)
    classifier.enroll("cup", first)
    from_one = classifier.classify(later)
    classifier.enroll("cup", [first.crop((shift, 0, first.width, first.height)) for shift in (1, 2, 3, 4)])
    assert classifier.classify(later).label == "cup"
    assert classifier.classify(later).confidence > from_one.confidence - 0.1
    assert "nearly identical" in classifier.check().classes[0].advice


def test_blurred_noisy_query_is_labeled(classifier, load_views):
    classifier.enroll_classes({name: load_views(name, 1, 2, 3) for name in ("cat", "cup")})
    blurred = [
        np.asarray(view.resize((160, 120)).filter(ImageFilter.BoxBlur(1)))
        for view in load_views("cat", 9) + load_views("cup", 9)
    ]
    noise = np.random.default_rng(0).normal(0, 4, blurred[0].shape)
    webcam = [(view * [0.7, 0.8, 0.9] + noise).clip(0, 255).astype(np.uint8)[..., ::-1] for view in blurred]
    assert classify_labels(classifier, webcam) == ["cat", "cup"]


def test_small_object_at_edge_is_labeled_and_located(classifier, load_views, load_sample_image):
    classifier.enroll_classes({name: load_views(name, 1, 2, 3) for name in ("cat", "cup", "rocket")})
    scene = load_sample_image("motorcycle_left").resize((960, 540))
    scene.paste(load_views("cup", 9)[0].resize((340, 230)), (620, 0))
    result = classifier.classify(scene)
    left, top, right, bottom = result.box
    assert result.label == "cup"
    assert 0.4 < left < 0.82 < right
    assert top < 0.2 < bottom < 0.65
    heat_map = result.heat_map(96, 54)
    row, column = np.unravel_index(heat_map.argmax(), (54, 96))
    assert (heat_map.shape, row < 23, column > 62, heat_map.max(), heat_map[-1, 0]) == ((54, 96), True, True, 1, 0)
    assert classifier.classify_batch([*load_views("cat", 9), scene, *load_views("rocket", 9)])[1] == result


def test_background_images_suppress_labels(classifier, load_views, load_sample_image):
    table = load_sample_image("coffee").crop((0, 120, 330, 400))  # Almost without the cup.
    classifier.enroll("cup", load_views("cup", 1, 2, 3))
    before = classifier.classify(table.rotate(3))
    assert classifier.enroll_background([table, load_sample_image("brick")]) == 2
    after = classifier.classify(table.rotate(3))
    assert (after.label, after.confidence < before.confidence, len(after.candidates)) == (None, True, 1)
    assert (classifier.classify(load_views("cup", 9)[0]).label, classifier.classes) == ("cup", {"cup": 3})
    classifier.remove_background()
    assert classifier.classify(table.rotate(3)) == before


def test_threshold_setter_applies_and_validates(classifier, load_views):
    classifier.enroll("cat", load_views("cat", 1))
    for classifier.threshold, expected in ((0, ["cat", "cat"]), (1, [None, None]), (None, ["cat", None])):
        assert classify_labels(classifier, load_views("cat", 9) + load_views("cup", 9)) == expected
    with pytest.raises(TcldsError, match="from 0 to 1"):
        classifier.threshold = 50


def test_gallery_of_other_model_is_embedded_once(tmp_path, classifier, conv4_bundle, load_views, caplog):
    with Classifier(tmp_path / "gallery", conv4_bundle.directory, backend="cpu") as other:
        other.enroll_classes({name: load_views(name, 1) for name in ("cat", "cup")})
    with caplog.at_level(logging.WARNING):
        results = classifier.classify_batch(load_views("cat", 9) + load_views("cup", 9))
        with Classifier(tmp_path / "gallery", backend="cpu") as reopened:
            assert reopened.classify_batch(load_views("cat", 9) + load_views("cup", 9)) == results
    assert [result.label for result in results] == ["cat", "cup"]
    assert caplog.text.count("another model") == 1


def test_gallery_is_unchanged_at_other_precision(tmp_path, classifier, load_views):
    classifier.enroll_classes({name: load_views(name, 1, 2) for name in ("cat", "cup")})
    copy = shutil.copy(tmp_path / "gallery", tmp_path / "copy")
    queries = load_views("cat", 9) + load_views("cup", 9)
    with Classifier(copy, backend="cpu", precision="fp32") as robot:
        for expected, actual in zip(classifier.classify_batch(queries), robot.classify_batch(queries), strict=True):
            assert (expected.label, expected.confidence) == (actual.label, pytest.approx(actual.confidence, abs=0.02))
    assert copy.read_bytes() == (tmp_path / "gallery").read_bytes()


def test_unicode_names_are_stored_and_drawn(classifier, load_views):
    classifier.enroll("x", load_views("cat", 1))
    (query,) = load_views("cat", 9)
    previous = "x"
    overlays = set()
    for name in ("007", "crème brûlée", "猫", "犬", "a/b", "<b>"):
        classifier.rename(previous, previous := name)
        result = classifier.classify(query)
        assert result.label == name
        overlays.add(draw_overlay(np.asarray(query), result).tobytes())
    assert len(overlays) == 6  # A font without the CJK glyphs would draw two of the names alike.


def test_gallery_of_thousand_classes_classifies(classifier, load_views):
    classifier.enroll("cat", load_views("cat", 1))
    gallery = classifier._gallery
    fingerprint = classifier._engine.manifest.fingerprint
    cat = np.frombuffer(*gallery.get_descriptors([1], fingerprint).values(), "<f2").reshape(-1, 384)
    shuffle = np.random.default_rng(0).permutation
    gallery.add_images(
        {f"class {index}": [(str(index), "", b"", cat[:, shuffle(384)].tobytes(order="C"))] for index in range(999)},
        fingerprint,
    )
    result = classifier.classify(load_views("cat", 9)[0])
    assert (len(classifier.classes), result.label, len(result.candidates)) == (1000, "cat", 5)


def test_threads_classify_while_another_instance_enrolls(tmp_path, classifier, load_views):
    classifier.enroll("cat", load_views("cat", 1))
    with ThreadPoolExecutor(3) as pool, Classifier(tmp_path / "gallery", backend="cpu") as writer:
        results = pool.map(classifier.classify, load_views("cat", *[9] * 12))
        writer.enroll("cup", load_views("cup", 1))
        assert {result.label for result in results} == {"cat"}
    assert classify_labels(classifier, load_views("cup", 9)) == ["cup"]


def test_iterator_may_reuse_its_array(classifier, load_views):
    classifier.enroll_classes({name: load_views(name, 1) for name in ("cat", "cup")})

    def read_frames():
        frame = np.empty((224, 224, 3), np.uint8)
        for view in load_views("cat", 9) + load_views("cup", 9):
            frame[:] = np.asarray(view.resize((224, 224)))
            yield frame

    assert [result.label for result in classifier.classify_batch(read_frames(), "rgb")] == ["cat", "cup"]
    assert classifier.enroll("both", read_frames(), "rgb") == 2


def test_invalid_calls_raise_and_change_nothing(tmp_path, classifier, load_views):
    with pytest.raises(TcldsError, match="empty"):
        classifier.classify(Image.new("RGB", (9, 9)))
    with pytest.raises(TcldsError, match=r"gone\.jpg"):
        classifier.enroll("cat", [*load_views("cat", 1), tmp_path / "gone.jpg"])
    with pytest.raises(TcldsError, match="no images"):
        classifier.enroll("cat", [])
    assert not (tmp_path / "gallery").exists()
    classifier.close()
    with pytest.raises(TcldsError, match="closed"):
        classifier.classify(Image.new("RGB", (9, 9)))
