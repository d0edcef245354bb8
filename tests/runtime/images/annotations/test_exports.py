"""Reading the exports of annotation tools."""

import pytest
from PIL import Image

from tclds_rt import TcldsError
from tclds_rt.images.annotations.reading import read_dataset
from tclds_rt.images.boxes import crop_to_box
from tclds_rt.images.reading import load_full_frame
from tests.runtime.images.annotations.datasets import (
    EXPECTED,
    NAMES,
    SIZED_VOC,
    VOC,
    YOLO,
    create_coco,
    create_files,
    create_labelme,
    list_objects,
)


def create_crowded_coco(file_name):
    return create_coco(file_name, items=[{}, {"iscrowd": 1}])


EXPORTS = {  # the images, the other files, and the split of each labelled image, which come first
    "Roboflow YOLO": (
        "test/images/a.rf.1.jpg valid/images/a.rf.1.jpg",
        {"data.yaml": "names: [cup, no]", "README.txt": "Hi"}
        | {f"{split}/labels/a.rf.1.txt": YOLO for split in ("train", "valid", "test")},
        ["test", "val"],
    ),
    "Ultralytics outlines": (
        "set/images/held/a.jpg set/images/train/a.jpg",
        {"set/set.yaml": "test: images/held\nnames:\n  0: cup\n  1: no"}
        | {f"set/labels/{split}/a.txt": "1 .1 .2 .5 .2 .3 .8" for split in ("train", "held")},
        ["test", "train"],
    ),
    "LabelImg in both formats": (
        "a.jpg b.png c.jpg",
        {"a.txt": YOLO, "b.xml": VOC.format(0, 0), "classes.txt": NAMES},
        [None, None],
    ),
    "CVAT YOLO": (
        "obj_Test_data/a.jpg obj_train_data/a.jpg",
        {"obj_Test_data/a.txt": YOLO, "obj_train_data/a.txt": YOLO, "obj.names": NAMES}
        | {"train.txt": "data/obj_train_data/a.jpg"},
        ["test", "train"],
    ),
    "VOC": (
        "JPEGImages/a.jpg JPEGImages/b.jpg SegmentationClass/a.png",
        {f"Annotations/{name}.xml": VOC.format(100, 50) for name in "ab"} | {"ImageSets/Main/test.txt": "b\n"},
        [None, "test"],
    ),
    "Roboflow COCO": (
        "test/a.jpg train/a.jpg",
        {f"{split}/_annotations.coco.json": create_crowded_coco("a.jpg") for split in ("train", "test")},
        ["test", "train"],
    ),
    "CVAT COCO": (
        "images/a.jpg images/b.jpg",
        {
            "annotations/instances_Train.json": create_crowded_coco("a.jpg"),
            "annotations/instances_Test.json": create_crowded_coco("b.jpg"),
        },
        ["train", "test"],
    ),
    "COCO 2017 without its val images": (
        "train2017/a.jpg",
        {f"annotations/instances_{split}2017.json": create_crowded_coco("a.jpg") for split in ("train", "val")},
        ["train"],
    ),
    "CVAT COCO with subset directories": (
        "images/Test/a.jpg images/default/a.jpg",
        {f"annotations/instances_{subset}.json": create_crowded_coco("a.jpg") for subset in ("Test", "default")},
        ["test", None],
    ),
    "COCO with a directory for each split": (
        "images/test/a.jpg images/valid/a.jpg",
        {
            "annotations/test/boxes.json": create_crowded_coco("a.jpg"),
            "annotations/parts_val.json": create_crowded_coco("a.jpg"),
        },
        ["test", "val"],
    ),
    "COCO with images in subdirectories": (
        "photos/x/a.jpg photos/y/b.jpg",
        {"export/boxes.json": create_coco("a.jpg", "b.jpg")},
        [None, None],
    ),
    "labelImg with a separate output directory": (
        "photos/a.jpg photos/x/a.jpg",
        {"out/a.txt": YOLO, "out/x/a.txt": YOLO, "out/classes.txt": NAMES},
        [None, None],
    ),
    "YOLO with only its labels split": (
        "images/a.jpg images/b.jpg",
        {"labels/train/a.txt": YOLO, "labels/test/b.txt": YOLO, "classes.txt": NAMES},
        ["train", "test"],
    ),
    "Label Studio YOLO": ("images/a.jpg", {"labels/a.txt": YOLO, "classes.txt": NAMES, "notes.json": "{}"}, [None]),
    "Oxford pets": ("images/a.jpg annotations/trimaps/a.png", {"annotations/xmls/a.xml": SIZED_VOC}, [None]),
    "VOC of two years": (
        "VOC2007/JPEGImages/a.jpg VOC2012/JPEGImages/a.jpg",
        {f"VOC{year}/Annotations/a.xml": SIZED_VOC for year in (2007, 2012)} | {"VOC2007/ImageSets/Main/test.txt": "a"},
        ["test", None],
    ),
    "LabelMe in batches": (
        "batch1/a.jpg batch2/a.jpg",
        {f"batch{number}/a.json": create_labelme("a.jpg") for number in (1, 2)},
        [None, None],
    ),
    "LabelMe with an output directory": ("photos/a.jpg", {"out/b.json": create_labelme("..\\photos\\a.jpg")}, [None]),
    "one data set in three formats": (
        "images/a.jpg",
        {"labels/a.txt": YOLO, "classes.txt": NAMES, "xml/a.xml": SIZED_VOC, "test.json": create_crowded_coco("a.jpg")},
        ["test"],
    ),
    "VOC with converted YOLO files": ("a.jpg", {"a.xml": SIZED_VOC, "a.txt": YOLO}, [None]),
    "COCO next to masks": ("images/a.jpg masks/a.png", {"masks.json": create_coco("a.jpg")}, [None]),
    "COCO of a project named like a split": (
        "test/a.jpg valid/a.jpg",
        {f"{split}/toy_train.json": create_coco("a.jpg") for split in ("test", "valid")},
        ["test", "val"],
    ),
    "partly annotated YOLO with class directories": (
        "images/no/a.jpg images/no/b.jpg images/cup/c.jpg",
        {"labels/no/a.txt": YOLO, "classes.txt": NAMES},
        [None],
    ),
    "Darknet": (
        "data/obj/a.jpg data/obj/b.jpg",
        {"data/obj/a.txt": YOLO, "data/obj/b.txt": YOLO, "data/train.txt": "data/obj/a.jpg", "data/obj.names": NAMES}
        | {"data/test.txt": "data/obj/b.jpg"}
        | {"data/obj.data": "train = data/train.txt\nvalid = data/test.txt\nnames = data/obj.names"},
        ["train", "test"],
    ),
    "CVAT YOLO with a subset of another name": (
        "obj_extra_data/a.jpg obj_train_data/a.jpg",
        {f"obj_{subset}_data/a.txt": YOLO for subset in ("extra", "train")}
        | {f"{subset}.txt": f"data/obj_{subset}_data/a.jpg" for subset in ("extra", "train")}
        | {"obj.names": NAMES, "obj.data": "train = data/train.txt\nextra = data/extra.txt\nnames = data/obj.names"},
        [None, "train"],
    ),
    "Ultralytics in a renamed directory": (
        "new/images/held/a.jpg",
        {"new/labels/held/a.txt": YOLO, "set.yaml": "path: old\ntest: images/held\nnames: [cup, no]"},
        ["test"],
    ),
    "COCO with a renamed image directory": ("photos/a.jpg", {"all.json": create_coco("images/a.jpg")}, [None]),
    "VOC in doubled directories": ("images/images/a.jpg", {"annotations/annotations/a.xml": SIZED_VOC}, [None]),
    "VOC with split prefixes": (
        "test_images/a.jpg train_images/a.jpg",
        {f"{split}_labels/a.xml": SIZED_VOC for split in ("test", "train")},
        ["test", "train"],
    ),
    "Label Studio COCO": ("images/a.jpg", {"result.json": create_crowded_coco("..\\media\\upload\\1\\a.jpg")}, [None]),
}


