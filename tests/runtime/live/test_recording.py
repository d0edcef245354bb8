"""The keyframes of a recording show the object, and never the background alone."""

import numpy as np
import pytest

from tclds_rt import TcldsError
from tclds_rt.images.boxes import Box
from tclds_rt.images.frames import Frame
from tclds_rt.live.recording import Recording
from tclds_rt.video.keyframes import DEFAULT_KEYFRAME_COUNT
from tests.runtime.video.recordings import FRAME_SIZE, add_camera_effects, create_plain_scene, paste_object

EMPTY_FRAME_COUNT = 20


@pytest.fixture(scope="module")
def load_frame(load_sample_image):
    return lambda name: np.asarray(load_sample_image(name).resize(FRAME_SIZE))


@pytest.fixture(scope="module")
def texture(load_frame):
    return load_frame("coffee")


@pytest.fixture(scope="module", params=["plain", "brick", "gravel", "motorcycle_left"])
def scene(request, load_frame):
    return create_plain_scene() if request.param == "plain" else load_frame(request.param)


def record_frames(frames, roi=None):
    recording = Recording("camera", roi)
    for frame in frames:
        recording.add_frame(Frame(frame, "rgb"))
    return recording


def select_indices(frames, backgrounds=()):
    """Return the indices of the keyframes among `frames`, after noise and exposure drift are added."""
    frames = add_camera_effects(frames)
    indices = {frame.tobytes(): index for index, frame in enumerate(frames)}
    return [indices[keyframe.pixels.tobytes()] for keyframe in record_frames(frames).select_keyframes(backgrounds)]


@pytest.mark.slow
@pytest.mark.parametrize("has_background", [False, True])
@pytest.mark.parametrize("is_rotating", [False, True])
@pytest.mark.parametrize("empty_position", ["start", "end", "middle"])
def test_empty_frames_are_not_selected(scene, texture, empty_position, is_rotating, has_background):
    entering = [(paste_object(scene, texture, x), x > 0) for x in (-0.14, -0.12, 0.15, 0.3)]
    in_view = [(paste_object(scene, texture, angle=12 * index * is_rotating), True) for index in range(10)]
    sequence = [(scene, False)] * EMPTY_FRAME_COUNT + entering + in_view
    sequence = {"start": sequence, "end": sequence[::-1], "middle": sequence[::-1] + sequence}[empty_position]
    frames, shows_object = zip(*sequence, strict=True)
    indices = select_indices(frames, [scene] * has_background)
    assert all(shows_object[index] for index in indices)
    assert len(indices) >= (3 if is_rotating else 1)


def test_small_object_is_not_a_duplicate_of_empty_frame(scene, texture):
    frames = [scene] * EMPTY_FRAME_COUNT + [paste_object(scene, texture, size=0.15)] * 5
    assert min(select_indices(frames)) >= EMPTY_FRAME_COUNT


def test_empty_frames_of_vibrating_camera_are_not_selected(scene, texture):
    frames = [scene] * 8 + [paste_object(scene, texture, angle=12 * index) for index in range(6)]
    shifts = np.random.default_rng(0).integers(0, 7, (len(frames), 2))
    assert min(select_indices([frame[y:, x:][:234, :314] for frame, (x, y) in zip(frames, shifts, strict=True)])) >= 8


def test_plain_frames_are_not_selected_before_object_that_fills_frame(texture):
    assert min(select_indices([create_plain_scene()] * EMPTY_FRAME_COUNT + [texture] * 5)) >= EMPTY_FRAME_COUNT


@pytest.mark.slow
@pytest.mark.parametrize("has_background", [False, True])
@pytest.mark.parametrize("rotation_step", [0, 12])
def test_object_in_view_throughout_loses_no_keyframe(scene, texture, rotation_step, has_background):
    frames = [paste_object(scene, texture, angle=max(index - 5, 0) * rotation_step) for index in range(20)]
    recording = record_frames(add_camera_effects(frames))
    keyframes = recording.select_keyframes([scene] * has_background)
    assert list(map(id, keyframes)) == list(map(id, recording.select_background_keyframes()))


@pytest.mark.parametrize(("shift", "expected_count"), [(0, 1), (9, DEFAULT_KEYFRAME_COUNT)])
@pytest.mark.parametrize("name", ["brick", "grass"])
def test_texture_that_fills_frame_is_selected(load_frame, name, shift, expected_count):
    frames = [np.roll(load_frame(name), index * shift, 1) for index in range(12)]
    assert len(select_indices(frames, [create_plain_scene(), load_frame("gravel")])) == expected_count


@pytest.mark.parametrize("roi", [None, Box(40, 30, 280, 210)])
def test_recording_of_enrolled_background_is_rejected(scene, texture, roi):
    recording = record_frames(add_camera_effects([scene] * 10), roi)
    with pytest.raises(TcldsError, match="camera showed only the background"):
        recording.select_keyframes([texture, (0.7 * scene).astype(np.uint8)])
    assert recording.select_background_keyframes()
