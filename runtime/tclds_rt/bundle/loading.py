"""Opens bundles and detectors by name or path. A pretrained model is assembled in the cache on first use."""

import hashlib
import json
import logging
import os
import re
import shutil
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

from tclds_rt.bundle.cache import get_models_directory, lock_cache_entry, remove_if_idle
from tclds_rt.bundle.catalogue import DEFAULT, MODELS_BY_BACKBONE, MODELS_BY_NAME, PretrainedModel
from tclds_rt.bundle.detector import DETECTOR_DIRECTORY, DetectorBundle
from tclds_rt.bundle.manifest import Target
from tclds_rt.bundle.reading import GPU_BACKBONE_FILES, MANIFEST_FILE, Bundle, DamagedBundleError, GraphDirectory
from tclds_rt.bundle.weights import fetch_weights
from tclds_rt.bundle.writing import write_graph_directory
from tclds_rt.errors import TcldsError
from tclds_rt.files import lock_for_writing

_ASSEMBLY_VERSION = b"3"  # Increment when the output of the `graphs` package changes, to invalidate cached bundles.
_RELEASE_HASH_LENGTH = 12
_ASSEMBLER_VARIABLE = "TCLDS_ASSEMBLE_DETECTOR"  # Set only in the child process, to the model's name.
_ASSEMBLER_PROGRAM = f"""
import os, sys
sys.path[:] = filter(None, sys.path)  # Without the working directory.
from tclds_rt.bundle import loading
loading.open_pretrained_detector(loading.MODELS_BY_NAME[os.environ["{_ASSEMBLER_VARIABLE}"]]).read_all()
"""

log = logging.getLogger(__name__)


def open_bundle(model: str | os.PathLike[str] | None = None) -> Bundle:
    """Open the bundle that `model` names, or else the one that $TCLDS_MODEL names, or else the default model.

    A directory takes precedence over a pretrained model of the same name.
    """
    if not (name := os.fspath(model or os.environ.get("TCLDS_MODEL") or "")):
        return _PretrainedBundle(DEFAULT, DEFAULT.template_directory)
    if Path(name).is_dir():
        if get_template_name(Path(name)):
            lock_cache_entry(Path(name))
        return Bundle(name)
    if name in MODELS_BY_NAME:
        return _PretrainedBundle(MODELS_BY_NAME[name], MODELS_BY_NAME[name].template_directory)
    raise TcldsError(
        f"{name}: not a bundle directory or a pretrained model ({', '.join(MODELS_BY_NAME)}). "
        "Create a bundle with `python -m export.build_engine`"
    )


def open_detector(bundle: Bundle) -> DetectorBundle:
    """Open the detector that belongs to `bundle`. A pretrained model's detector is assembled on first use."""
    if isinstance(bundle, _PretrainedBundle):
        return open_pretrained_detector(bundle.model)
    directory = bundle.directory / DETECTOR_DIRECTORY
    if not directory.is_dir() or not bundle.contains_path(directory):
        is_pretrained = bundle.manifest.backbone in MODELS_BY_BACKBONE
        hint = "export it again" if is_pretrained else "its backbone has no patch descriptors"
        raise TcldsError(f"{bundle.directory} cannot find objects ({hint}): use --model {' or '.join(MODELS_BY_NAME)}")
    return DetectorBundle(directory)


def open_pretrained_detector(model: PretrainedModel) -> DetectorBundle:
    """Open the detector of `model`, which is assembled on first use."""
    return _PretrainedDetector(model.detector_model, model.detector_template_directory)


def copy_detector(detector: DetectorBundle, bundle_directory: Path, target: Target) -> DetectorBundle:
    """Copy the files of `detector` that `target` needs into the bundle at `bundle_directory`, and return the copy."""
    files = {
        name: detector.read(name)
        for name in detector.manifest.files
        if target != "cpu" or name != GPU_BACKBONE_FILES["fp16"]
    }
    manifest = detector.manifest.model_copy(update={"target": target})
    return write_graph_directory(DetectorBundle, bundle_directory / DETECTOR_DIRECTORY, manifest, files)


def get_template_name(directory: Path) -> str | None:
    """Return the name of the template that any release assembles in `directory`, or None for other directories."""
    match = re.fullmatch(rf"(.+)-[0-9a-f]{{{_RELEASE_HASH_LENGTH}}}", directory.name)
    return match[1] if match and directory.absolute().parent == get_models_directory().absolute() else None


