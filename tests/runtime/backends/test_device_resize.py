"""The resize graph against the host's resize: through ONNX Runtime on the CPU, and on each GPU back end."""

import itertools
from contextlib import closing

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tclds_rt import Classifier
from tclds_rt.backends.device_graphs import RESIZE_GRAPHS, hash_device_graph, read_device_graph
from tclds_rt.backends.gpu.device import Arena, ContextGuard
from tclds_rt.backends.gpu.resize_filters import CANVASES, measure_filters
from tclds_rt.backends.gpu.resizer import MAX_LEVEL_ERROR, DeviceResizer
from tclds_rt.backends.self_check import compute_min_cosine
from tclds_rt.bundle.catalogue import DEFAULT
from tclds_rt.bundle.detector import CROPS_STAGE, SCENE_STAGE, DetectorBundle, DetectorNetwork
from tclds_rt.bundle.ranking import RANKING_WIDTH
from tclds_rt.bundle.reading import Bundle
from tclds_rt.images.crops import Crops
from tclds_rt.images.frames import Frame, resize
from tclds_rt.images.views import View
from tests.runtime.backends.cases import GPU_CASES, open_classifier_backend, select_backend
from tests.runtime.backends.fake_gpu import DeferringDriver, FakeDriver, FakeEngine, fake_tensorrt

SMALL_CANVAS, LARGE_CANVAS = CANVASES
IMAGE_NAMES = ["chelsea", "coffee", "rocket"]


@pytest.fixture
def temporary_cache(conv4_bundle, tmp_path, monkeypatch):
    """Keeps fake engines out of the session's cache. The bundle is exported before the switch."""
    monkeypatch.setenv("TCLDS_CACHE", str(tmp_path))


def make_noise_frame(width, height, order="bgr", channel_count=3):
    return Frame(np.random.default_rng(width).integers(0, 256, (height, width, channel_count), np.uint8), order)


def open_detector_networks():
    bundle = DetectorBundle(DEFAULT.detector_template_directory)
    return DetectorNetwork(bundle, SCENE_STAGE), DetectorNetwork(bundle, CROPS_STAGE)


def assert_resize_matches_host(network, canvas, batches):
    """Run all `batches` of crops through one resizer, so that stale state from an earlier batch is detected too."""
    driver = FakeDriver()
    batch_size = len(batches[0])
    with ContextGuard(driver):
        arena = Arena(driver)
        pixels = arena.allocate_buffer((batch_size, *network.input_shape), np.uint8)
        engine = FakeEngine(None, read_device_graph(network, canvas.graph_name, batch_size))
        resizer = DeviceResizer(network, canvas, engine, pixels, arena)
        for batch in batches:
            assert all(map(canvas.fits, batch))
            resizer.stage(batch, driver.upload)
            resizer.launch()
            driver.download(*pixels)
            expected = np.stack([network.preprocessor.prepare_on_host(crops) for crops in batch])
            errors = np.abs(pixels.host - expected.astype(int))
            assert errors.max() <= MAX_LEVEL_ERROR
            assert errors.mean() < 0.5


@pytest.mark.parametrize(
    ("canvas", "sizes"),
    [
        (SMALL_CANVAS, [(640, 480), (224, 224), (375, 500), (97, 61), (600, 3), (1, 1)]),
        pytest.param(LARGE_CANVAS, [(1920, 1080), (1280, 720), (1081, 1919)], marks=pytest.mark.slow),
    ],
)
def test_full_frames_and_zoom_crops_match_host(canvas, sizes):
    bundle = Bundle(DEFAULT.template_directory)
    batches = []
    for size, order in zip(sizes, itertools.cycle(["bgr", "rgb"])):
        crops = bundle.preprocessor.crop_frame(make_noise_frame(*size, order))
        batches += [[crops], [crops.select_view(View(0.62, False, 0.9, 0.4))]]
    assert_resize_matches_host(bundle, canvas, batches)


def test_batch_of_mixed_sizes_and_channel_layouts_matches_host():
    bundle = Bundle(DEFAULT.template_directory)
    frames = [make_noise_frame(640, 480), make_noise_frame(300, 500, "rgb"), make_noise_frame(333, 222, "bgr", 1)]
    batch = [bundle.preprocessor.crop_frame(frame) for frame in frames]
    assert_resize_matches_host(bundle, SMALL_CANVAS, [batch, batch[::-1]])


@pytest.mark.slow
@pytest.mark.parametrize(("canvas", "size"), [(SMALL_CANVAS, (427, 640)), (LARGE_CANVAS, (1920, 1080))])
def test_detector_scene_and_crops_match_host(canvas, size):
    scene_network, crop_network = open_detector_networks()
    scene = scene_network.preprocessor.crop_frame(make_noise_frame(*size))
    assert_resize_matches_host(scene_network, canvas, [[scene]])
    corners = np.random.default_rng(0).uniform(0, 0.7, (5, 2))
    inner_boxes = np.hstack([corners, corners + np.linspace(0.02, 0.3, 5)[:, None]])
    out_of_bounds_boxes = [[-0.22, -0.22, 1.22, 1.22], [0.9, 0.8, 1.1, 1.2]]
    zero_width_box = [0.5, 0.1, 0.5, 0.6]
    regions = np.vstack([inner_boxes, out_of_bounds_boxes, zero_width_box])
    assert_resize_matches_host(crop_network, canvas, [[scene.select_regions(regions, (112, 112))]])


