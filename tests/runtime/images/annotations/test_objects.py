"""Parsing the boxes, polygons, masks and class names of each format."""

import base64
import io

import numpy as np
import pytest
from PIL import ExifTags, Image

from tclds_rt import TcldsError
from tclds_rt.images.annotations.masks import decode_mask
from tclds_rt.images.annotations.reading import read_dataset
from tests.runtime.images.annotations.datasets import (
    BOX,
    EXPECTED,
    NAMES,
    SIZE,
    SIZED_VOC,
    YAML,
    create_coco,
    create_files,
    create_labelme,
    list_objects,
    read_objects,
)

CORNERS = [[10, 10], [50, 10], [50, 40], [10, 40]]
POLYGON = [value for point in CORNERS for value in point]
RLE = {"size": [50, 100], "counts": [10 * 50 + 10, *[30, 20] * 39, 30, 10 + 50 * 50]}
VOC_ROTATION = "<attributes><attribute><name>rotation</name><value>90.0</value></attribute></attributes>"


def create_voc(shape):
    return f"<annotation><object><name>no</name>{shape}</object></annotation>"


def create_bndbox(*corners):
    return "<bndbox><xmin>{}</xmin><ymin>{}</ymin><xmax>{}</xmax><ymax>{}</ymax></bndbox>".format(*corners)


def create_coco_files(*items, **sections):
    return {"a.json": create_coco("a.jpg", items=items, **sections)}


def create_yolo_files(text):
    return {"a.txt": text, "data.yaml": YAML}


def encode_white_png(size):
    buffer = io.BytesIO()
    Image.new("L", size, 255).save(buffer, "PNG")
    return base64.b64encode(buffer.getvalue()).decode()


BOXES = {
    "YOLO confidence": create_yolo_files("1 .3 .5 .4 .6 .91"),
    "YOLO confidence and first id": create_yolo_files("1 .3 .5 .4 .6 .91 1"),
    "YOLO confidence and id": create_yolo_files("1 .3 .5 .4 .6 .91 17"),
    "YOLO keypoints": {"a.txt": "1 .3 .5 .4 .6 .2 .3 2 0 0 0", "data.yaml": f"kpt_shape: [2, 3]\n{YAML}"},
    "YOLO in UTF-16": {"a.txt": "1 .3 .5 .4 .6".encode("utf-16"), "classes.txt": NAMES.encode("utf-16")},
    "COCO strings": create_coco_files(
        {"image_id": "0", "category_id": "3", "bbox": ["10", "10", "40", "30"], "iscrowd": "0"}
    ),
    "COCO corners": create_coco_files({"bbox": [10, 10, 50, 40], "bbox_mode": 0}),
    "VOC 1-based corners": {"a.xml": create_voc(create_bndbox(11, 11, 50, 40))},
}
MASKS = {
    "YOLO polygon": create_yolo_files("1 .1 .2 .5 .2 .5 .8 .1 .8"),
    "YOLO polygon with confidence and id": create_yolo_files("1 .1 .2 .5 .2 .5 .8 .1 .8 .91 4"),
    "COCO polygon": create_coco_files({"segmentation": [POLYGON]}),
    "COCO polygon without bbox": create_coco_files({"segmentation": [POLYGON], "bbox": None}),
    "COCO mask without bbox": create_coco_files({"segmentation": RLE, "bbox": []}),
    "CVAT painted mask": create_coco_files({"segmentation": RLE, "iscrowd": 1}),
    "CVAT rotated COCO box": create_coco_files({"bbox": [15, 5, 30, 40], "attributes": {"rotation": 90}}),
    "CVAT rotated VOC box": {"a.xml": create_voc(create_bndbox(15.0, 5.0, 45.0, 45.0) + VOC_ROTATION)},
    "roLabelImg": {
        "a.xml": create_voc(f"<robndbox><cx>30</cx><cy>25</cy><w>30</w><h>40</h><angle>{np.pi / 2}</angle></robndbox>")
    },
    "VOC polygon": {
        "a.xml": create_voc(f"<polygon>{''.join(f'<x>{x + 1}</x><y>{y + 1}</y>' for x, y in CORNERS)}</polygon>")
    },
    "LabelMe polygon": {"a.json": create_labelme("a.jpg", {"shape_type": "polygon", "points": CORNERS})},
    "LabelMe group": {
        "a.json": create_labelme(
            "a.jpg",
            *(
                {"shape_type": "polygon", "points": points, "group_id": 0}
                for points in (CORNERS[:3], CORNERS[2:] + CORNERS[:1])
            ),
        )
    },
    "LabelMe mask": {
        "a.json": create_labelme(
            "a.jpg", {"shape_type": "mask", "points": [[10, 10], [49, 39]], "mask": encode_white_png((40, 30))}
        )
    },
}


@pytest.mark.parametrize("case", [*BOXES, *MASKS])
def test_box_is_read(tmp_path, case):
    assert read_objects(create_files(tmp_path, "a.jpg", (BOXES | MASKS)[case])) == {"a.jpg": EXPECTED}


@pytest.mark.parametrize("case", MASKS)
def test_mask_is_kept(tmp_path, case):
    (image,) = read_dataset(create_files(tmp_path, "a.jpg", MASKS[case]))
    pixels = decode_mask(image.boxes[0].mask, SIZE)
    assert pixels[BOX.to_slices(*pixels.shape)].all()
    assert pixels.sum() <= 42 * 32