@pytest.mark.parametrize("tool", EXPORTS)
def test_annotation_tool_export_is_read(tmp_path, tool):
    images, files, splits = EXPORTS[tool]
    read = read_dataset(create_files(tmp_path, images, files))
    expected = [(tmp_path / name, split) for name, split in zip(images.split(), splits, strict=False)]
    assert [(image.path, image.split) for image in read] == expected
    assert all(list_objects(image) == EXPECTED and image.size == (100, 50) for image in read)


def test_split_directory_uses_class_names_from_parent(tmp_path):
    assert len(read_dataset(create_files(tmp_path, *EXPORTS["Roboflow YOLO"][:2]) / "valid")) == 1


def test_captions_and_sidecar_files_are_not_annotations(tmp_path):
    assert (
        read_dataset(create_files(tmp_path, "cat/a.jpg", {"cat/a.txt": "1 cat", "cat/a.json": "{", "cat/a.xml": "<"}))
        == []
    )


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({"a.txt": YOLO}, "nothing names its classes"),
        ({"a.txt": YOLO, "classes.txt": "cup"}, r"a\.txt: .*class 1"),
        ({"a.txt": "1 .5 .5", "classes.txt": NAMES}, r"a\.txt: cannot be read"),
        ({"a.xml": VOC[:90]}, r"a\.xml: cannot be read"),
        ({"a.json": create_crowded_coco("a.jpg")[:-9]}, r"a\.json: cannot be read"),
    ],
)
def test_invalid_annotation_error_names_file(tmp_path, files, message):
    with pytest.raises(TcldsError, match=message):
        read_dataset(create_files(tmp_path, "a.jpg", files))


@pytest.mark.parametrize("orientation", [5, 6, 7, 8])
def test_boxes_that_ignore_exif_orientation_are_rotated(tmp_path, orientation):
    image, exif = Image.new("L", (100, 50)), Image.Exif()
    image.paste(255, (10, 10, 50, 30))
    exif[0x0112] = orientation
    image.save(tmp_path / "a.png", exif=exif)
    (tmp_path / "a.xml").write_text(VOC.format(100, 50).replace("40", "30"))
    (read,) = read_dataset(tmp_path)
    part = crop_to_box(load_full_frame(read.path), read.boxes[0].box)[0].pixels
    assert (read.size, part.shape[:2], part.min()) == ((50, 100), (40, 20), 255)