def test_resize_graph_digests_are_stable():
    """The digests cover class and field names, so a rename would invalidate the engines that bundles ship."""
    networks = [Bundle(DEFAULT.template_directory), *open_detector_networks()]
    assert [[hash_device_graph(network, name)[:12] for name in RESIZE_GRAPHS] for network in networks] == [
        ["5530c4d09f1c", "b4fd8583f512"],
        ["89862d5b03c7", "597259ff8069"],
        ["fb7aa2c2560f", "413f803607c0"],
    ]


@pytest.mark.slow
@settings(max_examples=200, derandomize=True, deadline=None)
@given(st.sampled_from(CANVASES), st.integers(28, 300), st.data())
def test_filters_reproduce_host_resize_for_any_supported_box(canvas, output_width, data):
    width = data.draw(st.integers(1, canvas.width))
    left = data.draw(st.integers(-width // 4, width - 1))
    max_length = min(output_width * canvas.tap_count // 2 - 1, 2 * width)
    right = left + data.draw(st.integers(1, max_length))
    values = np.random.default_rng(width).random((2, width, 3), np.float32)
    crops = Crops(Frame(values, "rgb"), ((left, 0, right, 2),), (output_width, 2), None)
    assert canvas.fits(crops)
    filters, _ = measure_filters(crops.boxes[0], (width, 2), crops.size, canvas.tap_count)
    positions = np.arange(width)
    weights = filters[:, positions % canvas.tap_count] * (np.abs(positions - filters[:, -1:]) < canvas.tap_count / 2)
    np.testing.assert_allclose(weights @ values, crops.resize_on_host()[0], atol=1e-4)


@pytest.mark.slow
def test_frames_are_uploaded_once_and_prefetched(conv4_bundle, temporary_cache):
    events = []

    class TracingDriver(FakeDriver):
        def upload(self, address, host, event_name="upload"):
            if host.dtype == np.uint8:
                events.append(event_name)
            super().upload(address, host)

        def prefetch(self, address, host):
            self.upload(address, host, "prefetch")

        def record_event(self):
            events.append("launch")

        def synchronize(self):
            events.append("wait")

    with fake_tensorrt(TracingDriver), select_backend("tensorrt") as options:
        backend = open_classifier_backend(conv4_bundle, options)
    first, second = (conv4_bundle.preprocessor.crop_frame(make_noise_frame(width, 720)) for width in (1280, 960))
    with closing(backend):
        events.clear()
        list(backend.compute_scores([first, second]))
        assert events == ["upload", "launch", "prefetch", "wait", "launch", "wait"]
        events.clear()
        list(backend.compute_scores([second.select_view(View(0.62))]))
        assert events == ["launch", "wait"]


@pytest.mark.slow
@pytest.mark.parametrize("eager_prefetch", [False, True])
def test_overlapped_outputs_match_sequential_outputs(conv4_bundle, temporary_cache, load_sample_image, eager_prefetch):
    with fake_tensorrt(lambda: DeferringDriver(eager_prefetch)), select_backend("tensorrt") as options:
        backend = open_classifier_backend(conv4_bundle, options)
    # Two batches, one with a frame that exceeds its canvas; then single frames, the last two resized by the host.
    sizes = [(320, 240)] * 12 + [(1280, 720)] + [(200, 300)] * 3 + [(960, 540)] * 7 + [(2500, 200)] * 2
    images = [load_sample_image(name, view) for view, name in zip(range(len(sizes)), itertools.cycle(IMAGE_NAMES))]
    frames = [Frame(np.asarray(image.resize(size)), "rgb") for image, size in zip(images, sizes, strict=True)]
    with closing(backend):
        overlapped = list(backend.compute_scores(map(conv4_bundle.preprocessor.crop_frame, frames)))
        sequential = [next(backend.compute_scores([conv4_bundle.preprocessor.crop_frame(frame)])) for frame in frames]
    assert [len(outputs) for outputs in overlapped] == [8, 8] + [1] * 9
    distances = np.abs(np.concatenate(overlapped)[:, None] - np.concatenate(sequential))[..., RANKING_WIDTH:].sum(-1)
    assert distances.argmin(1).tolist() == list(range(len(frames)))


@pytest.mark.slow
def test_reused_frame_buffer_is_uploaded_again(conv4_bundle, temporary_cache, tmp_path, load_sample_image):
    images = {name: np.asarray(load_sample_image(name).resize((640, 480))) for name in IMAGE_NAMES}
    with fake_tensorrt(), Classifier(tmp_path / "gallery", conv4_bundle.directory, backend="tensorrt") as classifier:
        classifier.enroll_classes(images)
        expected = [classifier.classify(image).candidates for image in images.values()]
        frame = np.empty_like(images["coffee"])
        results = []
        for image in images.values():
            frame[:] = image
            results.append(classifier.classify(frame).candidates)
    assert results == expected
    assert len(set(expected)) == len(images)


@pytest.mark.slow
@pytest.mark.parametrize("case", GPU_CASES)
def test_gpu_resize_matches_host(case, default_bundle, load_sample_image, caplog):
    with select_backend(case) as options, closing(open_classifier_backend(default_bundle, options)) as backend:
        assert "the host may resize" not in caplog.text
        for size in ((640, 480), (1920, 1080), (150, 100)):
            frame = Frame(resize(np.asarray(load_sample_image("coffee")), *size), "bgr")
            full_frame = default_bundle.preprocessor.crop_frame(frame)
            for crops in (full_frame, full_frame.select_view(View(0.62, False, 0.3, 0.6))):
                expected = backend.extract_descriptors(crops.resize_on_host())
                assert compute_min_cosine(backend.extract_descriptors([crops]), expected, default_bundle) > 0.998
