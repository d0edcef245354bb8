"""A real Triton server on loopback, and its client. It requires the environment that scripts/setup-triton creates."""

import json
import os
import signal
import socket
import subprocess
import sys
import tempfile
import uuid
from contextlib import ExitStack, suppress
from pathlib import Path

import numpy as np
import tritonclient.grpc
import tritonclient.http
from tritonclient.utils import InferenceServerException, np_to_triton_dtype

from tests.polling import wait_until

HOST = "127.0.0.1"
TIMEOUT_SECONDS = 300
PROTOCOLS = {"http": tritonclient.http, "grpc": tritonclient.grpc}


def read_encoded_tensor(path):
    return np.fromfile(path, np.uint8)[None]


class Client:
    """A client for a single thread."""

    def __init__(self, protocol, port):
        self._api = PROTOCOLS[protocol]
        options = {"network_timeout": TIMEOUT_SECONDS} if protocol == "http" else {}
        self.triton = self._api.InferenceServerClient(f"{HOST}:{port}", **options)

    def run_inference(self, model, request_id="", **tensors):
        """Send `tensors` to `model`, and return the parsed JSON result of each row."""
        inputs = [
            self._api.InferInput(name, array.shape, np_to_triton_dtype(array.dtype)).set_data_from_numpy(array)
            for name, array in tensors.items()
        ]
        response = self.triton.infer(model, inputs, request_id=request_id)
        return [json.loads(text) for text in response.as_numpy("json")[:, 0]]

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        self.triton.close()


class Replica:
    def __init__(self, repository, gallery, *options):
        with ExitStack() as stack:
            free_ports = [stack.enter_context(socket.create_server((HOST, 0))).getsockname()[1] for _ in range(3)]
        self.ports = dict(zip(("http", "grpc", "metrics"), free_ports, strict=True))
        self._shared_memory_prefix = f"tclds_{uuid.uuid4().hex}_"
        self._log = tempfile.NamedTemporaryFile()  # noqa: SIM115
        command = [
            Path(sys.executable).with_name("tritonserver"),
            f"--model-repository={repository}",
            f"--backend-config=python,shm-region-prefix-name={self._shared_memory_prefix}",
            *(f"--{service}-address={HOST}" for service in self.ports),
            *(f"--{service}-port={port}" for service, port in self.ports.items()),
            *options,
        ]
        environment = os.environ | {"TCLDS_GALLERY": str(gallery)}
        self.process = subprocess.Popen(
            command, env=environment, stdout=self._log, stderr=subprocess.STDOUT, start_new_session=True
        )

    @property
    def log(self):
        return Path(self._log.name).read_text(errors="replace")

    def create_client(self, protocol="grpc"):
        return Client(protocol, self.ports[protocol])

    def wait_until_ready(self):
        wait_until(self._is_ready, TIMEOUT_SECONDS)
        return self

    def _is_ready(self):
        assert self.process.poll() is None, self.log
        if "Started Metrics Service" in self.log:  # It starts last.
            with suppress(InferenceServerException), self.create_client() as client:
                return client.triton.is_server_ready()
        return False

    def kill(self):
        """Kill the server and its Python processes, as a machine failure would."""
        if self.process.returncode is None:
            os.killpg(self.process.pid, signal.SIGKILL)
            self.process.wait()

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        self.kill()
        self._log.close()
        for region in Path("/dev/shm").glob(f"{self._shared_memory_prefix}*"):
            region.unlink(missing_ok=True)
