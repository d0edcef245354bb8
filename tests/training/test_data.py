import shutil

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from tclds_rt.errors import TcldsError
from tclds_rt.images.reading import load_image
from training.data import samples
from training.data.augment import augment_images
from training.data.episodes import EpisodeSampler, EpisodeShape
from training.data.layouts import find_layout, split_by_class
from training.data.samples import LabeledSamples, decode_images
from training.data.training_data import TrainingData
from training.presets import RECIPES


def list_class_names_by_split(root):
    return {split: list(classes) for split, classes in find_layout(root).splits.items()}


@pytest.fixture
def csv_dataset(tmp_path):
    (tmp_path / "images").mkdir()
    (tmp_path / "train.csv").write_text("filename,label\n2.jpg,b\n1.jpg,a\n3.jpg,b\n")
    (tmp_path / "test.csv").write_text("filename,label\n4.jpg,c\n")
    return tmp_path


def test_csv_files_define_splits(csv_dataset):
    assert list_class_names_by_split(csv_dataset) == {"train": ["a", "b"], "val": [], "test": ["c"]}
    assert find_layout(csv_dataset).classes["b"] == [csv_dataset / "images/2.jpg", csv_dataset / "images/3.jpg"]


def test_malformed_csv_error_names_line_and_column(csv_dataset):
    (csv_dataset / "val.csv").write_text("file;class\n5.jpg;d\n")
    with pytest.raises(TcldsError, match=r"val\.csv, line 2: .*'filename'"):
        find_layout(csv_dataset)


def test_split_directories_define_splits(tmp_path, draw_classes):
    draw_classes(tmp_path, {"train/a": 1, "train/b": 1, "validation/c": 1, "test/d": 1})
    assert list_class_names_by_split(tmp_path) == {"train": ["a", "b"], "val": ["c"], "test": ["d"]}


def test_splits_with_shared_classes_are_resplit_by_class(tmp_path, draw_classes):
    draw_classes(tmp_path, {f"{split}/{index}": 2 for split in ("train", "val") for index in range(6)})
    layout = find_layout(tmp_path)
    assert [len(classes) for classes in layout.splits.values()] == [2, 2, 2]
    assert {len(paths) for paths in layout.classes.values()} == {4}


def test_cub_is_split_by_class_number(tmp_path, draw_classes):
    root = tmp_path / "CUB_200_2011"
    draw_classes(root / "images", {f"00{number}.Bird": 1 for number in range(1, 6)})
    (root / "classes.txt").touch()
    (root / "image_class_labels.txt").touch()
    expected = {"train": ["002.Bird", "004.Bird"], "val": ["001.Bird", "005.Bird"], "test": ["003.Bird"]}
    assert list_class_names_by_split(root) == list_class_names_by_split(tmp_path) == expected


@pytest.mark.parametrize(
    ("class_count", "expected_sizes"), [(4, [2, 2, 0]), (7, [3, 2, 2]), (15, [5, 5, 5]), (100, [60, 20, 20])]
)
def test_automatic_split_is_disjoint_and_order_independent(class_count, expected_sizes):
    classes = {f"class {index}": [] for index in range(class_count)}
    splits = split_by_class(classes)
    assert [len(split) for split in splits.values()] == expected_sizes
    assert {name for split in splits.values() for name in split} == set(classes)
    assert splits == split_by_class(dict(reversed(classes.items())))


def test_run_directory_is_skipped_and_class_named_train_is_kept(tmp_path, draw_classes):
    draw_classes(tmp_path / "wrapper", {"bus": 1, "car": 1, "train": 1, "run": 1})
    for name in ("run.json", "curves.png"):
        (tmp_path / "wrapper/run" / name).touch()
    assert sorted(find_layout(tmp_path).classes) == ["bus", "car", "train"]


def test_detection_dataset_is_rejected(tmp_path, draw_classes):
    draw_classes(tmp_path, {"train/images": 1, "valid/images": 1})
    (tmp_path / "classes.txt").write_text("mug")
    (tmp_path / "train/images/0.txt").write_text("0 0.5 0.5 0.5 0.5")
    with pytest.raises(TcldsError, match="is a detection data set"):
        find_layout(tmp_path)


