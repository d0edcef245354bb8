import json
from pathlib import Path

import cv2
import numpy as np
import pytest
from PIL import ExifTags, Image, ImageOps
from typer.testing import CliRunner

from tclds_rt import Classifier, TcldsError
from tclds_rt.cli import make_app
from tclds_rt.images.directories import expand_path_argument
from tclds_rt.images.layouts import list_class_images
from tclds_rt.images.reading import load_downscaled_image, load_image
from tests.runtime.images.comparison import INPUT_SIZE, compute_mean_error

REPOSITORY = Path(__file__).parents[3]
HEIC_PATH = REPOSITORY / "tests" / "formats" / "turned-chelsea.heic"
MIXED_FORMAT_COUNT = 9


def create_exif(orientation):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = orientation
    return exif


@pytest.mark.parametrize("suffix", ["png", "JPG", "webp", "tiff", "bmp", "avif"])
def test_file_format_is_decoded(cat_image, tmp_path, suffix):
    path = tmp_path / f"cat.{suffix}"
    cat_image.save(path)
    assert compute_mean_error(path, cat_image) < 4


def test_cmyk_jpeg_follows_exif_orientation(cat_image, tmp_path):
    path = tmp_path / "rotated.jpg"
    cat_image.rotate(90, expand=True).convert("CMYK").save(path, exif=create_exif(6), quality=95)
    assert compute_mean_error(path, cat_image) < 4


def test_pil_image_ignores_exif_orientation(cat_image, tmp_path):
    path = tmp_path / "tagged.png"
    cat_image.save(path, exif=create_exif(6))
    assert compute_mean_error(Image.open(path), cat_image) == 0
    assert compute_mean_error(Image.open(path).rotate(-90, expand=True), path) == 0


@pytest.mark.parametrize("suffix", ["jpg", "png", "tiff", "webp", "avif"])
def test_exif_orientations_match_pillow(cat_image, tmp_path, suffix):
    for orientation in range(1, 9):
        path = tmp_path / f"{orientation}.{suffix}"
        cat_image.resize((60, 40)).save(path, exif=create_exif(orientation))
        assert np.array_equal(load_downscaled_image(path, 60), ImageOps.exif_transpose(Image.open(path)))


def test_heic_is_decoded_upright():
    assert compute_mean_error(HEIC_PATH, REPOSITORY / "export" / "photos" / "chelsea.jpg") < 8


def test_truncated_heic_is_rejected(tmp_path):
    # A phone writes its tiles last, but this file ends with metadata. Overstating the data's length simulates that.
    head, box_type, tail = HEIC_PATH.read_bytes().partition(b"mdat")
    path = tmp_path / "partial.heic"
    path.write_bytes(head[:-4] + (len(tail) + 100).to_bytes(4, "big") + box_type + tail)
    with pytest.raises(TcldsError, match=r"partial\.heic.*truncated"):
        load_image(path, 32)


def test_truncated_jpeg_is_rejected(cat_image, tmp_path):
    path = tmp_path / "partial.jpg"
    cat_image.save(path)
    path.write_bytes(path.read_bytes()[:3000])
    with pytest.raises(TcldsError, match=r"partial\.jpg.*truncated"):
        load_image(path, 32)


def test_postscript_is_rejected(cat_image, tmp_path):
    path = tmp_path / "program.jpg"
    cat_image.save(path, "EPS")
    with pytest.raises(TcldsError, match="not an image"):
        load_image(path, 32)


def test_transparent_pixels_become_white():
    image = Image.new("RGBA", (20, 20), (0, 0, 0, 0))
    image.putpixel((0, 0), (9, 9, 9, 255))
    assert load_image(image, 20)[[0, -1], [0, -1]].tolist() == [[9, 9, 9], [255, 255, 255]]


def test_color_array_layouts_are_equivalent(cat_image):
    rgb = np.asarray(cat_image)  # Read-only.
    bgr = np.ascontiguousarray(rgb[..., ::-1])
    bgrx = np.dstack([bgr, np.zeros_like(bgr[..., 0])])
    for array in (bgr, rgb[..., ::-1], bgr / 255, bgr.astype(np.float32), bgrx, np.asfortranarray(bgr)):
        assert compute_mean_error(array, cat_image) == 0
    assert compute_mean_error(rgb, cat_image, order="rgb") == 0


def test_grayscale_array_layouts_are_equivalent(cat_image):
    gray_image = cat_image.convert("L")
    assert compute_mean_error(np.asarray(gray_image), gray_image) == 0
    assert compute_mean_error(np.asarray(gray_image)[..., None], gray_image) == 0