def list_other_releases(directory: Path) -> list[Path]:
    """Return the cache directories in which other releases assembled the same template as that of `directory`."""
    with suppress(OSError):
        if name := get_template_name(directory):
            siblings = directory.parent.iterdir()
            return [sibling for sibling in siblings if sibling != directory and get_template_name(sibling) == name]
    return []


class _CachedGraphDirectory(GraphDirectory):
    """A template with its weights bound, in the cache. It is assembled again whenever it is missing or damaged."""

    directory_type: type[GraphDirectory]
    """The class that opens the same files without repairing them."""

    def __init__(self, model: PretrainedModel, template_directory: Path) -> None:
        self.model = model
        self._template_directory = template_directory
        assembly_settings = _ASSEMBLY_VERSION + ascii(model.merge_schedule).encode()
        release_hash = hashlib.sha256((template_directory / MANIFEST_FILE).read_bytes() + assembly_settings).hexdigest()
        directory = get_models_directory() / f"{template_directory.name}-{release_hash[:_RELEASE_HASH_LENGTH]}"
        lock_cache_entry(directory)
        try:
            super().__init__(directory)
        except TcldsError:
            self._repair_files()
        for other_directory in list_other_releases(directory):
            remove_if_idle(other_directory, self._remove_other_release)

    def read(self, name: str) -> bytes:
        try:
            return super().read(name)
        except DamagedBundleError:
            self._repair_files()
            return super().read(name)

    def _repair_files(self) -> None:
        try:
            with lock_for_writing(self.directory):  # Of several concurrent first runs, only one assembles.
                try:
                    bundle = self.directory_type(self.directory)
                    bundle.read_all()
                except TcldsError:
                    bundle = self._assemble_template()
        except OSError as error:
            raise TcldsError(
                f"{self.directory}: cannot cache the model ({error.strerror}): set TCLDS_CACHE to a "
                "writable directory, or copy a bundle from another machine and pass --model"
            ) from error
        self.manifest = bundle.manifest
        lock_cache_entry(self.directory)

    def _remove_other_release(self, directory: Path) -> None:
        """Remove `directory` if its manifest has this format and lists every file in it."""
        with suppress(ValueError, LookupError, TypeError):  # Another program wrote the manifest.
            fields = json.loads((directory / MANIFEST_FILE).read_bytes())
            expected_format = self.manifest_type.model_fields["format"].default
            names = {path.name for path in directory.iterdir()} - {MANIFEST_FILE}
            if fields["format"] == expected_format and names <= set(fields["files"]):
                for name in (*names, MANIFEST_FILE):
                    (directory / name).unlink()
                directory.rmdir()
                log.info("Removed %s, an unused cache entry of another release", directory)

    def _assemble_template(self) -> GraphDirectory:
        from safetensors.numpy import load_file

        from tclds_rt.bundle.assembly import assemble_bundle

        template = self.directory_type(self._template_directory)
        source = f"{self.model.repository} ({self.model.size_mb} MB, {self.model.license_name})"
        log.info("Assembling the %s model from %s. This is done once", self._template_directory.name, source)
        files = assemble_bundle(template, load_file(fetch_weights(self.model)))
        shutil.rmtree(self.directory, ignore_errors=True)  # If this fails, the write fails too and reports the cause.
        return write_graph_directory(self.directory_type, self.directory, template.manifest, files)


class _PretrainedBundle(_CachedGraphDirectory, Bundle):
    directory_type = Bundle


class _PretrainedDetector(_CachedGraphDirectory, DetectorBundle):
    directory_type = DetectorBundle

    def _repair_files(self) -> None:
        """Assemble in a child process first: assembly holds the GIL for seconds, while the host program is running.

        If the child fails, the base class assembles here, and raises the error.
        """
        if sys.executable and not getattr(sys, "frozen", False) and _ASSEMBLER_VARIABLE not in os.environ:
            log.info("Assembling the %s model. This is done once", self._template_directory.name)
            variables = {_ASSEMBLER_VARIABLE: self.model.name, "PYTHONPATH": os.pathsep.join(map(str, sys.path))}
            with suppress(OSError):
                command = [sys.executable, "-c", _ASSEMBLER_PROGRAM]
                subprocess.run(command, env=os.environ | variables, stdin=subprocess.DEVNULL, capture_output=True)
        super()._repair_files()
