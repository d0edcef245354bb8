import json
import os
import subprocess

import cv2
import numpy as np
import pytest
from PIL import Image

from tclds_rt import Camera, TcldsError
from tclds_rt.cli.video_writer import VideoWriter
from tclds_rt.images.directories import IMAGE_SUFFIXES, VIDEO_SUFFIXES, expand_path_argument
from tclds_rt.live.playback import FileProcessor
from tclds_rt.live.stream import StreamProcessor
from tclds_rt.recognition.task import Predictor
from tests.runtime.video.servers import run_with_system_opencv

pytestmark = pytest.mark.slow

TEST_PATTERN_INPUT = "-f lavfi -i testsrc=s=176x144:r=10:d=4"
FRAME_COUNT = 40
VARIABLE_FRAME_RATE = "-vf select='lt(n,10)+not(mod(n,5))' -fps_mode vfr"
MATROSKA_BLOCK_HEADER_BYTES = 4


@pytest.fixture
def run_ffmpeg(tmp_path):
    """A function that writes the file `name`. The input is a test pattern unless `arguments` start with an input."""

    def write_file(name, arguments=""):
        if not arguments.startswith(("-i", "-ss")):
            arguments = f"{TEST_PATTERN_INPUT} {arguments} -pix_fmt yuv420p"
        command = ["ffmpeg", "-v", "error", *arguments.split(), "-threads", "1", name]
        subprocess.run(command, cwd=tmp_path, check=True, stdin=subprocess.DEVNULL)
        return tmp_path / name

    return write_file


def process_path(path):
    """Read `path` as `tclds-rt classify` does, and return the frame results and the error messages that follow."""
    processor = StreamProcessor(Predictor(list, batch_size=4, min_frame_size=32))
    files = expand_path_argument(path, IMAGE_SUFFIXES | VIDEO_SUFFIXES)
    outcomes = list(FileProcessor(processor, threads=1).process_files(files))
    errors = [str(outcome) for outcome in outcomes if isinstance(outcome, TcldsError)]
    return outcomes[: len(outcomes) - len(errors)], errors


def corrupt_packets(path, packet_slice):
    """Overwrite the packets at `packet_slice` of the video at `path` with zeros."""
    probe_output = subprocess.check_output(["ffprobe", "-v", "error", "-show_packets", "-of", "json", path])
    header_size = MATROSKA_BLOCK_HEADER_BYTES if path.suffix == ".mkv" else 0
    content = bytearray(path.read_bytes())
    for packet in json.loads(probe_output)["packets"][packet_slice]:
        start = int(packet["pos"]) + header_size
        size = int(packet["size"])
        content[start : start + size] = bytes(size)
    path.write_bytes(content)


@pytest.mark.parametrize("suffix", ["h264", "MTS", "wmv", "flv", "3gp", "gif", "webp", "apng"])
def test_video_in_directory_yields_every_frame(run_ffmpeg, suffix, caplog):
    results, errors = process_path(run_ffmpeg(f"clip.{suffix}").parent)
    assert [result.frame_number for result in results] == list(range(FRAME_COUNT))
    assert (errors, caplog.text) == ([], "")
    assert np.diff([result.timestamp for result in results]).min() > 0


def test_single_frame_gif_is_an_image(tmp_path):
    Image.new("RGB", (8, 8)).save(tmp_path / "still.gif")
    results, _ = process_path(tmp_path)
    assert [result.frame_number for result in results] == [None]


@pytest.mark.parametrize("suffix", ["mp4", "mkv", "avi"])
@pytest.mark.parametrize("frame_index", [12, FRAME_COUNT - 1])
def test_corrupt_frame_is_skipped_with_warning(run_ffmpeg, suffix, frame_index, caplog):
    path = run_ffmpeg(f"clip.{suffix}")
    corrupt_packets(path, slice(frame_index, frame_index + 1))
    results, errors = process_path(path)
    assert (len(results), errors) == (FRAME_COUNT - 1, [])
    assert "1 corrupt frame" in caplog.text


@pytest.mark.parametrize("suffix", ["mp4", "mkv", "avi", "wmv", "flv", "MTS", "gif"])
def test_truncation_is_reported_after_decodable_frames(run_ffmpeg, suffix):
    path = run_ffmpeg(f"clip.{suffix}", "-movflags +faststart" if suffix == "mp4" else "")
    os.truncate(path, path.stat().st_size * 3 // 4 | 1)
    results, (error,) = process_path(path)
    assert 0 < len(results) < FRAME_COUNT
    assert f"{path}: " in error
    assert "truncated" in error
    with Camera(path) as camera, pytest.raises(TcldsError, match="truncated"):
        list(camera)


@pytest.mark.parametrize("suffix", ["mp4", "avi"])
def test_zeroed_second_half_is_reported_as_truncation(run_ffmpeg, suffix):
    path = run_ffmpeg(f"clip.{suffix}")
    corrupt_packets(path, slice(FRAME_COUNT // 2, None))
    _, errors = process_path(path)
    assert "truncated" in errors[0]


def test_missing_mp4_index_is_reported_as_truncation(run_ffmpeg):
    path = run_ffmpeg("clip.mp4")
    os.truncate(path, 3000)
    _, errors = process_path(path)
    assert "truncated" in errors[0]


@pytest.mark.parametrize(
    ("name", "arguments"),
    [
        ("trimmed.mp4", "-ss 1.5 -i clip.mp4 -c copy"),
        ("long audio.mkv", "-f lavfi -i sine=d=8"),
        ("variable.avi", VARIABLE_FRAME_RATE),
    ],
)
def test_overstated_frame_count_is_not_an_error(run_ffmpeg, caplog, name, arguments):
    run_ffmpeg("clip.mp4")
    _, errors = process_path(run_ffmpeg(name, arguments))
    assert (errors, caplog.text) == ([], "")


@pytest.mark.parametrize("angle", [90, 180, 270])
def test_rotation_tag_is_applied_with_pip_and_system_opencv(run_ffmpeg, angle, tmp_path):
    run_ffmpeg("clip.mp4", "-frames:v 2")
    path = run_ffmpeg("rotated.mp4", f"-i clip.mp4 -c copy -metadata:s:v rotate={angle}")
    expected = cv2.imread(str(run_ffmpeg("upright.png", "-i rotated.mp4 -frames:v 1"))).astype(int)
    program = f"import numpy, tclds_rt; numpy.save('system', tclds_rt.Camera({str(path)!r}).read().frame)"
    run_with_system_opencv(program, cwd=tmp_path, check=True)
    with Camera(path) as camera:
        for frame in (camera.read().frame, np.load(tmp_path / "system.npy")):
            assert np.abs(frame - expected).mean() < 5


@pytest.mark.parametrize("name", [os.fsdecode(b"o\xe9.avi"), "copy.mp4"], ids=["non-UTF-8", "ASCII"])
def test_copy_of_variable_frame_rate_video_preserves_duration(run_ffmpeg, tmp_path, name):
    with Camera(run_ffmpeg("variable.mkv", VARIABLE_FRAME_RATE)) as camera:
        writer = VideoWriter(tmp_path / name, camera.frame_rate, is_live=False)
        for frame, _, timestamp in camera:
            writer.write_frame(frame, timestamp)
    writer.close()
    results, _ = process_path(tmp_path / name)
    assert results[-1].timestamp == pytest.approx(3.5, abs=0.1)