@pytest.mark.parametrize(
    ("class_sizes", "message"),
    [
        ({"only": 9}, "only 'only' contains images. Expected one directory per class"),
        ({"a": 9, "b": 9, "c": 9}, "at least 4 classes"),
        ({"train/a": 9, "train/b": 9, "val": 9}, "val: contains no class directories"),
        ({"a": 9, "b": 9, "c": 9, "rare": 2}, "at least 6 images of each class, but 'rare' has 2"),
    ],
)
def test_unusable_dataset_error_names_cause(tmp_path, draw_classes, class_sizes, message):
    with pytest.raises(TcldsError, match=message):
        TrainingData(draw_classes(tmp_path, class_sizes), RECIPES["conv4"])


def test_unreadable_images_of_all_splits_are_reported_together(tmp_path, stripes_dataset):
    root = shutil.copytree(stripes_dataset, tmp_path / "copy")
    corrupt_paths = [next(iter(classes.values()))[0] for classes in find_layout(root).splits.values()]
    for path, content in zip(corrupt_paths, [b"", b"text", corrupt_paths[2].read_bytes()[:200]], strict=True):
        path.write_bytes(content)
    with pytest.raises(TcldsError) as error:
        TrainingData(root, RECIPES["conv4"])
    assert all(str(path) in str(error.value) for path in corrupt_paths)


@pytest.mark.slow
def test_parallel_decoding_preserves_image_order(stripes_dataset, monkeypatch):
    monkeypatch.setattr(samples, "_MAX_SERIAL_IMAGE_COUNT", 0)
    monkeypatch.setattr(samples, "_DECODE_CHUNK_SIZE", 16)
    classes = find_layout(stripes_dataset).classes
    decoded = decode_images(classes, 28)
    expected = [(label, load_image(path, 28)) for label, paths in enumerate(classes.values()) for path in paths]
    assert decoded.labels.tolist() == [label for label, _ in expected]
    assert all((item.numpy() == pixels).all() for item, (_, pixels) in zip(decoded.items, expected, strict=True))


def test_limit_per_class_preserves_labels():
    limited = LabeledSamples(torch.arange(12), torch.tensor([2, 7, 3])).limit_per_class(3)
    assert limited.items.tolist() == [0, 1, 2, 5, 8, 9, 10, 11]
    assert limited.class_sizes.tolist() == [2, 3, 3]


@settings(max_examples=25, deadline=None, derandomize=True)
@given(class_sizes=st.lists(st.integers(3, 12), min_size=3, max_size=7))
def test_episode_support_and_queries_are_disjoint(class_sizes):
    labels = torch.repeat_interleave(torch.tensor(class_sizes))
    shape = EpisodeShape(way=3, shot=2, queries=4)
    episodes = EpisodeSampler(torch.tensor(class_sizes), shape).sample_episodes(200, torch.Generator().manual_seed(0))
    assert set(episodes.flatten().tolist()) == set(range(sum(class_sizes)))
    for episode in episodes[:20]:
        assert len(set(labels[episode[:, 0]].tolist())) == shape.way
        for indices in episode:
            (label,) = set(labels[indices].tolist())
            assert not set(indices[: shape.shot].tolist()) & set(indices[shape.shot :].tolist())
            assert len(set(indices.tolist())) == min(shape.shot + shape.queries, class_sizes[label])


def test_augmentation_is_seeded_and_differs_per_image():
    pixels = torch.randint(256, (1, 28, 28, 3), dtype=torch.uint8).expand(8, -1, -1, -1)
    augmented, repeated = (augment_images(pixels, torch.Generator().manual_seed(1)) for _ in range(2))
    assert torch.equal(augmented, repeated)
    assert augmented.shape == pixels.shape
    assert 0 <= augmented.min() <= augmented.max() <= 255
    assert len(augmented.unique(dim=0)) == 8
