"""Stores TensorRT engines and failure records in the user's cache, or in a bundle that ships them."""

import hashlib
import json
import logging
import os
import platform
from contextlib import suppress
from pathlib import Path

from tclds_rt.backends.device_graphs import hash_device_graph, read_device_graph
from tclds_rt.backends.gpu.device import ContextGuard, Driver
from tclds_rt.backends.gpu.profiles import get_profile
from tclds_rt.backends.tensorrt.library import Library
from tclds_rt.backends.tensorrt.usage_records import FAILURE_SUFFIX, record_usage, remove_superseded_engines
from tclds_rt.bundle.detector import DetectorBundle, DetectorNetwork
from tclds_rt.bundle.loading import get_template_name, list_other_releases
from tclds_rt.bundle.reading import GPU_BACKBONE_FILES, Bundle, Network
from tclds_rt.bundle.writing import list_replaceable_files
from tclds_rt.errors import TcldsError
from tclds_rt.files import add_checksum, get_cache_directory, strip_checksum, write_atomically

SHIPPED_ENGINES_DIRECTORY = "engines"
WEAK_FP16_GRAPH = "backbone.weak-fp16"  # Not a file: the FP32 graph, built so that TensorRT chooses the FP16 layers.
_BUILDER_VERSION = 1  # Increment when the builder's settings change, to invalidate cached engines.

log = logging.getLogger(__name__)


