"""The jobs that kills.py interrupts, and their invariants. They use the small model of the format tests."""

import dataclasses
import hashlib
import importlib
import json
import multiprocessing
import os
import shutil
import sqlite3
from contextlib import closing, redirect_stdout
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path
from types import SimpleNamespace
from typing import Any
from unittest.mock import patch

import numpy as np
import onnx
import safetensors.numpy
from PIL import Image

from tclds_rt.bundle import catalogue, loading
from tclds_rt.bundle.reading import INCOMING_DIRECTORY, MANIFEST_FILE, Bundle
from tclds_rt.cli import make_app
from tclds_rt.gallery.store import Gallery


class Job:
    write_functions: tuple[str, ...]
    """The qualified names of the functions that the kills target."""
    was_write_interrupted = False
    """Set by a `verify` that also removes the evidence of an interrupted write."""

    def __init__(self, directory: Path, samples_directory: Path) -> None:
        self.directory = directory
        self.bundle = Bundle(samples_directory / "bundle")
        self.run_count = 0

    def prepare(self) -> None:
        """Set up the next run, in the parent process."""
        self.run_count += 1

    def execute(self) -> None:
        """Do the work, in the child process that may be killed."""
        raise NotImplementedError

    def verify(self, has_finished: bool) -> None:
        """Assert the invariants after a run. `has_finished` is False if the run was killed."""
        raise NotImplementedError

    def close(self) -> None:
        pass


class Enrollment(Job):
    """`tclds-rt enroll`. A class has all of its images or none, and all if the command reported success."""

    write_functions = ("tclds_rt.gallery.store.Gallery.add_images",)
    _IMAGE_COUNT = 4

    def __init__(self, directory: Path, samples_directory: Path) -> None:
        super().__init__(directory, samples_directory)
        importlib.import_module("tclds_rt.classifier")
        self._gallery = directory / "gallery"
        self._output_path = directory / "output.jsonl"
        self._stored_classes = set[str]()
        noise_images = np.random.default_rng(0).integers(0, 256, (self._IMAGE_COUNT, 200, 200, 3), np.uint8)
        for index, noise in enumerate(noise_images):
            Image.fromarray(noise).save(directory / f"{index}.png")
        self._output_path.touch()

    def execute(self) -> None:
        options = ["--gallery", self._gallery, "--model", self.bundle.directory, "--backend", "cpu", "--threads", 1]
        with self._output_path.open("a") as output, redirect_stdout(output):
            make_app()(list(map(str, ["enroll", self.directory, "--class", self.run_count, "--json", *options])))

    def verify(self, has_finished: bool) -> None:
        self.was_write_interrupted = Path(f"{self._gallery}-journal").exists()
        with closing(Gallery(self._gallery)) as gallery:
            counts = gallery.count_images()
            image_ids = list(gallery.get_image_sources())
            descriptors = gallery.get_descriptors(image_ids, self.bundle.manifest.fingerprint)
            digests = {digest for _, _, digest in gallery.list_images()}
        acknowledged = {json.loads(line)["label"] for line in self._output_path.read_text().splitlines()}
        assert acknowledged | self._stored_classes <= counts.keys()
        assert str(self.run_count) in acknowledged or not has_finished
        assert set(counts.values()) == {self._IMAGE_COUNT}
        assert all(descriptors.get(digest) for digest in digests)
        with closing(sqlite3.connect(self._gallery)) as database:
            assert database.execute("PRAGMA integrity_check").fetchall() == [("ok",)]
        self._stored_classes = set(counts)


