"""Runs the resize, the backbone and the score graph at one batch size, on fixed buffers."""

import logging
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple, TypeAlias, cast

import numpy as np

from tclds_rt.backends.gpu.device import Arena, Buffer, Driver, Program, Upload, capture_step
from tclds_rt.backends.gpu.resize_filters import Canvas, get_canvases
from tclds_rt.backends.gpu.resizer import DeviceResizer
from tclds_rt.bundle.reading import SCORE_FILE, Network
from tclds_rt.errors import TcldsError
from tclds_rt.images.crops import Crops, NetworkInput
from tclds_rt.images.frames import Frame

ProgramLoader: TypeAlias = Callable[[str, int], Program]
"""Takes a graph name, as `read_device_graph` does, and a batch size."""

log = logging.getLogger(__name__)


class StagedBatch(NamedTuple):
    """Inputs that are ready for `Pipeline.launch`."""

    input_count: int
    resizer: DeviceResizer | None
    """None if the host has resized the inputs."""


class Pipeline:
    """A network's programs and buffers for one batch size. Every method requires the driver's context to be current."""

    def __init__(
        self, driver: Driver, network: Network, batch_size: int, backbone_name: str, load_program: ProgramLoader
    ) -> None:
        self.batch_size = batch_size
        self.uses_cuda_graph = False
        self.resizers: list[DeviceResizer] = []
        self._driver = driver
        self._network = network
        self._preprocessor = network.preprocessor
        self._arena = Arena(driver)
        self._score_arena = Arena(driver)  # Freed whenever the score graph is bound to new buffers.
        try:
            self._score_program = load_program(SCORE_FILE, batch_size)
            self._pixels = self._arena.allocate_buffer((batch_size, *network.input_shape), np.uint8)
            self._descriptors = self._arena.allocate_buffer((batch_size, *network.descriptor_shape))
            self._outputs = self._arena.allocate_buffer((batch_size, *network.output_shape))
            buffers = {"pixels": self._pixels, "descriptors": self._descriptors}
            self._enqueue_backbone = load_program(backbone_name, batch_size).bind(buffers, self._arena)
            for canvas in get_canvases(network, batch_size):
                self._add_resizer(canvas, load_program)
        except BaseException:
            self.free()
            raise

    def bind_score_inputs(self, score_buffers: Mapping[str, Buffer]) -> None:
        """Bind the score graph to `score_buffers`, whose contents may change later, and capture the inference pass."""
        self._score_arena.free()
        buffers = {"descriptors": self._descriptors, **score_buffers, "answers": self._outputs}
        enqueue_scoring = self._score_program.bind(buffers, self._score_arena)

        def enqueue_inference() -> None:
            self._enqueue_backbone()
            enqueue_scoring()
            self._driver.download(*self._outputs)

        self._launch_inference = capture_step(enqueue_inference, self._score_program, self._score_arena)
        self.uses_cuda_graph = self._score_program.manages_cuda_graph or self._launch_inference is not enqueue_inference

    def find_resizer(self, network_input: NetworkInput) -> DeviceResizer | None:
        """Return the resizer with the smallest canvas that `network_input` fits, or None if it needs or fits none."""
        if isinstance(network_input, Crops):
            for resizer in self.resizers:
                if resizer.canvas.fits(network_input):
                    return resizer
        return None

    def stage(self, inputs: Sequence[NetworkInput], upload: Upload) -> StagedBatch:
        """Copy `inputs` to pinned memory, and send frames with `upload`. The backbone may still be running."""
        resizers = list(map(self.find_resizer, inputs))
        if resizer := next(filter(None, resizers), None):  # A batch has only one canvas.
            crops = inputs if all(resizers) else list(map(self._fit_to_canvas, inputs, resizers))
            resizer.stage(cast("Sequence[Crops]", crops), upload)
        else:
            for pixels, network_input in zip(self._pixels.host, inputs, strict=False):
                pixels[...] = self._preprocessor.prepare_on_host(network_input)
        return StagedBatch(len(inputs), resizer)

    def launch(self, staged: StagedBatch) -> None:
        """Enqueue all the work for `staged`. The driver's event marks when the next batch may be staged."""
        self._enqueue_input(staged)
        self._driver.record_event()
        self._launch_inference()

    def read_outputs(self, input_count: int) -> np.ndarray:
        """Wait for the launched work, and return a copy of the first `input_count` outputs."""
        self._driver.synchronize()
        return self._outputs.host[:input_count].copy()

    def extract_descriptors(self, inputs: Sequence[NetworkInput]) -> np.ndarray:
        """Run only the resize and the backbone on `inputs`, and return their descriptors."""
        self._enqueue_input(self.stage(inputs, self._driver.upload))
        self._enqueue_backbone()
        self._driver.download(self._descriptors.host[: len(inputs)], self._descriptors.address)
        self._driver.synchronize()
        return self._descriptors.host[: len(inputs)].copy()

    def free(self) -> None:
        self._score_arena.free()
        self._arena.free()

    def _add_resizer(self, canvas: Canvas, load_program: ProgramLoader) -> None:
        """Add a resizer for `canvas`. A failure is only logged, because the host's resize gives the same pixels."""
        self._arena.add_resource(arena := Arena(self._driver))
        try:
            resizer = DeviceResizer(
                self._network, canvas, load_program(canvas.graph_name, self.batch_size), self._pixels, arena
            )
            resizer.check_against_host()
        except TcldsError as error:
            arena.free()
            log.warning(
                "Not using %s for batch size %d, so the host may resize: %s", canvas.graph_name, self.batch_size, error
            )
        else:
            self.resizers.append(resizer)

    def _fit_to_canvas(self, network_input: NetworkInput, resizer: DeviceResizer | None) -> NetworkInput:
        """Resize `network_input` on the host if it has no `resizer`. The device's resize then only copies it."""
        if resizer:
            return network_input
        return self._preprocessor.crop_frame(Frame(self._preprocessor.prepare_on_host(network_input), "rgb"))

    def _enqueue_input(self, staged: StagedBatch) -> None:
        if staged.resizer:
            staged.resizer.launch()
        else:
            self._driver.upload(self._pixels.address, self._pixels.host[: staged.input_count])
