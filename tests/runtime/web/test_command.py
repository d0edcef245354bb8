"""`tclds-rt serve` as a subprocess."""

import os
import signal
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress

import httpx
import pytest

from tests.polling import wait_until

pytestmark = pytest.mark.slow

TOKEN = "correct-horse-battery"


@contextmanager
def start_serve_command(*arguments, setup="sys.modules['torch'] = None", **environment):
    script = f"import sys; {setup}; from tclds_rt.cli import main; main()"
    arguments = [sys.executable, "-c", script, "serve", "--threads", "1", "--port", "0", *map(str, arguments)]
    with subprocess.Popen(
        arguments, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True, env=os.environ | environment
    ) as process:
        try:
            yield process
        finally:
            process.kill()


@pytest.mark.parametrize("signal_number", [signal.SIGINT, signal.SIGTERM])
def test_signal_exits_cleanly_despite_open_requests(signal_number, enrolled_gallery_path, camera):
    with (
        ThreadPoolExecutor(1) as pool,
        start_serve_command("--gallery", enrolled_gallery_path, "--camera", camera.url, TCLDS_TOKEN=TOKEN) as process,
    ):
        url = httpx.URL(process.stdout.readline().strip())
        assert (url.host, url.fragment) == ("127.0.0.1", "")
        with (
            httpx.Client(base_url=url, timeout=60, trust_env=False) as client,
            socket.create_connection((url.host, url.port)) as upload,
        ):
            assert client.get("api/status").status_code == 401
            client.headers["Authorization"] = f"Bearer {TOKEN}"

            def poll_live_view():
                with suppress(httpx.TransportError):
                    while True:
                        client.get("api/live")

            upload.sendall(
                f"POST /api/classify HTTP/1.1\r\nHost: localhost\r\nAuthorization: Bearer {TOKEN}\r\n"
                "Content-Type: multipart/form-data; boundary=b\r\nContent-Length: 999\r\n\r\n".encode()
            )
            pool.submit(poll_live_view)
            wait_until(lambda: client.get("api/live").json()["state"] == "live")
            assert client.post("api/recordings").is_success
            process.send_signal(signal_number)
            stdout, stderr = process.communicate(timeout=30)
    assert process.returncode == 128 + signal_number
    assert stdout == ""
    assert [line.split()[0] for line in stderr.splitlines()] == ["Running", "Open"]


def test_default_token_is_printed_and_survives_restart(enrolled_gallery_path):
    tokens = []
    for _ in range(2):
        with start_serve_command("--gallery", enrolled_gallery_path) as process:
            url, token = process.stdout.readline().strip().split("#token=")
            tokens.append(token)
            with httpx.Client(base_url=url, timeout=60, trust_env=False) as client:
                assert client.delete("api/classes?name=cat").status_code == 401
                assert len(client.get("api/classes", headers={"Authorization": f"Bearer {tokens[0]}"}).json()) == 2


def test_no_token_option_disables_authentication(enrolled_gallery_path):
    with start_serve_command("--gallery", enrolled_gallery_path, "--no-token") as process:
        url = process.stdout.readline().strip()
        assert "#" not in url
        assert httpx.get(f"{url}api/classes", timeout=60, trust_env=False).is_success


def test_server_waits_for_unavailable_camera(enrolled_gallery_path, camera):
    camera.disconnected.set()
    with start_serve_command("--gallery", enrolled_gallery_path, "--no-token", "--camera", camera.url) as process:
        url = process.stdout.readline().strip()
        assert process.stderr.readline().endswith("Waiting for the camera\n")
        camera.disconnected.clear()
        wait_until(lambda: httpx.get(f"{url}api/live", timeout=60, trust_env=False).json()["state"] == "live")


def run_failing_command(*arguments, **options):
    """Run a command that must fail with a one-line message, and return its standard error."""
    with start_serve_command(*arguments, **options) as process:
        stdout, stderr = process.communicate(timeout=60)
    assert (process.returncode, stdout, len(stderr.splitlines())) == (1, "", 1)
    return stderr


def test_missing_extra_is_reported():
    assert "web extra" in run_failing_command(setup="sys.modules['fastapi'] = None")


def test_port_in_use_is_reported():
    with socket.create_server(("127.0.0.1", 0)) as occupied_socket:
        assert f"port {occupied_socket.getsockname()[1]} (Address already in use)" in run_failing_command(
            "--port", occupied_socket.getsockname()[1]
        )