@pytest.mark.slow
def test_compressed_mask_is_decoded(tmp_path):
    supervision = pytest.importorskip("supervision")
    expected = np.random.default_rng(0).random((50, 100)) < np.linspace(-0.2, 1.2, 100)
    segmentation = {"size": [50, 100], "counts": supervision.mask_to_rle(expected, compressed=True)}
    (image,) = read_dataset(create_files(tmp_path, "a.jpg", create_coco_files({"segmentation": segmentation})))
    np.testing.assert_array_equal(decode_mask(image.boxes[0].mask, SIZE), expected)


def test_labelme_circle_is_read_and_line_is_reported(tmp_path, caplog):
    shapes = [{"shape_type": "circle", "points": [[50, 25], [53, 29]]}, {"shape_type": "line"}]
    create_files(tmp_path, "a.jpg", {"a.json": create_labelme("a.jpg", *shapes)})
    assert read_objects(tmp_path) == {"a.jpg": [("no", pytest.approx((0.45, 0.4, 0.55, 0.6)))]}
    assert "a.json" in caplog.text


def test_triangle_on_image_edge_is_a_polygon_among_polygons(tmp_path):
    create_files(tmp_path, "a.jpg", create_yolo_files("1 .3 .5 .4 .6 .9 1\n1 .1 .2 .5 .2 .3 .8"))
    assert read_objects(tmp_path)["a.jpg"][0] == ("no", (0.3, 0.5, 0.9, 1))


@pytest.mark.parametrize(("attributes", "expected_counts"), [({"occluded": False}, (2, 0)), ({}, (1, 1))])
def test_crowd_mask_next_to_boxes_is_an_object_only_from_cvat(tmp_path, attributes, expected_counts):
    files = create_coco_files({}, {"segmentation": RLE, "iscrowd": 1, "attributes": attributes})
    (image,) = read_dataset(create_files(tmp_path, "a.jpg", files))
    assert (len(image.boxes), len(image.crowds)) == expected_counts


def save_rotated_image(path, orientation):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = orientation
    Image.new("RGB", SIZE).save(path, exif=exif)


def test_label_studio_boxes_are_upright_despite_stored_size(tmp_path):
    create_files(tmp_path, "", create_coco_files({"bbox": [5, 20, 20, 60]}, info={"contributor": "Label Studio"}))
    save_rotated_image(tmp_path / "a.jpg", 6)
    assert read_objects(tmp_path) == {"a.jpg": EXPECTED}


@pytest.mark.parametrize("orientation", [5, 6, 7, 8])
@pytest.mark.parametrize("case", ["COCO polygon", "CVAT painted mask", "LabelMe mask"])
def test_mask_is_rotated_with_its_box(tmp_path, case, orientation):
    save_rotated_image(create_files(tmp_path, "", MASKS[case]) / "a.jpg", orientation)
    (image,) = read_dataset(tmp_path)
    assert decode_mask(image.boxes[0].mask, image.size)[image.boxes[0].box.to_slices(100, 50)].all()


@pytest.mark.parametrize(
    ("declared_encoding", "encoding", "label"),
    [("GB2312", "gbk", "螺丝"), ("UTF-16", "utf-16", "螺丝"), ("UTF-16", "utf-8", "é"), ("ANSI", "gbk", "no")],
)
def test_voc_is_read_in_its_encoding(tmp_path, declared_encoding, encoding, label):
    text = SIZED_VOC.replace(">no<", f">{label}<").replace("old.jpg", "螺丝.jpg")
    content = f'<?xml version="1.0" encoding="{declared_encoding}"?>{text}'.encode(encoding)
    (image,) = read_dataset(create_files(tmp_path, "a.jpg", {"a.xml": content}))
    assert list_objects(image) == [(label, pytest.approx(BOX))]


@pytest.mark.parametrize(
    ("files", "message"),
    [
        (create_coco_files({}, categories=[{"id": 3, "name": None}]), r"a\.json: .*has no name"),
        (create_coco_files({"category_id": 9}), "category_id 9 is not in"),
        (create_coco_files({"bbox": None}), r"without a box.*a\.json"),
        (create_coco_files({"bbox": [1, 2, 3, 4, 5]}), "is not left, top, width and height"),
        (create_coco_files({}, images=[{"id": 0, "file_name": name} for name in ("a.jpg", "b.jpg")]), "same image id"),
        (create_yolo_files("1 .3 .5 .4 .6 .9 1\n1 .3 .5 .4 .6 .9 2\n1 .1 .2 .5 .2 .3 .8"), "vertex, or a confidence"),
        (create_yolo_files("1 30 25 40 30"), "not in pixels"),
        ({"a.json": create_labelme("a.jpg", {"shape_type": "point"})}, r"without a box.*a\.json"),
        (
            {"a.xml": f'<?xml version="1.0" encoding="ANSI"?>{SIZED_VOC.replace(">no<", ">é<")}'.encode("cp1252")},
            "'ANSI'",
        ),
    ],
)
def test_invalid_content_is_rejected_with_its_cause(tmp_path, files, message):
    with pytest.raises(TcldsError, match=message):
        read_dataset(create_files(tmp_path, "a.jpg", files))
