"""Decodes Image and CompressedImage messages without cv_bridge, which is tied to one build of OpenCV and numpy."""

import io
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from tclds_rt.errors import TcldsError
from tclds_rt.images.frames import ChannelOrder, Frame, cv2
from tclds_rt.images.reading import OpenFile, load_full_frame
from tclds_rt.limits import MAX_PIXELS

if TYPE_CHECKING:
    from sensor_msgs.msg import CompressedImage, Image


class _Layout(NamedTuple):
    channel_count: int
    order: ChannelOrder = "bgr"
    conversion: int | None = None
    """The OpenCV color conversion code that gives three channels in `order`."""
    sample_bytes: int = 1
    chroma_row_ratio: float = 0
    """The number of additional data rows per image row."""


# Each of these has an 8-bit and a 16-bit encoding.
_BASE_LAYOUTS = {
    "rgb": _Layout(3, "rgb"),
    "bgr": _Layout(3),
    "rgba": _Layout(4, "rgb", cv2.COLOR_RGBA2RGB),  # A camera's fourth channel is padding, not alpha.
    "bgra": _Layout(4, "bgr", cv2.COLOR_BGRA2BGR),
    "mono": _Layout(1),
    # OpenCV names a Bayer pattern from its second row and column, and ROS from its first.
    "bayer_rggb": _Layout(1, "bgr", cv2.COLOR_BayerBG2BGR),
    "bayer_bggr": _Layout(1, "bgr", cv2.COLOR_BayerRG2BGR),
    "bayer_gbrg": _Layout(1, "bgr", cv2.COLOR_BayerGR2BGR),
    "bayer_grbg": _Layout(1, "bgr", cv2.COLOR_BayerGB2BGR),
}
_LAYOUTS = {
    **{
        f"{name}{8 * sample_bytes}": layout._replace(sample_bytes=sample_bytes)
        for name, layout in _BASE_LAYOUTS.items()
        for sample_bytes in (1, 2)
    },
    **dict.fromkeys(["uyvy", "yuv422"], _Layout(2, "bgr", cv2.COLOR_YUV2BGR_UYVY)),
    **dict.fromkeys(["yuyv", "yuv422_yuy2"], _Layout(2, "bgr", cv2.COLOR_YUV2BGR_YUYV)),
    "nv12": _Layout(1, "bgr", cv2.COLOR_YUV2BGR_NV12, chroma_row_ratio=0.5),
    "nv21": _Layout(1, "bgr", cv2.COLOR_YUV2BGR_NV21, chroma_row_ratio=0.5),
    "8UC1": _BASE_LAYOUTS["mono"],
    "8UC3": _BASE_LAYOUTS["bgr"],
    "8UC4": _BASE_LAYOUTS["bgra"],
}


def decode_image(image: "Image") -> Frame:
    """Return `image` as a frame. For rgb8, bgr8 and mono8, its pixels are a view of the message's data."""
    if (layout := _LAYOUTS.get(image.encoding)) is None:
        raise TcldsError(
            f"the encoding {image.encoding[:40]!r} is not supported: publish rgb8, bgr8, mono8, YUV or Bayer images"
        )
    pixels = _read_samples(image, layout)
    if layout.conversion is not None:
        try:
            pixels = cv2.cvtColor(pixels, layout.conversion)
        except cv2.error as error:
            raise TcldsError(f"a {image.encoding} image cannot be {image.width} x {image.height} pixels") from error
    return load_full_frame(pixels, layout.order)


def decode_compressed_image(image: "CompressedImage") -> Frame:
    """Return `image` as a frame, with the channel order and the demosaicing that its `format` requires."""
    frame = load_full_frame(OpenFile(f"a {image.format[:40]!r} CompressedImage", io.BytesIO(image.data)))
    # image_transport writes the camera's encoding and then the file's, as in "rgb8; jpeg compressed bgr8".
    source_encoding, _, stored_format = image.format.partition(";")
    if "compressed rgb" in stored_format:  # OpenCV's encoder treated the RGB data as BGR.
        return Frame(frame.to_rgb(), "bgr")
    if source_encoding.startswith("bayer") and source_encoding in _LAYOUTS and "compressed bgr" not in stored_format:
        return Frame(cv2.cvtColor(frame.to_rgb()[..., 0], _LAYOUTS[source_encoding].conversion), "bgr")
    return frame


def _read_samples(image: "Image", layout: _Layout) -> np.ndarray:
    """Return the data of `image` with shape (rows, width, channels), in native byte order and without row padding."""
    description = f"a {image.encoding} image of {image.width} x {image.height} pixels"
    row_count = int(image.height * (1 + layout.chroma_row_ratio))
    pixel_bytes = layout.channel_count * layout.sample_bytes
    if not 0 < image.width * image.height <= MAX_PIXELS:
        raise TcldsError(f"{description} is empty, or exceeds the limit of {MAX_PIXELS:,} pixels")
    if image.step < (row_bytes := image.width * pixel_bytes):
        raise TcldsError(f"{description} requires a step of at least {row_bytes}, not {image.step}")
    if len(image.data) < (required_bytes := (row_count - 1) * image.step + row_bytes):
        raise TcldsError(f"{description} requires {required_bytes:,} bytes of data, not {len(image.data):,}")
    dtype = np.dtype(f"{'>' if image.is_bigendian else '<'}u{layout.sample_bytes}")
    strides = (image.step, pixel_bytes, layout.sample_bytes)
    view: np.ndarray = np.ndarray((row_count, image.width, layout.channel_count), dtype, image.data, strides=strides)
    return view if layout.sample_bytes == 1 else view.astype(np.uint16)
