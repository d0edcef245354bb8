"""The GPU back end for TensorRT and the CUDA provider: single-frame and batch pipelines, and the score inputs."""

from collections.abc import Iterable, Iterator

import numpy as np

from tclds_rt.backends.base import ScoreInputs
from tclds_rt.backends.gpu.device import Arena, Buffer, ContextGuard, Driver
from tclds_rt.backends.gpu.pipeline import Pipeline, ProgramLoader
from tclds_rt.backends.gpu.profiles import MIN_CLASS_CAPACITY, get_batch_sizes
from tclds_rt.bundle.reading import Network
from tclds_rt.images.crops import NetworkInput
from tclds_rt.images.frames import Pixels
from tclds_rt.iterators import batched

_MIN_BATCH_FILL = 1 / 8  # A batch takes as long when nearly empty, so up to this fraction runs one input at a time.


class GpuBackend:
    """Implements `Backend` on a GPU. `load_program` is called for `backbone_name`, and the score and resize graphs."""

    def __init__(
        self,
        name: str,
        precision: str,
        driver: Driver,
        network: Network,
        backbone_name: str,
        load_program: ProgramLoader,
    ) -> None:
        self.name = name
        self.precision = precision
        self.device_name = driver.name
        self.driver = driver
        batch_sizes = get_batch_sizes(network, driver.integrated)
        self.batch_size = batch_sizes[-1]
        self.owns_driver = False
        self._score_arena = Arena(driver)
        self._score_buffers: dict[str, Buffer] = {}
        self._pipelines: list[Pipeline] = []
        try:
            with ContextGuard(driver):
                for batch_size in batch_sizes:
                    self._pipelines.append(Pipeline(driver, network, batch_size, backbone_name, load_program))
        except BaseException:
            self.close()
            raise

    @property
    def uses_cuda_graph(self) -> bool:
        """Whether a single frame runs as a CUDA graph."""
        return self._pipelines[0].uses_cuda_graph

    def extract_descriptors(self, images: Iterable[Pixels]) -> np.ndarray:
        with ContextGuard(self.driver):
            return np.concatenate(
                [pipeline.extract_descriptors(batch) for pipeline, batch in self._assign_batches(images)]
            )

    def set_score_inputs(self, score_inputs: ScoreInputs) -> None:
        old_capacity = len(self._score_buffers["present"].host) if self._score_buffers else 0
        next_power_of_two = 1 << (score_inputs.class_count - 1).bit_length()
        capacity = max(old_capacity, MIN_CLASS_CAPACITY, next_power_of_two)
        graph_inputs = score_inputs.to_graph_inputs(capacity)
        with ContextGuard(self.driver):
            if capacity > old_capacity:
                self._score_buffers = {}
                self._score_arena.free()
                buffers = {
                    name: self._score_arena.allocate_buffer(array.shape, array.dtype.type)
                    for name, array in graph_inputs.items()
                }
                for pipeline in self._pipelines:
                    pipeline.bind_score_inputs(buffers)
                self._score_buffers = buffers
            for name, buffer in self._score_buffers.items():
                buffer.host[...] = graph_inputs[name]
                self.driver.upload(buffer.address, buffer.host)
            self.driver.synchronize()

    def compute_scores(self, inputs: Iterable[NetworkInput]) -> Iterator[np.ndarray]:
        # While the GPU runs a batch, the next one is decoded and uploaded, and the caller reads the previous one.
        driver = self.driver
        running_pipeline: Pipeline | None = None
        running_count = 0
        for pipeline, batch in self._assign_batches(inputs):
            with ContextGuard(driver):
                if running_pipeline:
                    driver.synchronize_event()
                    staged = pipeline.stage(batch, driver.prefetch)
                    outputs = running_pipeline.read_outputs(running_count)
                    driver.synchronize_prefetch()
                else:
                    staged = pipeline.stage(batch, driver.upload)
                    outputs = None
                pipeline.launch(staged)
            running_pipeline = pipeline
            running_count = len(batch)
            if outputs is not None:
                yield outputs
        if running_pipeline:
            with ContextGuard(driver):
                outputs = running_pipeline.read_outputs(running_count)
            yield outputs

    def close(self) -> None:
        with ContextGuard(self.driver):
            while self._pipelines:
                self._pipelines.pop().free()
            self._score_buffers = {}
            self._score_arena.free()
        if self.owns_driver:
            self.driver.release()

    def _assign_batches(self, inputs: Iterable[NetworkInput]) -> Iterator[tuple[Pipeline, list[NetworkInput]]]:
        """Split `inputs` into batches, in order, and yield each with the pipeline that should run it."""
        single_pipeline = self._pipelines[0]
        for batch in batched(inputs, self.batch_size):
            if len(batch) > 1 and self._is_batching_faster(batch):
                yield self._pipelines[1], batch
            else:
                for network_input in batch:
                    yield single_pipeline, [network_input]

    def _is_batching_faster(self, batch: list[NetworkInput]) -> bool:
        single_pipeline, batch_pipeline = self._pipelines
        # Exclude frames that only the single-frame pipeline can resize: in a batch, the host would resize them.
        eligible_count = sum(
            bool(batch_pipeline.find_resizer(network_input) or not single_pipeline.find_resizer(network_input))
            for network_input in batch
        )
        return eligible_count > _MIN_BATCH_FILL * self.batch_size
