"""Builds small data sets in which the expected object is `BOX`, of the class "no"."""

import json

import pytest
from PIL import Image

from tclds_rt.images.annotations.reading import read_dataset
from tclds_rt.images.boxes import Box

SIZE = (100, 50)
BOX = Box(0.1, 0.2, 0.5, 0.8)
EXPECTED = [("no", pytest.approx(BOX))]
YOLO = "1 0.3 0.5 0.4 0.6\n"
OTHER_YOLO = "0 0.7 0.5 0.2 0.2\n"
NAMES = "cup\nno\n"
YAML = "names: [cup, no]\n"
VOC = """<annotation verified="yes"><filename>old.jpg</filename><size><width>{}</width><height>{}</height></size>
<object><name>no</name><part><name>rim</name></part>
<bndbox><xmin>10.0</xmin><ymin>10</ymin><xmax>50</xmax><ymax>40</ymax></bndbox></object></annotation>"""
SIZED_VOC = VOC.format(*SIZE)


def create_coco(*file_names, items=({},), **sections):
    """Return a COCO file in which each of `file_names` has `items`, whose keys override those of the expected box."""
    images = [{"id": index, "file_name": name, "width": 100, "height": 50} for index, name in enumerate(file_names)]
    defaults = {"category_id": 3, "bbox": [10, 10, 40, 30]}
    annotations = [{"image_id": image["id"], **defaults, **item} for image in images for item in items]
    categories = [{"id": 0, "name": "all"}, {"id": 3, "name": "no"}]
    return json.dumps({"images": images, "annotations": annotations, "categories": categories} | sections)


def create_labelme(image_path, *shapes):
    """Return a LabelMe file with `shapes`, whose keys override those of the expected rectangle."""
    default = {"label": "no", "points": [[50, 40], [10, 10]], "shape_type": "rectangle", "group_id": None}
    shapes = [default | shape for shape in shapes or [{}]]
    return json.dumps({"shapes": shapes, "imagePath": image_path, "imageWidth": 100, "imageHeight": 50})


def create_files(root, image_names, contents):
    """Create the space-separated `image_names` and the text or binary files in `contents`, and return `root`."""
    for name in (*image_names.split(), *contents):
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        if name not in contents:
            Image.new("RGB", SIZE).save(root / name)
        else:
            (root / name).write_bytes(contents[name].encode() if isinstance(contents[name], str) else contents[name])
    return root


def list_objects(image):
    return [(item.label, item.box) for item in image.boxes]


def read_objects(root):
    """Return the labels and boxes of each image under `root`, by relative path."""
    return {image.path.relative_to(root).as_posix(): list_objects(image) for image in read_dataset(root)}


def read_splits(root):
    return {image.path.relative_to(root).as_posix(): image.split for image in read_dataset(root)}
