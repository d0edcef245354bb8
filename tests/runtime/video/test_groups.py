import itertools
import signal
import socket
from collections import Counter
from contextlib import closing

import numpy as np
import pytest

from tclds_rt import Camera, TcldsError
from tclds_rt.live.stream import StreamProcessor
from tclds_rt.recognition.task import Predictor
from tclds_rt.tasks.detection.result import Detections
from tclds_rt.video.groups import CameraGroup
from tests.polling import wait_until
from tests.runtime.video.servers import Server


def read_camera_names(batches, batch_count):
    return [name for batch in itertools.islice(batches, batch_count) for name, _ in batch]


@pytest.fixture(scope="module")
def frame(load_sample_image):
    return np.asarray(load_sample_image("chelsea").resize((320, 240)))


@pytest.fixture
def complete_video(write_video, frame):
    return write_video([frame] * 8)


@pytest.fixture
def truncated_video(complete_video, tmp_path):
    content = complete_video.read_bytes()
    path = tmp_path / "partial.avi"
    path.write_bytes(content[: len(content) // 2])
    return path


def test_videos_are_read_round_robin_with_unique_names(write_video, frame):
    path = write_video([frame] * 4)
    with closing(CameraGroup([path] * 3)) as group:
        batches = list(group.read_batches(2))
    assert [len(batch) for batch in batches] == [2] * 6
    assert read_camera_names(batches, 6) == [str(path), f"{path} (2)", f"{path} (3)"] * 4


def test_single_video_is_prefetched(write_video, frame, monkeypatch):
    decoded_frames = []
    original_read = Camera.read

    def read_and_record(camera):
        decoded_frames.append(original_read(camera))
        return decoded_frames[-1]

    monkeypatch.setattr(Camera, "read", read_and_record)
    with closing(CameraGroup(write_video([frame] * 7))) as group:
        batches = group.read_batches(3)
        first_batch = next(batches)
        wait_until(lambda: len(decoded_frames) > len(first_batch))
        numbers = [[captured.number for _, captured in batch] for batch in (first_batch, *batches)]
    assert numbers == [[0, 1, 2], [3, 4, 5], [6]]


@pytest.mark.slow
def test_caller_owned_video_is_not_prefetched(classifier, write_video, frame):
    with Camera(write_video([frame] * 5)) as video:
        with closing(classifier.watch(video)) as observations:
            assert next(observations).number == 0
        assert video.read().number == 1


def test_truncated_video_yields_partial_batch_before_error(truncated_video):
    with closing(CameraGroup(truncated_video)) as group:
        batches = group.read_batches(8)
        assert 0 < len(next(batches)) < 8
        with pytest.raises(TcldsError, match="truncated after"):
            next(batches)


def test_truncated_video_raises_after_other_sources_end(truncated_video, complete_video):
    names = []
    with (
        closing(CameraGroup([truncated_video, complete_video])) as group,
        pytest.raises(TcldsError, match=r"partial\.avi"),
    ):
        names.extend(name for ((name, _),) in group.read_batches(1))
    assert names.count(str(complete_video)) == 8


@pytest.mark.parametrize("batch_size", [1, 8])
@pytest.mark.parametrize("options", [{"roi": (200, 0, 300, 100)}, {"line": (200, 0, 200, 100)}])
def test_source_too_small_for_roi_or_line_is_named_and_others_continue(
    write_video, frame, tmp_path, caplog, options, batch_size
):
    small_path = write_video([frame[:120, :160]] * 4).rename(tmp_path / "small.avi")
    large_path = write_video([frame] * 4)
    predictor = Predictor(lambda crops: [Detections() for _ in crops], batch_size=batch_size)
    observations = StreamProcessor(predictor, **options).process_sources([small_path, large_path])
    assert [observation.source for observation in itertools.islice(observations, 4)] == [str(large_path)] * 4
    assert caplog.text.count("small.avi") == 1
    with pytest.raises(TcldsError, match=r"small\.avi: .* outside the frame"):
        next(observations)


def test_only_source_too_small_for_roi_is_named(complete_video):
    with pytest.raises(TcldsError, match=f"{complete_video.name}: .* outside the frame"):
        next(StreamProcessor(Predictor(list), (400, 0, 500, 100)).process_sources(complete_video))


@pytest.mark.slow
def test_enrollment_applies_to_remaining_frames_of_batch(classifier, write_video, compose_frame):
    video_path = write_video([compose_frame("rocket")] * 3 + [compose_frame("cat")] * 2)
    processor = StreamProcessor(Predictor(classifier.classify_batch, get_state=classifier.state, batch_size=8))
    labels = []
    for observation in processor.process_sources(video_path):
        labels.append(observation.result.label)
        if observation.number == 0:
            classifier.enroll("rocket", observation.frame)
    assert labels == [None, "rocket", "rocket", "cat", "cat"]


@pytest.mark.slow
def test_results_are_attributed_to_their_source(classifier, write_video, compose_frame, tmp_path):
    cat_path = write_video([compose_frame("cat")] * 3).rename(tmp_path / "cats.avi")
    with Camera(write_video([compose_frame("cup")] * 2)) as cup_camera:
        observations = classifier.watch([cat_path, cup_camera])
        counts = Counter((observation.source, observation.result.label) for observation in observations)
        assert not cup_camera.is_closed
    assert counts == {(str(cat_path), "cat"): 3, (cup_camera.name, "cup"): 2}


@pytest.mark.slow
@pytest.mark.parametrize("server", ["http"], indirect=True)
def test_unavailable_camera_does_not_block_others_and_joins_later(server, sample_directory, caplog):
    late_server = Server("http")
    with socket.create_server(("127.0.0.1", 0)) as unresponsive_socket:
        unresponsive_url = f"http://127.0.0.1:{unresponsive_socket.getsockname()[1]}/"
        with closing(CameraGroup([unresponsive_url, late_server.url, server.url])) as group:
            batches = group.read_batches(8)
            _, late_name, running_name = group.cameras
            assert read_camera_names(batches, 10) == [running_name] * 10
            try:
                late_server.start(sample_directory / "cup.jpg")
                wait_until(lambda: late_name in read_camera_names(batches, 1))
                server.send_signal(signal.SIGSTOP)
                wait_until(lambda: read_camera_names(batches, 10) == [late_name] * 10)
            finally:
                late_server.stop()
    assert caplog.text.count(f"{late_name} cannot be opened") == 1


def test_group_raises_if_no_camera_opens():
    with closing(CameraGroup([Server("http").url, 97])) as group, pytest.raises(TcldsError, match=r"/live.*camera 97"):
        next(group.read_batches(1))


def test_empty_group_is_rejected():
    with pytest.raises(TcldsError, match="no camera"):
        CameraGroup([])
