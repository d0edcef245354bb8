"""`find --line` on a synthetic video of objects on a conveyor belt."""

import signal
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

import cv2
import numpy as np
import pytest

from tclds_rt import Classifier
from tests.runtime.cli.commands import parse_json_lines, run_cli, start_cli

pytestmark = pytest.mark.slow


class BeltObject(NamedTuple):
    """A sample image, and its position in pixels at a belt offset of 0."""

    sample_name: str
    view: int
    left: int
    top: int


REPOSITORY_ROOT = Path(__file__).parents[3]
FRAME_WIDTH, FRAME_HEIGHT = FRAME_SIZE = (640, 360)
OBJECT_WIDTH, OBJECT_HEIGHT = OBJECT_SIZE = (96, 72)
FRAME_RATE = 5
BELT_OBJECTS = [
    BeltObject("chelsea", 5, -96, 60),
    BeltObject("chelsea", 6, -96, 145),
    BeltObject("coffee", 5, -96, 230),
    BeltObject("rocket", 5, -250, 230),  # Not enrolled.
    BeltObject("coffee", 6, -380, 60),
    BeltObject("chelsea", 7, -520, 200),
]
# The belt stops with the first three objects on the line, moves back and forth slightly, and then runs until empty.
BELT_OFFSETS = [0, *range(118, 368, 50), 368, 368, 368, 360, 374, *range(420, 1000, 60), 1300]
OCCLUDED_OFFSETS = range(660, 730)  # An occluder covers the line while the second cup crosses it.


@pytest.fixture(scope="module")
def work_directory(tmp_path_factory, load_sample_image, default_bundle):
    """A directory with a gallery of cat and cup, belt.avi, and its excerpt short.avi."""
    directory = tmp_path_factory.mktemp("belt")
    belt = load_sample_image("gravel").resize(FRAME_SIZE)

    def render_frame(offset, belt_objects):
        rgb = np.roll(np.asarray(belt), offset, 1)
        for sample_name, view, left, top in belt_objects:
            start, end = np.clip([left + offset, left + offset + OBJECT_WIDTH], 0, FRAME_WIDTH)
            pixels = np.asarray(load_sample_image(sample_name, view).resize(OBJECT_SIZE))
            rgb[top : top + OBJECT_HEIGHT, start:end] = pixels[:, start - left - offset :][:, : end - start]
        return rgb[..., ::-1].copy()

    with Classifier(directory / "gallery", warm_up=False) as classifier:
        for view in (1, 2):
            frame = render_frame(0, [BeltObject("chelsea", view, 100, 50), BeltObject("coffee", view, 400, 200)])
            for label, corner in (("cat", (100, 50)), ("cup", (400, 200))):
                classifier.enroll(label, frame, box=(*corner, *np.add(corner, OBJECT_SIZE)))
    for name, offsets in (("belt", BELT_OFFSETS), ("short", BELT_OFFSETS[3:13])):
        writer = cv2.VideoWriter(
            str(directory / f"{name}.avi"), cv2.VideoWriter_fourcc(*"MJPG"), FRAME_RATE, FRAME_SIZE
        )
        for offset in offsets:
            frame = render_frame(offset, BELT_OBJECTS)
            if offset in OCCLUDED_OFFSETS:
                frame[:150, 220:420] = 90
            writer.write(frame)
        writer.release()
    return directory


def test_line_counts_each_enrolled_object_once(work_directory):
    options = ["--line", "0.5,0,0.5,1", "--json", "--gallery", "gallery", "--save-video", "counted.avi"]
    *records, totals = parse_json_lines(run_cli("find", "belt.avi", *options, cwd=work_directory))
    frames = [record for record in records if "detections" in record]
    events = [record for record in records if "event" in record]
    assert totals == {"source": "belt.avi", "event": "totals", "totals": {"cat": {"right": 3}, "cup": {"right": 2}}}
    assert sorted(event["label"] for event in events[:3]) == ["cat", "cat", "cup"]
    assert [(event["event"], event["label"]) for event in events[3:]] == [("crossed", "cup"), ("crossed", "cat")]
    crossing_ids = {event["id"] for event in events}
    assert len(crossing_ids) == 5
    assert {detection["id"] for frame in frames for detection in frame["detections"]} == crossing_ids
    assert (frames[0]["detections"], frames[-1]["detections"]) == ([], [])
    assert events[3]["frame"] > max(index for index, offset in enumerate(BELT_OFFSETS) if offset in OCCLUDED_OFFSETS)
    assert cv2.VideoCapture(str(work_directory / "counted.avi")).get(cv2.CAP_PROP_FRAME_COUNT) == len(BELT_OFFSETS)


def test_conveyor_example_counts_crossings(work_directory, monkeypatch):
    monkeypatch.setenv("TCLDS_GALLERY", str(work_directory / "gallery"))
    command = [sys.executable, REPOSITORY_ROOT / "examples/conveyor_counter.py", work_directory / "short.avi"]
    *events, totals = subprocess.check_output(command, text=True).splitlines()
    assert sorted(event.split(" ", 1)[1] for event in events) == ["cat right", "cat right", "cup right"]
    assert "'cat': {'right': 2}" in totals


@pytest.mark.parametrize("server", ["http"], indirect=True)
def test_sigint_prints_camera_totals(work_directory, server):
    gallery = work_directory / "gallery"
    with start_cli("find", "--camera", server.url, "--line=0.5,0,0.5,1", "--gallery", gallery) as process:
        process.stdout.readline()
        process.send_signal(signal.SIGINT)
        assert process.stdout.read().endswith("/live totals: nothing\n")
        assert process.wait(30) == 128 + signal.SIGINT


@pytest.mark.parametrize(
    ("arguments", "expected_status", "expected_message"),
    [
        (["belt.avi", "--line", "1,2,3"], 2, "not a line"),
        (["belt.avi", "--line", "0,0,1,1", "--line", "0,1,1,0"], 2, "more than once"),
        ([REPOSITORY_ROOT / "docs/found.jpg", "--track"], 1, "images cannot be tracked"),
        (["--camera", "belt.avi", "--camera", "short.avi", "--save-video", "two.avi"], 2, "one --camera"),
    ],
)
def test_find_rejects_invalid_tracking_arguments(work_directory, arguments, expected_status, expected_message):
    process = run_cli("find", *arguments, "--gallery", "gallery", cwd=work_directory)
    assert process.returncode == expected_status, process.stderr
    assert expected_message in " ".join(process.stderr.replace("│", "").split())
