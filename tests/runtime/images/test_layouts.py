import pytest

from tclds_rt import TcldsError
from tclds_rt.images.layouts import read_class_layout


@pytest.mark.parametrize(
    ("directories", "expected"),
    [
        ("a b/day b/night", {None: ["a", "b"]}),
        ("a a/more", {None: ["a"]}),
        ("set/set/a set/set/b __MACOSX/set", {None: ["a", "b"]}),
        ("car train test", {None: ["car", "test", "train"]}),
        ("set set/Train/a set/valid/b set/test/c", {"train": ["a"], "val": ["b"], "test": ["c"]}),
        ("train/train train/car val/car samples", {"train": ["car", "train"], "val": ["car"]}),
        ("train/train/a train/train/b test", {"train": ["a", "b"]}),
        ("a @eaDir #recycle $RECYCLE.BIN b/@eaDir/1.jpg .cache", {None: ["a"]}),
    ],
)
def test_classes_and_splits_are_inferred(create_image_tree, directories, expected):
    layout = read_class_layout(create_image_tree(directories))
    assert {split: list(classes) for split, classes in layout.splits.items()} == expected


@pytest.mark.parametrize(
    ("directories", "message"),
    [
        ("train valid", "no class directories"),
        ("train/images valid/images", "no class directories"),
        ("VOC/JPEGImages", "no class directories"),
        ("car train/steam train/diesel", "a split or, like 'car', a class"),
    ],
)
def test_unlabeled_or_ambiguous_layout_is_rejected(create_image_tree, directories, message):
    with pytest.raises(TcldsError, match=message):
        read_class_layout(create_image_tree(directories))
