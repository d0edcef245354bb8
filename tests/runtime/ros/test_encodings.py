import array
from types import SimpleNamespace

import cv2
import numpy as np
import pytest

from tclds_rt import TcldsError
from tclds_rt.ros.encodings import decode_compressed_image, decode_image

HEIGHT = 24
WIDTH = 32
RGB = (np.linspace((200, 40, 20), (170, 80, 60), HEIGHT)[:, None] + np.arange(WIDTH)[:, None]).astype(np.uint8)


def create_message(encoding, samples, padding=0, **overrides):
    """Return a fake sensor_msgs/Image of `samples`, with `padding` bytes per row. The live tests send real ones."""
    rows = np.ascontiguousarray(samples).reshape(len(samples), -1).view(np.uint8)
    data = array.array("B", np.pad(rows, ((0, 0), (0, padding)), constant_values=255).tobytes())
    fields = {"height": HEIGHT, "width": WIDTH, "step": rows.shape[1] + padding, "is_bigendian": 0, "data": data}
    return SimpleNamespace(encoding=encoding, **fields | overrides)


def encode_bayer(pattern):
    channels = np.tile(np.reshape(["rgb".index(letter) for letter in pattern], (2, 2)), (HEIGHT // 2, WIDTH // 2))
    return np.take_along_axis(RGB, channels[..., None], 2)


def encode_yuv(layout):
    planes = cv2.cvtColor(RGB, cv2.COLOR_RGB2YUV_I420)
    luma = planes[:HEIGHT]
    u, v = planes[HEIGHT:].reshape(2, HEIGHT // 2, WIDTH // 2)
    chroma = np.dstack((v, u) if layout == "nv21" else (u, v)).reshape(-1, WIDTH)
    if layout.startswith("nv"):
        return np.vstack([luma, chroma])
    return np.dstack([luma, chroma.repeat(2, 0)])[..., :: 1 if layout == "yuyv" else -1]


FOURTH_CHANNEL = np.random.default_rng(0).integers(0, 256, (HEIGHT, WIDTH), np.uint8)
BASE_SAMPLES = {
    "rgb": RGB,
    "bgr": RGB[..., ::-1],
    "rgba": np.dstack([RGB, FOURTH_CHANNEL]),
    "bgra": np.dstack([RGB[..., ::-1], FOURTH_CHANNEL]),
    **{f"bayer_{pattern}": encode_bayer(pattern) for pattern in ("rggb", "bggr", "gbrg", "grbg")},
}
SAMPLES = {
    **{f"{name}8": samples for name, samples in BASE_SAMPLES.items()},
    **{f"{name}16": samples.astype("<u2") * 256 for name, samples in BASE_SAMPLES.items()},
    **{layout: encode_yuv(layout) for layout in ("uyvy", "yuyv", "nv12", "nv21")},
    "yuv422": encode_yuv("uyvy"),
    "yuv422_yuy2": encode_yuv("yuyv"),
    "8UC3": BASE_SAMPLES["bgr"],
    "8UC4": BASE_SAMPLES["bgra"],
}


@pytest.mark.parametrize("padding", [0, 5, 64])
@pytest.mark.parametrize("encoding", SAMPLES)
def test_encoding_is_decoded(encoding, padding):
    np.testing.assert_allclose(
        decode_image(create_message(encoding, SAMPLES[encoding], padding)).to_rgb(), RGB.astype(int), atol=5
    )


@pytest.mark.parametrize(
    ("encoding", "dtype", "scale"),
    [("mono8", "u1", 1), ("8UC1", "u1", 1), ("mono16", "<u2", 16), ("mono16", ">u2", 256)],
)
def test_mono_is_decoded_at_any_depth_and_byte_order(encoding, dtype, scale):
    samples = (RGB[..., 0].astype(int) * scale).astype(dtype)
    frame = decode_image(create_message(encoding, samples, 3, is_bigendian=dtype.startswith(">")))
    np.testing.assert_array_equal(frame.to_rgb(), RGB[..., [0, 0, 0]])


@pytest.mark.parametrize("encoding", ["rgb8", "bgr8"])
def test_rgb8_and_bgr8_are_not_copied(encoding):
    image = create_message(encoding, SAMPLES[encoding], 8)
    assert np.shares_memory(decode_image(image).pixels, np.frombuffer(image.data, np.uint8))


@pytest.mark.parametrize(
    ("image", "reason"),
    [
        (create_message("32FC1", RGB), "'32FC1' is not supported"),
        (create_message("", RGB), "'' is not supported"),
        (create_message("rgb8", RGB, width=0), "is empty"),
        (create_message("rgb8", RGB, width=2**31, height=2**31), "exceeds the limit"),
        (create_message("rgb8", RGB, step=WIDTH), "step of at least 96"),
        (create_message("rgb8", RGB[:-1]), "requires 2,304 bytes"),
        (create_message("nv21", RGB[..., 0]), "requires 1,152 bytes"),
        (create_message("nv21", encode_yuv("nv21"), width=WIDTH - 1), "cannot be 31 x 24"),
    ],
)
def test_invalid_message_is_rejected_with_reason(image, reason):
    with pytest.raises(TcldsError, match=reason):
        decode_image(image)


@pytest.mark.parametrize(
    ("format", "stored_pixels"),
    [
        ("png", RGB[..., ::-1]),
        ("rgb8; png compressed bgr8", RGB[..., ::-1]),
        ("rgb8; png compressed rgb8", RGB),
        ("bayer_grbg8; png compressed ", encode_bayer("grbg")),
    ],
)
def test_compressed_image_keeps_colors(format, stored_pixels):
    image = SimpleNamespace(format=format, data=array.array("B", cv2.imencode(".png", stored_pixels)[1].tobytes()))
    np.testing.assert_allclose(decode_compressed_image(image).to_rgb(), RGB, atol=6)


@pytest.mark.parametrize("data", [b"", b"\xff\xd8\xff", bytes(40)])
def test_corrupt_compressed_image_error_names_format(data):
    with pytest.raises(TcldsError, match="'h264' CompressedImage"):
        decode_compressed_image(SimpleNamespace(format="h264", data=array.array("B", data)))
