"""Downloads through a proxy. One loopback server acts as both the SOCKS5 proxy and the hub."""

import hashlib
import os
import socketserver
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler

import pytest

from tclds_rt.bundle.catalogue import DEFAULT

pytestmark = pytest.mark.slow

WEIGHTS = b"weights"
SHA256 = hashlib.sha256(WEIGHTS).hexdigest()
_FETCH_SCRIPT = f"""
import dataclasses
from tclds_rt import TcldsError
from tclds_rt.bundle.catalogue import DEFAULT
from tclds_rt.bundle.weights import fetch_weights
try:
    print(fetch_weights(dataclasses.replace(DEFAULT, sha256="{SHA256}")).read_text())
except TcldsError as error:
    print(error)
"""


class SocksHubHandler(BaseHTTPRequestHandler):
    def handle(self):
        self.rfile.read(self.rfile.read(2)[1])  # The client's authentication methods.
        self.wfile.write(b"\5\0")
        self.rfile.read(10)  # A CONNECT request for an IPv4 address.
        self.wfile.write(b"\5\0\0\1" + bytes(6))
        super().handle()

    def do_HEAD(self):
        self.send_response(200)
        for name, value in {"X-Repo-Commit": DEFAULT.revision, "ETag": SHA256, "Content-Length": len(WEIGHTS)}.items():
            self.send_header(name, value)
        self.end_headers()

    def do_GET(self):
        self.do_HEAD()
        self.wfile.write(WEIGHTS)


@pytest.fixture
def fetch_through_proxy(tmp_path):
    """A function that downloads the weights in a subprocess, through the proxy at a URL prefix, and returns stdout."""
    with socketserver.TCPServer(("127.0.0.1", 0), SocksHubHandler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        address = f"127.0.0.1:{server.server_address[1]}"
        network_suffixes = ("_proxy", "_offline", "_timeout")
        environment = {name: value for name, value in os.environ.items() if not name.lower().endswith(network_suffixes)}
        environment |= {"HF_HOME": str(tmp_path), "HF_HUB_CACHE": str(tmp_path), "HF_ENDPOINT": f"http://{address}"}
        yield lambda url_prefix: subprocess.check_output(
            [sys.executable, "-c", _FETCH_SCRIPT], env=environment | {"ALL_PROXY": url_prefix + address}, text=True
        )
        server.shutdown()


def test_download_uses_socks_proxy(fetch_through_proxy):
    assert fetch_through_proxy("socks5://") == "weights\n"


def test_unsupported_proxy_error_omits_password(fetch_through_proxy):
    message = fetch_through_proxy("socks4://me:secret@")
    assert "check the proxy socks4://127.0.0.1" in message
    assert "ALL_PROXY" in message
    assert "secret" not in message