@pytest.mark.parametrize(
    ("image", "message"),
    [
        (np.zeros((3, 40, 40), np.uint8), "shape"),
        (np.zeros((0, 4, 3), np.uint8), "shape"),
        (np.full((4, 4, 3), np.nan), "0..1"),
        (np.full((4, 4, 3), -1.0), "0..1"),
        (None, "NoneType"),
    ],
)
def test_invalid_input_is_rejected(image, message):
    with pytest.raises(TcldsError, match=message):
        load_image(image, 32)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("suffix", ["jpg", "png", "tiff", "webp"])
@pytest.mark.parametrize("limit", [1_000, 3_000], ids=["error", "warning"])
def test_pillow_pixel_limit_is_ignored_and_preserved(tmp_path, monkeypatch, suffix, limit):
    path = tmp_path / f"large.{suffix}"
    Image.new("RGB", (64, 64), "white").save(path)
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", limit)
    assert load_image(path, 32).min() > 250
    assert limit == Image.MAX_IMAGE_PIXELS


def test_header_above_pixel_limit_is_rejected(tmp_path):
    path = tmp_path / "huge.ppm"
    path.write_bytes(b"P6 60000 60000 255 abc")
    with pytest.raises(TcldsError, match="limit of"):
        load_image(path, 32)


@pytest.fixture
def mixed_format_directory(cat_image, tmp_path):
    """A class directory with one image in `MIXED_FORMAT_COUNT` encodings, and some files that are not images."""
    directory = tmp_path / "data" / "cat"
    directory.mkdir(parents=True)
    for name in ("rotated.JPG", "rotated.webp", "rotated.avif", "rotated.tiff"):
        options = {} if "tiff" in name else {"quality": 90}
        cat_image.rotate(-90, expand=True).save(directory / name, exif=create_exif(8).tobytes(), **options)
    cat_image.save(directory / "stereo.mpo", save_all=True, append_images=[cat_image.rotate(180)], quality=90)
    cat_image.convert("CMYK").save(directory / "cmyk.jpg", quality=90)
    cat_image.quantize().save(directory / "palette.png")
    cat_image.convert("RGBA").save(directory / "alpha.png")
    cv2.imwrite(directory / "12-bit.png", np.asarray(cat_image)[..., ::-1].astype(np.uint16) << 4)
    for name in (".DS_Store", "._rotated.JPG", "notes.txt"):
        (directory / name).write_text("text")
    return directory


@pytest.mark.slow
def test_training_decodes_all_formats_and_reports_invalid_file(cat_image, mixed_format_directory):
    from training.data.samples import decode_images  # Imports torch.

    root = mixed_format_directory.parent
    images = decode_images(list_class_images(root), INPUT_SIZE).items.numpy()
    assert len(images) == MIXED_FORMAT_COUNT
    assert max(compute_mean_error(image, cat_image, order="rgb") for image in images) < 4
    (mixed_format_directory / "empty.jpg").touch()
    with pytest.raises(TcldsError, match=r"empty\.jpg"):
        decode_images(list_class_images(root), INPUT_SIZE)


@pytest.mark.slow
@pytest.mark.usefixtures("default_bundle")
def test_library_and_cli_decode_all_formats(cat_image, load_sample_image, mixed_format_directory, tmp_path):
    def run_command(*arguments):
        options = ["--gallery", tmp_path / "gallery", "--backend", "cpu", "--threads", 1, "--json"]
        return CliRunner().invoke(make_app(), list(map(str, [*arguments, *options])))

    directory = mixed_format_directory
    expected_labels = ["cat"] * MIXED_FORMAT_COUNT
    with Classifier(tmp_path / "gallery", backend="cpu", threads=1) as classifier:
        classifier.enroll_classes(
            {"cat": cat_image, "upside down": cat_image.rotate(180), "cup": load_sample_image("coffee")}
        )
        results = classifier.classify_batch(expand_path_argument(directory))
        assert [result.label for result in results] == expected_labels

        (directory / "empty.jpg").touch()
        (directory / "partial.jpg").write_bytes((directory / "cmyk.jpg").read_bytes()[:3000])
        invocation = run_command("classify", directory)
        assert [json.loads(line)["label"] for line in invocation.stdout.splitlines()] == expected_labels
        assert invocation.exit_code == 1
        assert "empty.jpg" in invocation.stderr
        assert "partial.jpg" in invocation.stderr

        assert "empty.jpg" in str(run_command("enroll", directory.parent).exception)  # The first invalid file.
        assert classifier.classes["cat"] == 1
        assert run_command("enroll", "--class", "cat", directory / "rotated.[Jw]*").exit_code == 0
        assert classifier.classes["cat"] == 3