class EngineStore:
    """The stored engines of one network, for one GPU type and TensorRT release.

    An engine file is the plan followed by its SHA-256, because TensorRT may crash on a corrupt plan.
    """

    def __init__(self, library: Library, driver: Driver, network: Network) -> None:
        self._library = library
        self._driver = driver
        self._network = network
        self._workspace_bytes = get_profile(network.manifest.target, driver.integrated).workspace_bytes
        self._gpu_key = [driver.name, driver.capability, driver.multiprocessors]  # Orins differ only in the last.
        self._machine_key = [library.title, *self._gpu_key, platform.system(), platform.machine()]
        self._cache_directory = get_cache_directory() / "engines"

    def get_file_name(self, graph_name: str, batch_size: int) -> str:
        """Return the engine file name for `graph_name` and `batch_size`. It hashes all that the plan depends on."""
        graph_digest = hash_device_graph(self._network, _get_source_graph(graph_name))
        digest = _hash_key([graph_digest, batch_size, self._workspace_bytes, _BUILDER_VERSION, *self._machine_key])
        return f"{graph_name.removesuffix('.onnx')}-batch{batch_size}-{digest}.engine"

    def read_plan(self, graph_name: str, batch_size: int) -> bytes | None:
        """Return the stored plan for `graph_name` and `batch_size`, or None if there is none with a valid checksum."""
        for path in self._find_files(self.get_file_name(graph_name, batch_size)):
            if plan := strip_checksum(path.read_bytes()):
                self._record_usage(graph_name, batch_size)
                return plan
            log.warning("%s is damaged (checksum mismatch)", path)
        return None

    def build_plan(self, graph_name: str, batch_size: int) -> bytes:
        """Build and return the plan for `graph_name` and `batch_size`, without saving it."""
        from tclds_rt.backends.tensorrt.builder import build_engine  # Imports onnx, which is slow.

        log.info(
            "Building %s for batch size %d with %s. This is done once", graph_name, batch_size, self._library.title
        )
        timing_cache = self._cache_directory / f"timings-{_hash_key(self._machine_key)}.cache"
        return build_engine(
            self._library,
            read_device_graph(self._network, _get_source_graph(graph_name), batch_size),
            batch_size,
            self._workspace_bytes,
            timing_cache,
            weak_fp16=graph_name == WEAK_FP16_GRAPH,
            context=ContextGuard(self._driver),
        )

    def save_plan(self, graph_name: str, batch_size: int, plan: bytes, bundle_directory: Path | None = None) -> None:
        """Save `plan` for `graph_name` and `batch_size` in `bundle_directory`, or by default in the cache."""
        self._write_file(self.get_file_name(graph_name, batch_size), add_checksum(plan), bundle_directory)
        self._record_legacy_usage(graph_name, batch_size)
        self._record_usage(graph_name, batch_size)

    def delete_plan(self, graph_name: str, batch_size: int) -> None:
        self._delete_cached_file(self.get_file_name(graph_name, batch_size))

    def read_failure(self, graph_name: str) -> str | None:
        """Return why the engine for `graph_name` failed before, if it did. This spares each start a futile build."""
        paths = self._find_files(self._get_failure_file_name(graph_name))
        return paths[0].read_text(errors="replace") if paths else None

    def save_failure(self, graph_name: str, reason: str, bundle_directory: Path | None = None) -> None:
        """Save the `reason` that `graph_name` failed in `bundle_directory`, or by default in the cache."""
        self._write_file(self._get_failure_file_name(graph_name), reason.encode(), bundle_directory)

    def delete_failure(self, graph_name: str) -> None:
        self._delete_cached_file(self._get_failure_file_name(graph_name))

    def _record_usage(self, graph_name: str, batch_size: int) -> None:
        engine_path = self._cache_directory / self.get_file_name(graph_name, batch_size)
        record_usage(engine_path, self._get_consumer_key(graph_name, batch_size))
        remove_superseded_engines(self._cache_directory)

    def _record_legacy_usage(self, graph_name: str, batch_size: int) -> None:
        """Add usage records for the same pretrained model's engines from releases that wrote none."""
        for release_directory in list_other_releases(self._network.directory):
            with suppress(TcldsError, OSError):
                store = EngineStore(self._library, self._driver, Bundle(release_directory))
                engine_path = self._cache_directory / store.get_file_name(graph_name, batch_size)
                record_usage(engine_path, self._get_consumer_key(graph_name, batch_size), engine_path.stat().st_mtime)

    def _get_consumer_key(self, graph_name: str, batch_size: int) -> str:
        """Return a key that is stable when the bundle is exported again, and when tclds or TensorRT is upgraded."""
        directory = self._network.directory
        model_id = get_template_name(directory) or os.path.realpath(directory)
        stage_name = self._network.stage.name if isinstance(self._network, DetectorNetwork) else None
        return _hash_key([model_id, stage_name, graph_name, batch_size, *self._gpu_key])

    def _get_failure_file_name(self, graph_name: str) -> str:
        return self.get_file_name(graph_name, batch_size=1) + FAILURE_SUFFIX

    def _delete_cached_file(self, file_name: str) -> None:
        with suppress(OSError):  # The file is missing, or the cache is read-only.
            (self._cache_directory / file_name).unlink()

    def _find_files(self, file_name: str) -> list[Path]:
        # The cache is first, so that a rebuilt engine overrides a faulty one in a read-only bundle.
        shipped_path = self._network.directory / SHIPPED_ENGINES_DIRECTORY / file_name
        paths = (self._cache_directory / file_name, *filter(self._network.contains_path, [shipped_path]))
        return [path for path in paths if path.is_file()]

    def _write_file(self, file_name: str, content: bytes, bundle_directory: Path | None) -> None:
        directory = bundle_directory / SHIPPED_ENGINES_DIRECTORY if bundle_directory else self._cache_directory
        path = directory / file_name
        if bundle_directory:
            bundle_type = DetectorBundle if isinstance(self._network, DetectorNetwork) else Bundle
            list_replaceable_files(bundle_directory, bundle_type)  # Raises for a newer, foreign or damaged bundle.
            if directory.is_symlink():
                raise TcldsError(f"{directory} is a link, but a bundle's engines must be inside the bundle directory")
        try:
            write_atomically(path, content)
        except OSError as error:
            if bundle_directory:
                raise TcldsError(f"{path}: {error.strerror}") from error
            log.warning(
                "Cannot store %s (%s). `tclds-rt build --out DIR` ships engines in a bundle", path, error.strerror
            )


def _get_source_graph(graph_name: str) -> str:
    return GPU_BACKBONE_FILES["fp32"] if graph_name == WEAK_FP16_GRAPH else graph_name


def _hash_key(key: object) -> str:
    return hashlib.sha256(json.dumps(key).encode()).hexdigest()[:16]
