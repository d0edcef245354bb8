"""Runs the resize graph, so that the host only copies a frame."""

from collections.abc import Sequence

import numpy as np

from tclds_rt.backends.gpu.device import Arena, Buffer, Program, Upload, capture_step
from tclds_rt.backends.gpu.resize_filters import CHANNEL_COUNT, Canvas, get_input_shapes, measure_filters
from tclds_rt.bundle.reading import Network
from tclds_rt.errors import TcldsError
from tclds_rt.images.crops import Crops
from tclds_rt.images.frames import Frame, Size
from tclds_rt.images.patches import PatchPreprocessor

MAX_LEVEL_ERROR = 2  # In 8-bit levels, relative to the host, which rounds after each halving.
_CHECK_FRAME_SHAPE = (479, 631, 3)  # Odd sizes that fit every canvas.


class DeviceResizer:
    """Writes the backbone's input `pixels` from frames on one canvas. Its memory belongs to `arena`."""

    def __init__(self, network: Network, canvas: Canvas, program: Program, pixels: Buffer, arena: Arena) -> None:
        self.canvas = canvas
        self._driver = arena.driver
        self._preprocessor = network.preprocessor
        self._pixels = pixels
        buffers = {
            name: arena.allocate_buffer(shape, np.uint8 if name == "frames" else np.float32)
            for name, shape in get_input_shapes(network, canvas, len(pixels.host)).items()
        }
        self.launch = capture_step(program.bind(buffers | {"pixels": pixels}, arena), program, arena)
        self._frames = buffers.pop("frames")
        self._parameters = buffers
        # The device's current content for each batch index, so that only changes are uploaded.
        self._frame_tokens: list[object] = [None] * len(pixels.host)
        self._geometries: list[object] = [None] * len(pixels.host)
        self._patch_table_size: Size | None = None

    def stage(self, batch: Sequence[Crops], upload: Upload) -> None:
        """Enqueue the uploads that `launch` needs for `batch`, each of which must fit the canvas."""
        frames, address = self._frames
        has_new_geometry = False
        try:
            for index, (frame, boxes, size, token) in enumerate(batch):
                height, width, *channels = frame.pixels.shape
                if token is not self._frame_tokens[index]:
                    rows = frames[index, :height]
                    rows[:, :width] = frame.pixels if channels == [CHANNEL_COUNT] else frame.to_rgb()
                    upload(address + index * frames.strides[0], rows)
                    self._frame_tokens[index] = token
                if (geometry := (boxes, size, height, width, frame.order)) != self._geometries[index]:
                    self._write_parameters(index, batch[index])
                    self._geometries[index] = geometry
                    has_new_geometry = True
            if has_new_geometry:
                for buffer in self._parameters.values():
                    upload(buffer.address, buffer.host)
        except BaseException:  # An interrupt may leave parameters written but not uploaded.
            self._geometries = [None] * len(frames)
            raise

    def check_against_host(self) -> None:
        """Raise TcldsError unless the device resizes a frame of noise as the host does, at every batch index."""
        noise = np.random.default_rng(0).integers(0, 256, _CHECK_FRAME_SHAPE, np.uint8)
        crops = self._preprocessor.crop_frame(Frame(noise, "bgr"))
        crops = crops._replace(boxes=crops.boxes * self._preprocessor.crop_count)
        self.stage([crops] * len(self._pixels.host), self._driver.upload)
        self.launch()
        self._driver.download(*self._pixels)
        self._driver.synchronize()
        error = np.abs(self._pixels.host.astype(np.int16) - self._preprocessor.prepare_on_host(crops)).max()
        if error > MAX_LEVEL_ERROR:
            raise TcldsError(f"the GPU's resize differs from the host's by {error} levels (maximum {MAX_LEVEL_ERROR})")

    def _write_parameters(self, index: int, crops: Crops) -> None:
        height, width = crops.frame.pixels.shape[:2]
        for filters, box in zip(self._parameters["filters"].host[index], crops.boxes, strict=False):
            for axis, measured in enumerate(measure_filters(box, (width, height), crops.size, self.canvas.tap_count)):
                filters[axis, : len(measured)] = measured
        self._parameters["is_bgr"].host[index] = crops.frame.order == "bgr"
        if isinstance(self._preprocessor, PatchPreprocessor) and crops.size != self._patch_table_size:
            self._parameters["patch_table"].host[...] = self._preprocessor.build_patch_table(crops.size)
            self._patch_table_size = crops.size
