import itertools
import signal
import subprocess
import sys
import threading
import time

import pytest

from tclds_rt import Camera
from tests.polling import wait_until
from tests.runtime.video.network_camera import PASSWORD, measure_frame_age

pytestmark = pytest.mark.slow

RECONNECTING_PROGRAM = """
import sys, threading
from tclds_rt import Camera
from tclds_rt.video.sources import Source

open_attempts = threading.Semaphore(0)
open_capture = Source.open_capture
Source.open_capture = lambda source: open_attempts.release() or open_capture(source)
with Camera(sys.argv[1]) as camera:
    print(camera.read().number, flush=True)
    for _ in range(5):
        open_attempts.acquire()
"""


def test_slow_consumer_gets_newest_frame_once(server):
    with Camera(server.url) as camera:
        first = camera.read(30)
        buffered = wait_until(lambda: (newest := camera._newest_frame) and newest.number > first.number + 30 and newest)
        second = camera.read(30)
        third = camera.read(30)
    assert camera.is_live
    assert first.number + 1 < buffered.number <= second.number < third.number
    assert measure_frame_age(second.frame) < measure_frame_age(first.frame)
    assert first.timestamp < second.timestamp < third.timestamp


def test_dropped_stream_reconnects_without_stale_frames(server, sample_directory, classifier, caplog):
    with Camera(server.url) as camera:
        observations = classifier.watch(camera, smooth=False)
        assert next(observations).result.label == "cat"
        server.stop()
        wait_until(lambda: not camera.is_connected)
        assert camera.read(0.3) is None
        server.start(sample_directory / "cup.jpg")
        assert [observation.result.label for observation in itertools.islice(observations, 3)] == ["cup"] * 3
    assert "reconnecting" in caplog.text
    assert PASSWORD not in caplog.text


def test_stalled_stream_times_out_and_reconnects(server, monkeypatch):
    for module in ("sources", "cameras"):
        monkeypatch.setattr(f"tclds_rt.video.{module}.TIMEOUT_SECONDS", 3)
    with Camera(server.url) as camera:
        camera.read(30)
        server.send_signal(signal.SIGSTOP)
        wait_until(lambda: not camera.is_connected)
        assert camera.read(0) is None
        resume_time = time.time()
        server.send_signal(signal.SIGCONT)
        captured = camera.read(60)
        render_time = time.time() - measure_frame_age(captured.frame)
        assert render_time > resume_time - 0.01


def test_close_unblocks_reader_and_ends_thread(server):
    initial_thread_count = threading.active_count()
    camera = Camera(server.url)
    threading.Timer(0.3, camera.close).start()
    assert all(captured.frame.shape == (240, 320, 3) for captured in camera)
    wait_until(lambda: threading.active_count() == initial_thread_count)


def test_video_yields_every_frame(classifier, write_video, compose_frame):
    video_path = write_video([compose_frame(name) for name in ("cat", "cup", "cat")])
    observations = list(classifier.watch(video_path, smooth=False))
    assert [observation.number for observation in observations] == [0, 1, 2]
    assert [observation.result.label for observation in observations] == ["cat", "cup", "cat"]
    assert [observation.timestamp for observation in observations] == pytest.approx([0, 0.1, 0.2])


def test_dropped_stream_writes_one_line_to_stderr(server):
    command = [sys.executable, "-c", RECONNECTING_PROGRAM, server.url]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True) as process:
        process.stdout.readline()
        server.stop()
        _, stderr = process.communicate(timeout=60)
    (line,) = stderr.splitlines()
    assert "reconnecting" in line


def test_opening_video_writes_nothing_to_stderr(write_video, compose_frame):
    program = "import sys, tclds_rt; print(len(list(tclds_rt.Camera(sys.argv[1]))))"
    video_path = write_video([compose_frame("cat")] * 2)
    process = subprocess.run([sys.executable, "-c", program, video_path], capture_output=True)
    assert (process.stdout, process.stderr) == (b"2\n", b"")
