"""An MJPEG network camera on loopback, and the HTTP server that it uses."""

import io
import threading
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

FRAME_SIZE = (800, 600)
FRAME_INTERVAL_SECONDS = 0.05


@contextmanager
def run_http_server(handle_get):
    """Serve GET requests on loopback with `handle_get(request)`, and yield the server's "host:port"."""

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            with suppress(ConnectionError):
                handle_get(self)

        def log_message(self, *message):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, kwargs={"poll_interval": 0.02}, daemon=True).start()
        yield f"127.0.0.1:{server.server_port}"
        server.shutdown()


class FakeCamera:
    """Streams one image repeatedly, unless `disconnected` is set. Its URL contains a password."""

    password = "hunter2"

    def __init__(self, image):
        self.disconnected = threading.Event()
        self.set_image(image)

    def set_image(self, image):
        image.resize(FRAME_SIZE).save(buffer := io.BytesIO(), "JPEG")
        jpeg = buffer.getvalue()
        self._part = b"--frame\r\nContent-Type: image/jpeg\r\nContent-Length: %d\r\n\r\n%b\r\n" % (len(jpeg), jpeg)

    def stream_frames(self, request):
        if self.disconnected.is_set():
            return
        request.wfile.write(b"HTTP/1.0 200 OK\r\nContent-Type: multipart/x-mixed-replace;boundary=frame\r\n\r\n")
        while not self.disconnected.wait(FRAME_INTERVAL_SECONDS):
            request.wfile.write(self._part)


@contextmanager
def run_fake_camera(image):
    camera = FakeCamera(image)
    with run_http_server(camera.stream_frames) as address:
        camera.url = f"http://admin:{camera.password}@{address}/video"
        yield camera
        camera.disconnected.set()
