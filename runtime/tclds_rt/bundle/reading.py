"""Reads and verifies bundles. A bundle is a directory with a manifest, ONNX graphs and reference outputs."""

import hashlib
import io
import json
import os
import stat
import zipfile
import zlib
from collections.abc import Mapping
from pathlib import Path
from typing import BinaryIO

import numpy as np
from pydantic import ValidationError

from tclds_rt.bundle.external_data import has_external_data
from tclds_rt.bundle.manifest import FORMAT_VERSION, BaseManifest, Manifest
from tclds_rt.bundle.ranking import RANKING_WIDTH
from tclds_rt.errors import TcldsError
from tclds_rt.images.crops import Preprocessor

MANIFEST_FILE = "manifest.json"
REFERENCE_FILE = "reference.npz"
ACTIVATION_RANGES_FILE = "activation-ranges.npz"
CPU_BACKBONE_FILES = {"fp32": "backbone.onnx", "int8": "backbone.int8.onnx"}
STATIC_INT8_FILE = "backbone.int8-static.onnx"  # For OpenVINO.
GPU_BACKBONE_FILES = {"fp32": "backbone.onnx", "fp16": "backbone.fp16.onnx", "int8": "backbone.int8-qdq.onnx"}
SCORE_FILE = "score.onnx"
SCORE_OUTPUTS = ("probabilities", "clues", "region_match", "object_map")  # The ONNX names of the fields of `Scores`.
STATISTICS_TENSOR = "traits"  # The ONNX name of the per-class statistics.
INCOMING_DIRECTORY = ".incoming"  # Committed replacement files. They take precedence until they are moved up.
_MAX_MANIFEST_BYTES = 16 << 20


class DamagedBundleError(TcldsError):
    """The files in `directory` do not form a valid bundle, for the given `reason`."""

    def __init__(self, directory: Path, reason: str) -> None:
        super().__init__(
            f"{directory}: the bundle is damaged ({reason}): copy it again, or export it to a new directory"
        )


class GraphDirectory:
    """A directory whose files are read only if they match its manifest."""

    manifest: BaseManifest
    manifest_type: type[BaseManifest]

    def __init__(self, directory: str | os.PathLike[str]) -> None:
        """Read the manifest in `directory` and verify the file sizes. Checksums are verified on each read."""
        self.directory = Path(directory)
        self.manifest = self._read_manifest()
        for name, stored_file in self.manifest.files.items():
            try:
                with self._open_file(name) as file:
                    size = os.fstat(file.fileno()).st_size
            except OSError as error:
                raise self._create_read_error(name, error) from error
            if size != stored_file.size:
                raise DamagedBundleError(self.directory, f"{name} has the wrong size")

    def __contains__(self, name: str) -> bool:
        return name in self.manifest.files

    def get_sha256(self, name: str) -> str:
        """Return the manifest's hexadecimal digest of the file `name`."""
        if name not in self:
            raise DamagedBundleError(self.directory, f"its manifest does not list {name}")
        return self.manifest.files[name].sha256

    def read(self, name: str) -> bytes:
        """Return the content of the file `name`, after verifying its checksum and that it has no external data."""
        expected_sha256 = self.get_sha256(name)
        try:
            with self._open_file(name) as file:
                content = file.read()
        except OSError as error:
            raise self._create_read_error(name, error) from error
        if hashlib.sha256(content).hexdigest() != expected_sha256:
            raise DamagedBundleError(self.directory, f"{name} has the wrong checksum")
        try:
            if name.endswith(".onnx") and has_external_data(content):
                raise DamagedBundleError(self.directory, f"{name} uses ONNX external data, which is not supported")
        except ValueError as error:
            raise DamagedBundleError(self.directory, f"{name} is {error}") from error
        return content

    def read_all(self) -> dict[str, bytes]:
        """Return the verified content of every file in the manifest, keyed by file name."""
        return {name: self.read(name) for name in self.manifest.files}

    def read_arrays(self, name: str) -> dict[str, np.ndarray]:
        """Return the arrays in the NPZ file `name`. Pickled objects are rejected."""
        try:
            with np.lib.npyio.NpzFile(io.BytesIO(self.read(name)), allow_pickle=False) as archive:
                return dict(archive)
        except (ValueError, EOFError, MemoryError, zipfile.BadZipFile, zlib.error) as error:
            raise DamagedBundleError(self.directory, f"{name} is not an archive of plain arrays") from error

    def contains_path(self, path: Path) -> bool:
        """Return whether `path` is inside the directory after symbolic links are resolved."""
        return Path(os.path.realpath(path)).is_relative_to(os.path.realpath(self.directory))

    def _open_file(self, name: str) -> BinaryIO:
        try:
            return self._open_contained_file(self.directory / INCOMING_DIRECTORY / name)
        except FileNotFoundError:
            return self._open_contained_file(self.directory / name)

    def _open_contained_file(self, path: Path) -> BinaryIO:
        if not self.contains_path(path):
            raise DamagedBundleError(self.directory, f"{path.name} is a link to a path outside the directory")
        if not stat.S_ISREG(path.stat().st_mode):  # Reading a pipe could block forever.
            raise DamagedBundleError(self.directory, f"{path.name} is not a regular file")
        return path.open("rb")

    def _create_read_error(self, name: str, error: OSError) -> TcldsError:
        if isinstance(error, FileNotFoundError):
            return DamagedBundleError(self.directory, f"{name} is missing")
        return TcldsError(f"{self.directory / name}: {error.strerror}")

    def _read_manifest(self) -> BaseManifest:
        try:
            with self._open_file(MANIFEST_FILE) as file:
                fields = json.loads(file.read(_MAX_MANIFEST_BYTES))
            expected_format = self.manifest_type.model_fields["format"].default
            if not isinstance(fields, dict) or fields.get("format") != expected_format:
                raise TcldsError(f"{self.directory}: not a tclds bundle")
            if isinstance(version := fields.get("version"), int) and version > FORMAT_VERSION:
                raise TcldsError(f"{self.directory}: bundle version {version} needs a newer tclds")
            return self.manifest_type.model_validate(fields)
        except OSError as error:
            raise TcldsError(
                f"{self.directory}: not a bundle ({MANIFEST_FILE}: {error.strerror}). "
                "Create one with `python -m export.build_engine`"
            ) from error
        except ValidationError as error:
            first_error = error.errors()[0]
            reason = f"{MANIFEST_FILE}: {'.'.join(map(str, first_error['loc']))}: {first_error['msg']}"
            raise DamagedBundleError(self.directory, reason) from error
        except (ValueError, RecursionError) as error:
            raise DamagedBundleError(self.directory, f"{MANIFEST_FILE} is not JSON") from error


