"""`classify` and `enroll` with cameras, videos and the window."""

import json
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import cv2
import numpy as np
import pytest
from PIL import ImageGrab

from tclds_rt.drawing import GREEN
from tclds_rt.video.sources import TIMEOUT_SECONDS
from tests.polling import wait_until
from tests.runtime.cli.commands import parse_json_lines, run_cli, start_cli
from tests.runtime.video.network_camera import PASSWORD
from tests.runtime.video.servers import Server

EXIT_TIMEOUT_SECONDS = 30
pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("gallery")]


def run_single_threaded(*arguments):
    return run_cli(*arguments, "--threads=1")


@pytest.mark.parametrize(
    ("server", "exit_cause"), [("rtsp", "SIGINT"), ("http", "SIGTERM"), ("rtsp", "closed pipe")], indirect=["server"]
)
def test_exit_is_silent_and_finalizes_video(server, exit_cause, tmp_path):
    with start_cli("classify", "--camera", server.url, "--json", "--save-video", tmp_path / "out.mp4") as process:
        output_lines = [process.stdout.readline() for _ in range(3)]
        if exit_cause == "closed pipe":
            process.stdout.close()
        else:
            process.send_signal(getattr(signal, exit_cause))
        assert process.wait(EXIT_TIMEOUT_SECONDS) >= 0
        assert [line.split()[0] for line in process.stderr] == ["Running"]
    assert json.loads(output_lines[0])["source"] == f"{server.protocol}://127.0.0.1:{server.port}/live"
    assert cv2.VideoCapture(str(tmp_path / "out.mp4")).read()[1].shape == (240, 320, 3)


@pytest.mark.parametrize("server", ["http"], indirect=True)
def test_exit_is_clean_while_hung_stream_times_out(server):
    with start_cli("classify", "--camera", server.url) as process:
        process.stdout.readline()
        server.send_signal(signal.SIGSTOP)
        time.sleep(TIMEOUT_SECONDS - 1.05)  # Closing the camera waits 1 s, so the read times out during the exit.
        process.terminate()
        assert process.wait(EXIT_TIMEOUT_SECONDS) == 128 + signal.SIGTERM


@pytest.mark.parametrize("server", ["rtsp"], indirect=True)
def test_wrong_password_error_is_one_redacted_line(server):
    url = server.url.replace(PASSWORD, f"{PASSWORD}x")
    for process in (run_single_threaded("classify", "--camera", url), run_single_threaded("classify", url)):
        (line,) = process.stderr.splitlines()
        assert process.returncode == 1
        assert "127.0.0.1" in line
        assert PASSWORD not in line
    script = f"import tclds_rt, contextlib\nwith contextlib.suppress(tclds_rt.TcldsError): tclds_rt.Camera({url!r})"
    process = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True)
    assert PASSWORD not in process.stdout + process.stderr


@pytest.mark.parametrize("server", ["rtsp"], indirect=True)
def test_classify_uses_class_enrolled_by_other_process(server, sample_directory):
    server.stop()
    server.start(sample_directory / "rocket.jpg")
    with start_cli("classify", "--camera", server.url, "--changes", "--json") as process:
        assert json.loads(process.stdout.readline())["label"] is None
        enrollment = run_single_threaded("enroll", "--class=rocket", "--camera", server.url, "--seconds=1", "--json")
        assert 1 <= json.loads(enrollment.stdout)["added"] <= 6
        assert json.loads(process.stdout.readline())["label"] == "rocket"


def test_video_with_roi_and_smoothing_writes_annotated_copy(write_video, compose_frame, tmp_path):
    names = ("cat", "cat", "cup", "cat", "cup", "cup", "cup")
    video_path = write_video([compose_frame("rocket", name) for name in names])
    arguments = ["--roi=320,0,640,240", "--smooth", "--changes", "--json", "--save-video", tmp_path / "out.mp4"]
    first, second = parse_json_lines(run_single_threaded("classify", video_path, *arguments))
    assert (first["label"], second["label"]) == ("cat", "cup")
    assert second["frame"] in (4, 5)
    assert first["box"][0] >= 0.5
    output_video = cv2.VideoCapture(str(tmp_path / "out.mp4"))
    assert (output_video.get(cv2.CAP_PROP_FRAME_COUNT), output_video.get(cv2.CAP_PROP_FPS)) == (7, 10)
    assert output_video.read()[1].shape == (240, 640, 3)


