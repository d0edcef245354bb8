"""python benchmarks/web.py: the latency that the HTTP API and the page's live view add to the library's."""

import http.client
import itertools
import json
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any

import cv2
import numpy as np
import typer
from frames import FRAME_SIZES, load_sample_classes, load_sample_frames
from latency import FrameFunction, measure_interleaved, print_latencies

from tclds_rt import Classifier
from tclds_rt.video.cameras import CapturedFrame
from tclds_rt.web.app import create_app
from tclds_rt.web.server import create_listener, serve_in_background
from tclds_rt.web.shared_camera import SharedCamera

LIBRARY_FRAME = "the library, from a frame"
SERVER_LIVE = "GET /api/live, as the page does"
LIBRARY_FILE = "the library, from a JPEG file"
SERVER_UPLOAD = "POST /api/classify, with that file"
CALL_COUNT = 5
ROUND_COUNT = 20
MAX_IDLE_SECONDS = 4  # The server closes a connection that has been idle for five seconds.
FORM_TEMPLATE = b'--edge\r\nContent-Disposition: form-data; name="photos"; filename="a.jpg"\r\n\r\n%b\r\n--edge--\r\n'


class FakeCamera:
    """Always has a new frame, so that neither decoding nor waiting is timed."""

    name = "benchmark"
    is_live = True
    is_connected = True

    def __init__(self) -> None:
        self.frame = np.empty(0)
        self._frame_numbers = itertools.count()

    def read(self, timeout: float) -> CapturedFrame:
        return CapturedFrame(self.frame, next(self._frame_numbers), time.time())


@contextmanager
def open_client(classifier: Classifier, gallery_path: Path, camera: Any) -> Iterator[Callable[..., Any]]:
    """Serve `classifier` and `camera` on loopback, and yield a function that sends a request and returns its JSON."""
    app = create_app(classifier, gallery_path, SharedCamera("0", lambda source: camera), max_upload_bytes=10**8)
    with (
        create_listener("127.0.0.1", 0) as listener,
        serve_in_background(app, listener),
        closing(http.client.HTTPConnection(*listener.getsockname())) as connection,
    ):
        last_request_time = time.monotonic()

        def send_request(path: str, form: bytes | None = None) -> Any:
            nonlocal last_request_time
            if time.monotonic() - last_request_time > MAX_IDLE_SECONDS:
                connection.close()
            headers = {"Content-Type": "multipart/form-data; boundary=edge"} if form else {}
            connection.request("POST" if form else "GET", path, form, headers)
            response = json.load(connection.getresponse())
            last_request_time = time.monotonic()
            return response

        yield send_request


def measure_latencies(classifier: Classifier, gallery_path: Path, size: tuple[int, int]) -> dict[str, np.ndarray]:
    """Return the milliseconds per frame of `size`, for each of the four ways to call `classifier`.

    The server's latencies are round trips on loopback, so they include the client's work.
    """
    frames = load_sample_frames(size)
    camera = FakeCamera()
    last_frame_number = -1
    with tempfile.TemporaryDirectory() as directory, open_client(classifier, gallery_path, camera) as send_request:
        jpeg_paths = {id(frame): Path(directory, f"{index}.jpg") for index, frame in enumerate(frames)}
        for frame in frames:
            cv2.imwrite(str(jpeg_paths[id(frame)]), frame)

        def poll_live_view(frame: np.ndarray) -> None:
            nonlocal last_frame_number
            camera.frame = frame
            response = send_request(f"/api/live?after={last_frame_number}")
            assert response["number"] > last_frame_number and response["result"]
            last_frame_number = response["number"]

        def upload_file(frame: np.ndarray) -> None:
            assert send_request("/api/classify", FORM_TEMPLATE % jpeg_paths[id(frame)].read_bytes())[0]["result"]

        functions: dict[str, FrameFunction] = {
            LIBRARY_FRAME: classifier.classify,
            SERVER_LIVE: poll_live_view,
            LIBRARY_FILE: lambda frame: classifier.classify(jpeg_paths[id(frame)]),
            SERVER_UPLOAD: upload_file,
        }
        # Discard each round's first call: it repeats the warm-up frame, for which the live view skips inference.
        latencies_ms = measure_interleaved(functions, frames, CALL_COUNT + 1, ROUND_COUNT)
        return {name: values.reshape(ROUND_COUNT, -1)[:, 1:].ravel() for name, values in latencies_ms.items()}


def main() -> None:
    with (
        tempfile.TemporaryDirectory() as directory,
        Classifier(gallery_path := Path(directory, "gallery")) as classifier,
    ):
        classifier.enroll_classes(load_sample_classes())
        for title, size in FRAME_SIZES.items():
            latencies_ms = measure_latencies(classifier, gallery_path, size)
            for library, server in ((LIBRARY_FRAME, SERVER_LIVE), (LIBRARY_FILE, SERVER_UPLOAD)):
                print_latencies(title, {name: latencies_ms[name] for name in (library, server)}, baseline=library)
                print(f"  overhead: {np.median(latencies_ms[server]) / np.median(latencies_ms[library]) - 1:.0%}")


if __name__ == "__main__":
    typer.run(main)