class Download(Job):
    """The first run, with the stored bundle as its template, and 4 MB of weights from a server on this machine."""

    write_functions = ("huggingface_hub.hf_hub_download", "tclds_rt.bundle.loading.write_graph_directory")

    def __init__(self, directory: Path, samples_directory: Path) -> None:
        super().__init__(directory, samples_directory)
        self._weights = weights = safetensors.numpy.save({"unused": np.arange(1 << 20, dtype=np.float32)})
        catalogue._TEMPLATES_DIRECTORY = self.bundle.directory.parent
        sha256 = hashlib.sha256(weights).hexdigest()
        model = loading.DEFAULT = dataclasses.replace(catalogue.DEFAULT, name=self.bundle.directory.name, sha256=sha256)

        class HubHandler(BaseHTTPRequestHandler):
            def do_HEAD(self) -> None:
                self.send_response(200)
                self.send_header("X-Repo-Commit", model.revision)
                self.send_header("ETag", f'"{model.sha256}"')
                self.send_header("Content-Length", str(len(weights)))
                self.end_headers()

            def do_GET(self) -> None:
                if not self.path.endswith(".safetensors"):
                    return self.send_error(404)
                self.do_HEAD()
                self.wfile.write(weights)

            def log_message(self, *message: Any) -> None:
                pass

        with HTTPServer(("127.0.0.1", 0), HubHandler) as server:
            server.handle_error = lambda *request: None  # type: ignore[method-assign]  # Killed clients disconnect.
            self._server = multiprocessing.get_context("fork").Process(target=server.serve_forever, daemon=True)
            self._server.start()
        os.environ.update(
            HF_ENDPOINT=f"http://127.0.0.1:{server.server_port}",
            HF_HOME=str(directory / "hub"),
            HF_HUB_CACHE=str(directory / "hub"),
            HF_HUB_OFFLINE="0",
            HF_HUB_ETAG_TIMEOUT="60",
            HF_HUB_DISABLE_IMPLICIT_TOKEN="1",
            HF_HUB_DISABLE_PROGRESS_BARS="1",
        )
        importlib.import_module("huggingface_hub.file_download")
        self._expected_files = importlib.import_module("tclds_rt.bundle.assembly").assemble_bundle(self.bundle, {})
        self._is_assembled = False

    def prepare(self) -> None:
        if self._is_assembled:
            for cache in self.directory.iterdir():
                shutil.rmtree(cache)

    def execute(self) -> None:
        assert loading.open_bundle().read_all() == self._expected_files

    def verify(self, has_finished: bool) -> None:
        assert all(path.read_bytes() == self._weights for path in self.directory.glob("hub/*/snapshots/*/*"))
        self._is_assembled = False
        for directory in self.directory.glob("cache/models/[!.]*"):
            if (directory / MANIFEST_FILE).exists() or (directory / INCOMING_DIRECTORY).exists():
                assert Bundle(directory).read_all() == self._expected_files
                self._is_assembled = True
        assert self._is_assembled or not has_finished

    def close(self) -> None:
        self._server.terminate()
        self._server.join()


class EngineBuild(Job):
    """A real TensorRT-RTX build, which needs no GPU, that replaces the engine of the previous run."""

    write_functions = ("tclds_rt.backends.tensorrt.store.write_atomically",)
    _GRAPH_FILE = "backbone.fp16.onnx"

    def __init__(self, directory: Path, samples_directory: Path) -> None:
        from tclds_rt.backends.tensorrt.builder import build_engine
        from tclds_rt.backends.tensorrt.library import Library
        from tclds_rt.backends.tensorrt.store import EngineStore

        super().__init__(directory, samples_directory)
        library = Library(importlib.import_module("tensorrt_rtx"))
        gpu: Any = SimpleNamespace(name="SM86", capability=(8, 6), multiprocessors=0, integrated=False)
        self._store = EngineStore(library, gpu, self.bundle)
        self._build_plan = lambda: build_engine(
            library, self.bundle.read(self._GRAPH_FILE), 1, 1 << 28, architecture=gpu.name
        )
        self._plan_hash_directory = directory / "built"
        self._plan_hash_directory.mkdir()

    def execute(self) -> None:
        plan = self._build_plan()
        (self._plan_hash_directory / hashlib.sha256(plan).hexdigest()).touch()
        self._store.save_plan(self._GRAPH_FILE, 1, plan)

    def verify(self, has_finished: bool) -> None:
        plan = self._store.read_plan(self._GRAPH_FILE, 1)
        assert plan is not None
        assert (self._plan_hash_directory / hashlib.sha256(plan).hexdigest()).exists()


class Export(Job):
    """An export that replaces every graph of the previous one. Tracing is skipped: it is slow and writes nothing."""

    write_functions = ("export.bundling.write_bundle",)

    def __init__(self, directory: Path, samples_directory: Path) -> None:
        from training.checkpoint import load_checkpoint

        super().__init__(directory, samples_directory)
        importlib.import_module("torch").set_num_threads(1)  # A thread pool does not survive a fork.
        self._bundling: Any = importlib.import_module("export.bundling")
        self._model = load_checkpoint(samples_directory / "model.ckpt")
        self._stored_version = 0

    def execute(self) -> None:
        files = self.bundle.read_all()
        for name in filter(lambda name: name.endswith(".onnx"), files):
            files[name] += onnx.ModelProto(model_version=self.run_count).SerializeToString()
        with (
            patch.object(self._bundling, "build_template", return_value=(self.bundle.manifest, files)),
            patch.object(self._bundling, "print_message"),
        ):
            self._bundling.export_bundle(self._model, self.directory / "bundle", "datacenter")

    def verify(self, has_finished: bool) -> None:
        files = Bundle(self.directory / "bundle").read_all()
        stored_version = onnx.load_from_string(files["score.onnx"]).model_version
        assert stored_version == self.run_count or (stored_version == self._stored_version and not has_finished)
        self._stored_version = stored_version