def test_save_video_rejects_existing_file(write_video, compose_frame):
    video_path = write_video([compose_frame("cat")] * 3)
    original_content = video_path.read_bytes()
    assert "already exists" in run_single_threaded("classify", video_path, "--save-video", video_path).stderr
    assert video_path.read_bytes() == original_content


def test_multiple_cameras_name_sources_and_report_unreachable_one(write_video, compose_frame, tmp_path):
    cat_video = write_video([compose_frame("cat")] * 3).rename(tmp_path / "cats.avi")
    sources = (Server("http").url, cat_video, write_video([compose_frame("cup")] * 3))
    process = run_single_threaded("classify", *(f"--camera={source}" for source in sources), "--changes", "--json")
    results = [(Path(result["source"]).name, result["label"]) for result in parse_json_lines(process)]
    assert results == [("cats.avi", "cat"), ("clip.avi", "cup")]
    assert process.returncode == 1
    assert process.stderr.count("tried again") == 1
    assert PASSWORD not in process.stderr


def test_changes_distinguishes_empty_from_unknown(write_video, compose_frame, load_sample_image, tmp_path):
    load_sample_image("brick").resize((320, 240)).save(background_path := tmp_path / "wall.png")
    assert run_single_threaded("enroll", "--background", background_path).returncode == 0
    unknown_frame = np.asarray(load_sample_image("astronaut").resize((320, 240)))[..., ::-1].copy()
    frames = (cv2.imread(str(background_path)), unknown_frame, compose_frame("cat"))
    video_path = write_video([frame for frame in frames for _ in range(4)])
    results = parse_json_lines(run_single_threaded("classify", "--camera", video_path, "--changes", "--json"))
    assert [(result["label"], result["empty"]) for result in results] == [(None, True), (None, False), ("cat", False)]


def test_enroll_rejects_blank_frames(write_video):
    video_path = write_video([np.zeros((48, 64, 3), np.uint8)] * 3)
    process = run_single_threaded("enroll", "--class", "mug", "--camera", video_path)
    assert process.returncode == 1
    assert "only blank frames" in process.stderr


def test_enroll_rejects_enrolled_background(write_video, compose_frame):
    video_path = write_video([compose_frame("rocket")] * 3)
    for _ in range(2):
        assert run_single_threaded("enroll", "--background", "--camera", video_path).returncode == 0
    process = run_single_threaded("enroll", "--class", "mug", "--camera", video_path)
    assert process.returncode == 1
    assert "only the background" in process.stderr


def test_show_requires_display(sample_directory, monkeypatch):
    monkeypatch.delenv("DISPLAY", raising=False)
    assert "requires a display" in run_single_threaded("classify", sample_directory / "cat.jpg", "--show").stderr


def test_window_shows_result_until_q_is_pressed(sample_directory, monkeypatch):
    image_paths = (sample_directory / "cat.jpg", sample_directory / "cup.jpg")
    with subprocess.Popen(["Xvfb", "-displayfd", "1", "-screen", "0", "640x480x24"], stdout=subprocess.PIPE) as xvfb:
        try:
            monkeypatch.setenv("DISPLAY", f":{int(xvfb.stdout.readline())}")
            with start_cli("classify", *image_paths, "--show") as process:
                assert "cat (" in process.stdout.readline()
                wait_until(lambda: ImageGrab.grab(xdisplay=os.environ["DISPLAY"]).getpixel((2, 2)) == GREEN)
                subprocess.run(["xdotool", "mousemove", "50", "50", "key", "q"], check=True)
                assert (process.wait(EXIT_TIMEOUT_SECONDS), process.stdout.read()) == (0, "")
        finally:
            xvfb.terminate()
