import io
import shutil
from contextlib import ExitStack, closing

import httpx
import pytest

from tclds_rt import Classifier
from tclds_rt.web.app import create_app
from tclds_rt.web.server import create_listener, get_server_urls, serve_in_background
from tclds_rt.web.shared_camera import SharedCamera
from tests.runtime.web.browsers import TIMEOUT_SECONDS, VIEWPORTS, launch_chromium, open_chromium_page
from tests.runtime.web.fake_camera import run_fake_camera, run_http_server
from tests.runtime.web.fake_detector import FakeDetector


@pytest.fixture(autouse=True)
def data_directory(tmp_path_factory, monkeypatch):
    """A temporary data directory, so that no test uses the user's token."""
    monkeypatch.delenv("TCLDS_TOKEN", raising=False)
    monkeypatch.setenv("XDG_DATA_HOME", str(directory := tmp_path_factory.mktemp("data")))
    return directory


@pytest.fixture(scope="session")
def encode_image(load_sample_image):
    """A function that returns the file contents of a PIL image, or of the sample image with that name."""

    def encode(image, view=0, format="JPEG", **options):
        if isinstance(image, str):
            image = load_sample_image(image, view)
        image.save(buffer := io.BytesIO(), format, **options)
        return buffer.getvalue()

    return encode


@pytest.fixture(scope="session")
def enrolled_gallery_path(tmp_path_factory, load_sample_image, default_bundle):
    """A gallery file with two images each of "cat" and "cup"."""
    with Classifier(path := tmp_path_factory.mktemp("web") / "gallery", threads=1, warm_up=False) as classifier:
        classifier.enroll_classes(
            {
                name: [load_sample_image(sample_name, 1), load_sample_image(sample_name, 2)]
                for name, sample_name in [("cat", "chelsea"), ("cup", "coffee")]
            }
        )
    return path


@pytest.fixture(scope="session")
def gallery_path(tmp_path_factory):
    return tmp_path_factory.mktemp("served") / "gallery"


@pytest.fixture
def classifier(gallery_path, default_bundle):
    """The served classifier, with an empty gallery. A shared one would run the detector on every change."""
    gallery_path.unlink(missing_ok=True)
    with Classifier(gallery_path, threads=1, warm_up=False) as classifier:
        yield classifier


@pytest.fixture
def enrolled_classifier(classifier, enrolled_gallery_path, gallery_path):
    """The served classifier, with two images each of "cat" and "cup"."""
    shutil.copy(enrolled_gallery_path, gallery_path)
    return classifier


@pytest.fixture
def start_server(classifier, gallery_path):
    """A function that starts a server on loopback and returns a client. A second call restarts it on the same port."""
    port = 0
    with ExitStack() as stack:

        def start(source=None, max_upload_bytes=10**7, **options):
            nonlocal port
            stack.close()
            camera = stack.enter_context(closing(SharedCamera(source))) if source else None
            listener = stack.enter_context(create_listener("127.0.0.1", port))
            port = listener.getsockname()[1]
            app = create_app(classifier, gallery_path, camera, max_upload_bytes=max_upload_bytes, **options)
            stack.enter_context(serve_in_background(app, listener))
            return stack.enter_context(
                httpx.Client(base_url=get_server_urls(listener)[0], timeout=60, trust_env=False, verify=False)
            )

        yield start


@pytest.fixture
def other_origin_url():
    """The URL of a blank page on another loopback port."""

    def send_blank_page(request):
        request.wfile.write(b"HTTP/1.0 200 OK\r\nContent-Type: text/html\r\n\r\n<body>")

    with run_http_server(send_blank_page) as address:
        yield f"http://{address}/"


@pytest.fixture
def camera(load_sample_image):
    """A fake network camera that initially shows a cat."""
    with run_fake_camera(load_sample_image("chelsea", 9)) as camera:
        yield camera


@pytest.fixture(scope="module")
def browser():
    if not shutil.which("chromium"):
        pytest.skip("requires chromium on PATH")
    with launch_chromium() as browser:
        yield browser


@pytest.fixture(params=VIEWPORTS)
def page(request, start_server, browser):
    """A page that depends on `start_server`, so that it closes before the server does."""
    with open_chromium_page(browser, request.param) as page:
        page.set_default_timeout(1000 * TIMEOUT_SECONDS)
        yield page


@pytest.fixture
def save_image(load_sample_image, tmp_path):
    def save(path, name="chelsea", view=0):
        (path := tmp_path / path).parent.mkdir(parents=True, exist_ok=True)
        load_sample_image(name, view).save(path)
        return path

    return save


@pytest.fixture
def detector(classifier, start_server, monkeypatch):
    """A fake detector in place of the served classifier's. Request it before the server starts."""
    detector = FakeDetector(classifier)
    monkeypatch.setattr(classifier, "get_predictor", detector.get_predictor)
    monkeypatch.setattr(classifier, "find", detector.find)
    yield detector
    detector.may_finish.set()
