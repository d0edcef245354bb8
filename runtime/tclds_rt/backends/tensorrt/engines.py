"""Loads or builds TensorRT engines, and accepts them only if they reproduce the bundle's reference outputs."""

import logging
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from tclds_rt.backends.base import PrecisionError, Scorer
from tclds_rt.backends.device_graphs import RESIZE_GRAPHS
from tclds_rt.backends.gpu.backend import GpuBackend
from tclds_rt.backends.gpu.device import Driver
from tclds_rt.backends.gpu.profiles import get_batch_sizes
from tclds_rt.backends.self_check import MismatchError, verify_backend
from tclds_rt.backends.tensorrt.library import BuildError, load_library
from tclds_rt.backends.tensorrt.runner import Engine
from tclds_rt.backends.tensorrt.store import WEAK_FP16_GRAPH, EngineStore
from tclds_rt.bundle.reading import GPU_BACKBONE_FILES, SCORE_FILE, DamagedBundleError, Network
from tclds_rt.errors import TcldsError

Plans = dict[tuple[str, int], bytes]
"""Serialized engines, keyed by graph name and batch size."""

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class BuildPolicy:
    allow_build: bool = True
    retry_failed: bool = False
    """Whether to build graphs that have a recorded failure."""
    output_directory: Path | None = None
    """A bundle directory that receives a copy of the engines and of the failure records."""


def open_tensorrt(network: Network, scorer: Scorer, driver: Driver, precision: str, policy: BuildPolicy) -> GpuBackend:
    """Return a back end for `network`, verified against `scorer`, building engines as `policy` allows.

    Raise PrecisionError if the engines for `precision` cannot be built, or give wrong outputs, on this GPU.
    """
    loader = _EngineLoader(network, scorer, driver, precision, policy)
    try:
        return loader.open_backend(GPU_BACKBONE_FILES[precision])
    except PrecisionError as error:
        # Weak typing cannot keep the layers that are known to overflow in FP32.
        if precision != "fp16" or not loader.library.has_weak_typing or network.manifest.beyond_fp16:
            raise
        log.warning("%s; falling back to weakly typed fp16", error)
    return loader.open_backend(WEAK_FP16_GRAPH)


class _EngineLoader:
    def __init__(self, network: Network, scorer: Scorer, driver: Driver, precision: str, policy: BuildPolicy) -> None:
        self.library = load_library()
        self._network = network
        self._scorer = scorer
        self._driver = driver
        self._precision = precision
        self._policy = policy
        self._store = EngineStore(self.library, driver, network)
        self._batch_sizes = get_batch_sizes(network, driver.integrated)

    def open_backend(self, backbone_name: str) -> GpuBackend:
        """Return a verified back end for `backbone_name`. Stored engines that fail are rebuilt once."""
        # The score graph is first: it builds quickly, and every backbone depends on it.
        keys = [(name, batch_size) for name in (SCORE_FILE, backbone_name) for batch_size in self._batch_sizes]
        stored_plans = {key: plan for key in keys if (plan := self._store.read_plan(*key))}
        if len(stored_plans) < len(keys):
            self._check_recorded_failure(backbone_name)
        plans = {key: stored_plans.get(key) or self._build_plan(*key) for key in keys}
        try:
            return self._create_verified_backend(backbone_name, plans)
        except PrecisionError as error:
            if not stored_plans:
                raise self._record_failure(backbone_name, error, stored_plans) from error
            log.warning("The stored engines failed verification: %s", error)
        self._check_recorded_failure(backbone_name)
        plans |= {key: self._build_plan(*key) for key in stored_plans}
        try:
            return self._create_verified_backend(backbone_name, plans)
        except PrecisionError as error:
            raise self._record_failure(backbone_name, error, stored_plans) from error

    def _create_verified_backend(self, backbone_name: str, plans: Plans) -> GpuBackend:
        plans = dict(plans)

        def load_engine(graph_name: str, batch_size: int) -> Engine:
            if graph_name not in RESIZE_GRAPHS:
                return Engine(self.library, plans[graph_name, batch_size])
            engine, plans[graph_name, batch_size] = self._load_resize_engine(graph_name, batch_size)
            return engine

        try:
            backend = GpuBackend("tensorrt", self._precision, self._driver, self._network, backbone_name, load_engine)
            verify_backend(backend, self._network, self._scorer)
        except (PrecisionError, DamagedBundleError):
            raise
        except TcldsError as error:
            raise PrecisionError(str(error)) from error
        try:
            for (graph_name, batch_size), plan in plans.items():
                self._store.delete_failure(graph_name)
                if self._policy.output_directory:
                    self._store.save_plan(graph_name, batch_size, plan, self._policy.output_directory)
        except BaseException:
            backend.close()
            raise
        return backend

    def _load_resize_engine(self, graph_name: str, batch_size: int) -> tuple[Engine, bytes]:
        """Return the engine and its plan. A failure does not reject the precision, because the host can resize."""
        if plan := self._store.read_plan(graph_name, batch_size):
            with suppress(TcldsError):
                return Engine(self.library, plan), plan
        plan = self._build_plan(graph_name, batch_size)
        return Engine(self.library, plan), plan

    def _build_plan(self, graph_name: str, batch_size: int) -> bytes:
        """Build a plan and save it unverified, so that a later failure or Ctrl-C keeps it. Every start verifies it."""
        self._check_recorded_failure(graph_name)
        if not self._policy.allow_build:
            raise TcldsError(
                f"{self._network.directory} has no working {self._precision} engine for {self._driver.name} with "
                f"{self.library.title}, and engine builds are disabled: run `tclds-rt build --out DIR` on a machine "
                "with the same GPU and TensorRT version"
            )
        try:
            plan = self._store.build_plan(graph_name, batch_size)
        except BuildError as error:
            raise self._record_failure(graph_name, error, {}) from error
        self._store.save_plan(graph_name, batch_size, plan)
        return plan

    def _record_failure(self, graph_name: str, error: TcldsError, stored_plans: Plans) -> TcldsError:
        """Record `error` for `graph_name`, and return the exception to raise.

        Engines with wrong outputs are deleted, except the score engines in `stored_plans`, which other precisions use.
        """
        self._store.save_failure(graph_name, str(error))
        if isinstance(error, MismatchError):
            for batch_size in self._batch_sizes:
                self._store.delete_plan(graph_name, batch_size)
                if (SCORE_FILE, batch_size) not in stored_plans:
                    self._store.delete_plan(SCORE_FILE, batch_size)
        return self._report_failure(graph_name, str(error))

    def _check_recorded_failure(self, graph_name: str) -> None:
        if not self._policy.retry_failed and (reason := self._store.read_failure(graph_name)):
            raise self._report_failure(graph_name, reason)

    def _report_failure(self, graph_name: str, reason: str) -> TcldsError:
        """Save `reason` in the policy's output directory, if it has one, and return the exception to raise."""
        if self._policy.output_directory:
            self._store.save_failure(graph_name, reason, self._policy.output_directory)
        error_type = TcldsError if graph_name == SCORE_FILE else PrecisionError  # All precisions share the score graph.
        return error_type(f"{reason} (run `tclds-rt build` to retry)")
