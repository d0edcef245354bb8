"""The listening socket, and the thread that serves it."""

import logging
import os
import socket
import threading
from collections.abc import Iterator
from contextlib import contextmanager

import psutil
import uvicorn
from starlette.types import ASGIApp

from tclds_rt.errors import TcldsError

_SHUTDOWN_TIMEOUT_SECONDS = 0.5
_WILDCARD_ADDRESSES = ("0.0.0.0", "::")


def create_listener(host: str, port: int) -> socket.socket:
    """Return a socket that listens on `host` and `port`. Port 0 selects any free port."""
    try:
        listener = socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
    except (OSError, TypeError) as error:  # TypeError: the host name cannot be encoded
        error_code = getattr(error, "errno", None) or 0
        reason = os.strerror(error_code) if error_code > 0 else "no such address"
        raise TcldsError(f"cannot listen on {host} port {port} ({reason}): change --host or --port") from error
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # otherwise a small response waits 40 ms for an ACK
    return listener


def get_server_urls(listener: socket.socket) -> list[str]:
    """Return the URLs of `listener`. With a wildcard address, there is one for each network interface."""
    bound_host, port = listener.getsockname()[:2]
    hosts = [bound_host]
    if bound_host in _WILDCARD_ADDRESSES:
        entries = (entry for interface in psutil.net_if_addrs().values() for entry in interface)
        hosts = [entry.address for entry in entries if entry.family == listener.family and "%" not in entry.address]
    return [f"http://[{host}]:{port}/" if ":" in host else f"http://{host}:{port}/" for host in hosts]


@contextmanager
def serve_in_background(app: ASGIApp, listener: socket.socket) -> Iterator[threading.Thread]:
    """Serve `app` on `listener`, and yield the server's thread.

    The caller keeps its signal handlers, and no open request can delay the exit.
    """
    config = uvicorn.Config(app, log_config=None, log_level="error", access_log=False, lifespan="off", ws="none")
    server = uvicorn.Server(config)

    def run_server() -> None:
        try:
            server.run([listener])
        except Exception:
            if not server.should_exit:  # After that, the caller may close `listener` while uvicorn still uses it.
                raise

    thread = threading.Thread(target=run_server, name="tclds server", daemon=True)
    thread.start()
    try:
        yield thread
    finally:
        logging.getLogger("uvicorn.error").setLevel(logging.CRITICAL)  # cancelled requests are expected now
        server.should_exit = server.force_exit = True
        thread.join(_SHUTDOWN_TIMEOUT_SECONDS)
