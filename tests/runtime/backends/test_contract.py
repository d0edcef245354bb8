"""The contract of every back end. Unavailable back ends are skipped, unless $TCLDS_REQUIRE lists them."""

import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import numpy as np
import pytest

from tclds_rt.backends.factory import BackendOptions
from tclds_rt.backends.head_graphs import rank_scores
from tclds_rt.backends.self_check import MIN_COSINE, compute_min_cosine
from tclds_rt.bundle.ranking import CLASS_INDICES
from tclds_rt.images.frames import Frame, resize
from tclds_rt.images.reading import load_image
from tclds_rt.tasks.classification.head import ClassifierHead
from tclds_rt.tasks.classification.pipeline import open_session
from tests.runtime.backends.cases import GPU_CASES, select_backend

pytestmark = pytest.mark.slow

IMAGE_NAMES = ["chelsea", "coffee", "rocket", "astronaut", "motorcycle_left"]
CLASS_COUNT = len(IMAGE_NAMES)


@pytest.fixture(scope="module", params=["cpu", *GPU_CASES])
def session(request, default_bundle):
    with select_backend(request.param) as options, closing(open_session(default_bundle, options)) as session:
        assert session.backend.name == options.backend
        yield session


@pytest.fixture(scope="module")
def head(default_bundle):
    return ClassifierHead(default_bundle)


@pytest.fixture(scope="module")
def images(load_sample_image, default_bundle):
    """One support image for each class, followed by one query image for each class."""
    image_size = default_bundle.manifest.image_size
    return [load_image(load_sample_image(name, view), image_size) for view in (1, 2) for name in IMAGE_NAMES]


@pytest.fixture(scope="module")
def queries(images):
    return images[CLASS_COUNT:]


@pytest.fixture(scope="module")
def fp32_descriptors(default_bundle, images):
    with closing(open_session(default_bundle, BackendOptions("cpu", precision="fp32"))) as fp32_session:
        return fp32_session.extract_descriptors(images)


@pytest.fixture
def enroll_support(session, head, fp32_descriptors):
    """A function that sets the session's classes to the support images."""
    return lambda: session.set_score_inputs(head.fit(list(fp32_descriptors[:CLASS_COUNT, None])))


def compute_outputs(session, inputs):
    with session.lock:
        return np.concatenate(list(session.compute_scores(inputs)))


def predict_classes(session, inputs):
    return compute_outputs(session, inputs)[:, CLASS_INDICES][:, 0].tolist()


def test_descriptors_match_fp32(session, images, fp32_descriptors):
    descriptors = session.extract_descriptors(images)
    assert descriptors.dtype == np.float32
    region_count = len(session.network.manifest.regions)
    np.testing.assert_allclose(np.linalg.norm(descriptors[:, :region_count], axis=-1), 1, atol=1e-4)
    assert compute_min_cosine(descriptors, fp32_descriptors, session.network) >= MIN_COSINE[session.backend.precision]


def test_descriptors_are_independent_of_batch(session, images):
    unbatched = np.concatenate([session.extract_descriptors([image]) for image in images])
    assert compute_min_cosine(session.extract_descriptors(images), unbatched, session.network) > 0.9999


def test_outputs_are_not_overwritten(session, images, enroll_support):
    enroll_support()
    outputs = [session.extract_descriptors(images[:1]), *session.backend.compute_scores(images[:1])]
    copies = [output.copy() for output in outputs]
    session.extract_descriptors(images[1:2])
    predict_classes(session, images[1:2])
    assert all(np.array_equal(output, copy) for output, copy in zip(outputs, copies, strict=True))


def test_strided_pixels_match_contiguous_pixels(session, images):
    strided = np.ascontiguousarray(images[0][:, ::-1])[:, ::-1]
    np.testing.assert_array_equal(session.extract_descriptors([strided]), session.extract_descriptors(images[:1]))


