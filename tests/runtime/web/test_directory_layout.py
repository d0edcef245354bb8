import pytest

from tclds_rt.web.directory_layout import infer_class_names


@pytest.mark.parametrize(
    "expected",
    [
        {"mug": "mug", "mug/more": "mug"},
        {"mug": "mug", "pen": "pen", "__MACOSX/mug": None},
        {"parts": "", "parts/mug": "mug", "parts/pen/old": "pen"},
        {"set/train/mug": "mug", "set/valid/mug": "mug", "set/test/mug": "", "set/train/pen": "pen"},
        {"toys/train": "train", "toys/car": "car"},
        {"set/train/images": "", "set/valid/images": ""},
    ],
)
def test_class_names_are_inferred_from_paths(expected):
    assert infer_class_names(list(expected)) == list(expected.values())