class Network(GraphDirectory):
    """The unit that a back end runs: a backbone with static shapes, and its score graph.

    All shapes exclude the batch axis.
    """

    supports_batching = True

    @property
    def packed_row_count(self) -> int:
        """The number of trailing output rows of the backbone that contain packed patches, and are not unit vectors."""
        return 0

    @property
    def input_shape(self) -> tuple[int, ...]:
        """The shape of the backbone's uint8 input."""
        raise NotImplementedError

    @property
    def descriptor_shape(self) -> tuple[int, ...]:
        """The shape of the backbone's output."""
        raise NotImplementedError

    @property
    def output_shape(self) -> tuple[int, ...]:
        """The shape of the scores that a back end returns for one input."""
        raise NotImplementedError

    @property
    def preprocessor(self) -> Preprocessor:
        """The conversion from frames to the backbone's input."""
        raise NotImplementedError

    def load_reference(self) -> tuple[np.ndarray, np.ndarray, int]:
        """Return the self-check inputs (B, ...), PyTorch's descriptors (B, n, d), and their stride in the output."""
        raise NotImplementedError


class Bundle(Network):
    """The bundle of a classifier."""

    manifest: Manifest
    manifest_type = Manifest

    @property
    def packed_row_count(self) -> int:
        return self.manifest.patch_row_count

    @property
    def input_shape(self) -> tuple[int, ...]:
        return self.manifest.image_size, self.manifest.image_size, 3

    @property
    def descriptor_shape(self) -> tuple[int, ...]:
        return len(self.manifest.regions) + self.manifest.patch_row_count, self.manifest.descriptor_width

    @property
    def output_shape(self) -> tuple[int, ...]:
        """The ranking's columns, then every output of the stored score graph except the probabilities."""
        manifest = self.manifest
        feature_count = len(manifest.prior[0]) - 1  # The last coefficient is the bias.
        patch_count = manifest.patches.grid**2 if manifest.patches else 0
        return (RANKING_WIDTH + feature_count + len(manifest.regions) + patch_count,)

    @property
    def preprocessor(self) -> Preprocessor:
        return Preprocessor(self.manifest.image_size)

    def load_reference(self) -> tuple[np.ndarray, np.ndarray, int]:
        arrays = self.read_arrays(REFERENCE_FILE)
        return arrays["pixels"], arrays["descriptors"], 1


class InMemoryBundle(Bundle):
    """A bundle that is read from `files`, so that it can be validated before it is written to `directory`."""

    def __init__(self, directory: Path, manifest: Manifest, files: Mapping[str, bytes]) -> None:
        self.directory = directory
        self.manifest = manifest.with_files(files)
        self._files = files

    def _open_file(self, name: str) -> BinaryIO:
        return io.BytesIO(self._files[name])


def pack_arrays(arrays: Mapping[str, np.ndarray]) -> bytes:
    """Return `arrays` as the content of a compressed NPZ file."""
    buffer = io.BytesIO()
    np.savez_compressed(buffer, **arrays)  # type: ignore[arg-type]
    return buffer.getvalue()
