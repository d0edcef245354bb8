"""Runs `network_camera` in a subprocess."""

import os
import signal
import socket
import subprocess
from pathlib import Path

import psutil

from tests.polling import wait_until
from tests.runtime.video import network_camera

SYSTEM_PYTHON = "/usr/bin/python3"
RUNTIME_DIRECTORY = Path(__file__).parents[3] / "runtime"


def run_with_system_opencv(program, **options):
    """Run the source text `program` with Debian's Python and OpenCV. `options` are passed to `subprocess.run`."""
    environment = os.environ | {"PYTHONPATH": str(RUNTIME_DIRECTORY)}
    return subprocess.run([SYSTEM_PYTHON, "-Bc", program], env=environment, **options)


class Server:
    """A simulated "http" or "rtsp" camera on a free loopback port, with frames of `size` (width, height)."""

    def __init__(self, protocol, size=(320, 240)):
        with socket.create_server(("127.0.0.1", 0)) as listener:
            self.port = listener.getsockname()[1]
        self.protocol = protocol
        self.size = size
        self.process = None
        self.url = f"{protocol}://{network_camera.USER}:{network_camera.PASSWORD}@127.0.0.1:{self.port}/live"

    def start(self, image_path):
        """Start streaming the image at `image_path`, wait until the port is open, and return this server."""
        arguments = [SYSTEM_PYTHON, network_camera.__file__, self.protocol, self.port, image_path, *self.size]
        self.process = subprocess.Popen(list(map(str, arguments)), start_new_session=True)
        wait_until(self.is_listening)
        return self

    def is_listening(self):
        """Return whether the port is open, without connecting: the MJPEG server accepts only one client.

        That server stops listening once it has a client, which may reconnect between two calls.
        """
        assert self.process.poll() is None, "the server exited: scripts/system-packages installs its dependencies"
        server_pids = {self.process.pid, *(child.pid for child in psutil.Process(self.process.pid).children())}
        return any(
            connection.laddr.port == self.port
            and connection.status in ("LISTEN", "ESTABLISHED")
            and connection.pid in server_pids
            for connection in psutil.net_connections("tcp4")
        )

    def send_signal(self, signal_number):
        """Send `signal_number` to the server's process group."""
        os.killpg(self.process.pid, signal_number)

    def stop(self):
        if self.process and self.process.poll() is None:
            self.send_signal(signal.SIGKILL)
            self.process.wait()
