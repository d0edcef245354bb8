"""The stream processor skips inference for a frame that has not changed."""

import subprocess
from unittest.mock import Mock

import numpy as np
import pytest

from tclds_rt import Camera, Classifier, TcldsError
from tclds_rt.live.stream import StreamProcessor
from tclds_rt.recognition.task import Predictor, Task
from tclds_rt.tasks.detection.result import Detections
from tests.polling import wait_until


def list_inferred_frames(frames, roi=None, period_seconds=1 / 30):
    """Return the indices of those `frames` that reach the model."""
    indices = []
    predictor = Predictor(lambda _: indices.append(index) or [Detections()], get_state=lambda: 0)
    processor = StreamProcessor(predictor, roi)
    for index, frame in enumerate(frames):
        processor.process_frame(frame, index * period_seconds)
    return indices


def add_noise(frames, sigma=4):
    rng = np.random.default_rng(0)
    return [
        (frame + sigma * rng.standard_normal(frame.shape, np.float32)).clip(0, 255).astype(np.uint8) for frame in frames
    ]


@pytest.fixture(scope="module")
def scene(load_sample_image):
    return np.asarray(load_sample_image("coffee").resize((640, 480)))


@pytest.fixture(params=["libx264 -preset ultrafast -crf 26 -g 8", "mjpeg -q:v 10"])
def compress_frames(request, tmp_path):
    """A function that returns 640 x 480 frames after encoding and decoding them as a video."""

    def encode_and_decode(frames):
        command = f"ffmpeg -v error -f rawvideo -pix_fmt rgb24 -s 640x480 -i - -pix_fmt yuvj420p -c:v {request.param}"
        subprocess.run([*command.split(), "clip.mkv"], input=b"".join(frames), cwd=tmp_path, check=True)
        with Camera(tmp_path / "clip.mkv") as video:
            return [captured.frame for captured in video]

    return encode_and_decode


@pytest.mark.slow
def test_small_object_is_a_change_but_noise_and_compression_are_not(scene, compose_scene, compress_frames):
    with_object = scene.copy()
    with_object[301:315, 203:217] = compose_scene([])[:14, :14]
    assert list_inferred_frames(compress_frames(add_noise([scene] * 21 + [with_object] * 3))) == [0, 21]


def reduce_contrast(frame, min_level=0):
    """Return `frame` with its levels scaled to the range from `min_level` to `min_level` + 20."""
    return np.rint(frame * (20 / 255) + min_level).astype(np.uint8)


@pytest.fixture(scope="module")
def scene_with_object(scene, load_sample_image):
    with_object = scene.copy()
    region = with_object[330:402, 40:136]
    region[:] = 0.6 * region + 0.4 * np.asarray(load_sample_image("chelsea").resize((96, 72)))
    return with_object


@pytest.mark.parametrize(("min_level", "has_lamp"), [(0, False), (0, True), (120, False)])
def test_object_is_a_change_in_low_contrast_scene(scene, scene_with_object, min_level, has_lamp):
    frames = [reduce_contrast(frame, min_level) for frame in [scene] * 2 + [scene_with_object] * 2 + [scene] * 2]
    if has_lamp:
        for frame in frames:
            frame[:40, :120] = 255
    assert list_inferred_frames(add_noise(frames, sigma=2)) == [0, 2, 4]


@pytest.mark.slow
def test_noise_and_compression_are_rarely_a_change_in_dark_scene(scene, compress_frames):
    frames = [reduce_contrast(scene) for _ in range(31)]
    frames[-1][330:402, 40:136] += 4
    indices = list_inferred_frames(compress_frames(add_noise(frames, sigma=3)))
    assert indices[-1] == 30
    assert len(indices) <= 6


def test_object_is_a_change_in_dark_grayscale_scene(scene, scene_with_object):
    frames = [reduce_contrast(frame[..., 1]) for frame in (scene, scene, scene_with_object)]
    assert list_inferred_frames(frames) == [0, 2]


def test_reused_result_expires(scene):
    assert list_inferred_frames([scene] * 12, period_seconds=1) == [0, 5, 10]


def test_reused_result_expires_when_clock_is_set_back(scene):
    assert list_inferred_frames([scene] * 2, period_seconds=-3600) == [0, 1]


@pytest.mark.parametrize(("width", "height"), [(320, 240), (1920, 1080), (480, 854)])
def test_small_low_contrast_object_is_a_change_at_any_position(width, height):
    background = np.full((height, width, 3), 100, np.uint8)
    object_width, object_height = np.ceil(np.divide((width, height), 40)).astype(int)
    for x, y in [(0, 0), (1, 1), *np.random.default_rng(0).random((10, 2))]:
        left = int(x * (width - object_width))
        top = int(y * (height - object_height))
        with_object = background.copy()
        with_object[top : top + object_height, left : left + object_width, 2] += 25
        assert list_inferred_frames([background, background, with_object]) == [0, 2]


def test_slow_change_accumulates(scene):
    assert len(list_inferred_frames(scene // 2 + step for step in range(30))) >= 4


def test_change_outside_roi_is_ignored(scene):
    modified = scene.copy()
    modified[:, 400:] = 0
    assert list_inferred_frames([scene, modified, modified[::-1]], roi=(0, 0, 0.5, 1)) == [0, 2]


def test_failed_frame_does_not_become_reference(scene):
    predict = Mock(side_effect=[[Detections()], TcldsError("busy"), [Detections()]])
    processor = StreamProcessor(Predictor(predict, get_state=lambda: 0))
    processor.process_frame(scene, 0)
    with pytest.raises(TcldsError):
        processor.process_frame(scene[::-1], 1)
    processor.process_frame(scene[::-1], 2)
    assert predict.call_count == 3


@pytest.mark.slow
def test_gallery_or_threshold_change_invalidates_cached_result(classifier, gallery, compose_frame):
    predictor = classifier.get_predictor(Task.CLASSIFY)
    predict = Mock(wraps=predictor.predict)
    processor = StreamProcessor(Predictor(predict, get_state=predictor.get_state), smooth=True)
    frame = compose_frame("cat")

    def get_label():
        return processor.process_frame(frame, 0).label

    assert [get_label() for _ in range(3)] == ["cat"] * 3
    assert predict.call_count == 1
    classifier.threshold = 1
    assert get_label() is None
    classifier.threshold = None
    classifier.rename("cat", "tom")
    assert get_label() == "tom"
    with Classifier(gallery, warm_up=False, quick_start=True) as other_classifier:
        other_classifier.keep_threshold(1)
    wait_until(lambda: get_label() is None)
