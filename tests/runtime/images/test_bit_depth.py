import cv2
import numpy as np
import pytest
import tifffile
from PIL import ExifTags, Image

from tests.runtime.images.comparison import compute_mean_error


@pytest.mark.parametrize(
    ("dtype", "scale", "outlier"),
    [("u2", 4, 65535), ("u2", 16, 5000), ("i4", 1, -1), ("f4", 1, 300)]
    + [("f4", 1 / 255, outlier) for outlier in (1.6, -0.03, -9, np.nan, np.inf)],
)
def test_outliers_do_not_change_array_scale(cat_image, dtype, scale, outlier):
    array = (np.asarray(cat_image).astype(float) * scale).astype(dtype)
    array[0, :5] = outlier
    assert compute_mean_error(array, cat_image, order="rgb") < 0.1


def test_outlier_does_not_change_float_file_scale(cat_image, tmp_path):
    depth_map = np.asarray(cat_image.convert("L")).astype(np.float32) * 40
    Image.fromarray(depth_map).save(tmp_path / "clean.tiff")
    depth_map[0, 0] = 1e9
    Image.fromarray(depth_map).save(tmp_path / "outlier.tiff")
    assert compute_mean_error(tmp_path / "outlier.tiff", tmp_path / "clean.tiff") < 1


@pytest.mark.parametrize("bit_depth", [12, 16])
def test_16_bit_grayscale_file_is_scaled(cat_image, tmp_path, bit_depth):
    gray_image = cat_image.convert("L")
    path = tmp_path / "gray.png"
    Image.fromarray(np.asarray(gray_image).astype(np.uint16) << (bit_depth - 8)).save(path)
    assert compute_mean_error(path, gray_image) < 1


@pytest.mark.parametrize("suffix", ["png", "tiff", "ppm"])
@pytest.mark.parametrize("bit_depth", [10, 12, 16])
def test_16_bit_color_file_is_scaled(cat_image, tmp_path, suffix, bit_depth):
    path = tmp_path / f"color.{suffix}"
    cv2.imwrite(path, np.asarray(cat_image)[..., ::-1].astype(np.uint16) << (bit_depth - 8))
    assert compute_mean_error(path, cat_image) == 0


def test_16_bit_color_file_follows_exif_orientation(cat_image, tmp_path):
    rotated = np.asarray(cat_image.rotate(90, expand=True)).astype(np.uint16) << 4
    path = tmp_path / "rotated.tiff"
    tifffile.imwrite(path, rotated, extratags=[(int(ExifTags.Base.Orientation), "H", 1, 6)])
    assert compute_mean_error(path, cat_image) == 0


def test_opaque_alpha_does_not_change_bit_depth(cat_image):
    bgr = np.asarray(cat_image)[..., ::-1].astype(np.uint16) << 4
    assert compute_mean_error(np.dstack([bgr, np.full_like(bgr[..., 0], 65535)]), cat_image) == 0


def test_big_endian_array_is_scaled(cat_image):
    bgr = np.asarray(cat_image)[..., ::-1].astype(np.uint16) << 4
    assert compute_mean_error(bgr.astype(">u2"), cat_image) == 0


def test_float_slightly_above_one_is_clipped(cat_image):
    bgr = np.asarray(cat_image)[..., ::-1] / 255
    bgr[0, 0] = 1.01
    assert compute_mean_error(bgr, cat_image) < 0.1
