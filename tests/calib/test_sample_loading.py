import itertools

import pytest

from calib.samples import MIN_IMAGE_COUNT, load_samples
from tclds_rt import TcldsError


def test_too_few_images_are_rejected(load_sample_image, tmp_path):
    image = load_sample_image("coffee").resize((32, 32))
    for index in range(MIN_IMAGE_COUNT):
        with pytest.raises(TcldsError, match="images"):
            load_samples(tmp_path, 32, max_images=64)
        image.save(tmp_path / f"{index}.png")


def test_unlabeled_images_are_split_into_disjoint_sets(load_sample_image, tmp_path):
    for view in range(8):
        load_sample_image("coffee", view).save(tmp_path / f"{view}.jpg")
    samples = load_samples(tmp_path, 32, max_images=64)
    assert len(samples.calibration) == len(samples.support) == len(samples.queries) == 4
    assert not {image.tobytes() for image in samples.calibration} & {image.tobytes() for image in samples.images}


def test_classes_span_splits_and_exclude_test_split(load_sample_image, tmp_path):
    for split, name in itertools.product(("train", "valid", "test"), ("chelsea", "coffee")):
        (tmp_path / split / name).mkdir(parents=True)
        for view in range(2):
            load_sample_image(name, view).save(tmp_path / split / name / f"{view}.jpg")
    samples = load_samples(tmp_path, 32, max_images=64)
    assert (samples.has_classes, len(samples.support), len(samples.images)) == (True, 2, 8)