@pytest.mark.parametrize("class_count", [1, 5, 70, 3])  # 70 exceeds the initial capacity, and 3 then leaves stale rows.
def test_scores_match_cpu_head(session, head, queries, fp32_descriptors, class_count):
    manifest = session.network.manifest
    region_count = len(manifest.regions)
    real_count = min(class_count, CLASS_COUNT)
    synthetic_classes = fp32_descriptors[np.arange(CLASS_COUNT, class_count) % CLASS_COUNT, None]
    for shift, descriptors in enumerate(synthetic_classes, CLASS_COUNT):
        descriptors[:, :region_count] = np.roll(descriptors[:, :region_count], shift, -1)
    score_inputs = head.fit([*fp32_descriptors[:real_count, None], *synthetic_classes])
    session.set_score_inputs(score_inputs)
    for batch in (queries[:1], queries * 2):
        expected_scores = head.score(session.extract_descriptors(batch), score_inputs)
        expected = rank_scores(expected_scores, manifest.prior)
        outputs = compute_outputs(session, batch)
        value_columns = slice(CLASS_INDICES.stop, None)  # Classes that tie at probability 0 may have any order.
        np.testing.assert_allclose(outputs[:, value_columns], expected[:, value_columns], rtol=5e-3, atol=5e-3)
        assert outputs[:class_count, 0].tolist() == expected[:class_count, 0].tolist()
    assert expected_scores.probabilities[:real_count].argmax(-1).tolist() == list(range(real_count))


def test_multiple_batches_preserve_order(session, queries, enroll_support):
    enroll_support()
    expected = np.random.default_rng(0).integers(0, CLASS_COUNT, 3 * session.backend.batch_size + 1).tolist()
    assert predict_classes(session, [queries[index] for index in expected]) == expected


# The fractions select single frames, batches with some host resizing, and batches with none.
@pytest.mark.parametrize("small_fraction", [0, 0.7, 1])
def test_mixed_frame_sizes_preserve_order(session, queries, enroll_support, small_fraction):
    enroll_support()
    rng = np.random.default_rng(0)
    small_sizes = [(640, 480), (224, 224), (150, 200)]
    large_sizes = [(1920, 1080), (1280, 720), (2500, 300)]
    expected = rng.integers(0, CLASS_COUNT, 2 * session.backend.batch_size + 3).tolist()
    inputs = []
    for index in expected:
        sizes = small_sizes if rng.random() < small_fraction else large_sizes
        size = sizes[rng.integers(len(sizes))]
        inputs.append(session.preprocessor.crop_frame(Frame(resize(queries[index], *size), "rgb")))
    assert predict_classes(session, inputs) == expected


def test_backend_accepts_calls_from_any_thread(session, queries, enroll_support):
    def classify_query(index):
        if index % 7 == 0:
            enroll_support()
        return predict_classes(session, [queries[index % CLASS_COUNT]])[0]

    classify_query(0)
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(classify_query, range(20))) == [index % CLASS_COUNT for index in range(20)]


def test_frame_uses_cuda_graph_where_supported(session, enroll_support):
    backend = session.backend
    if backend.name == "cpu":
        pytest.skip("the CPU back end has no CUDA graphs")
    enroll_support()
    assert backend.uses_cuda_graph == ((backend.name, backend.driver.library) != ("tensorrt", "pycuda"))


_TORCH_COEXISTENCE_SCRIPT = """
import sys, threading, numpy as np
from tclds_rt import Classifier
backend_name, gallery_path = sys.argv[1:]
if backend_name != "cpu":
    import torch
    run_matmul = lambda: float((torch.ones(64, 64, device="cuda") @ torch.ones(64, 64, device="cuda"))[0, 0])
else:
    run_matmul = lambda: 64
image = np.random.default_rng(0).integers(0, 255, (99, 99, 3), np.uint8)
classifiers = []
assert run_matmul() == 64
thread = threading.Thread(target=lambda: classifiers.append(Classifier(gallery_path, backend=backend_name)))
thread.start(); thread.join()
classifiers[0].enroll("noise", image)
assert run_matmul() == 64
print(classifiers[0].classify(image).candidates[0].label, run_matmul())
"""


def test_unclosed_backend_coexists_with_torch_and_exits_cleanly(session, tmp_path):
    if session.backend.name != "cpu":
        pytest.importorskip("torch")
    command = [sys.executable, "-c", _TORCH_COEXISTENCE_SCRIPT, session.backend.name, tmp_path / "gallery"]
    process = subprocess.run(command, capture_output=True, text=True)
    assert (process.returncode, process.stdout.split()[:1], process.stderr) == (0, ["noise"], "")
