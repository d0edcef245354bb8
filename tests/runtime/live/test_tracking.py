"""The tracker, with synthetic detections."""

import pickle
from collections import Counter

import numpy as np
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from tclds_rt import Detection, TcldsError, to_supervision
from tclds_rt.images.boxes import Box
from tclds_rt.live.stream import StreamProcessor
from tclds_rt.live.tracking import Tracker
from tclds_rt.recognition.origin import Origin
from tclds_rt.recognition.task import Predictor
from tclds_rt.tasks.detection.result import Detections
from tests.runtime.live.conveyor_simulation import simulate_conveyor

CENTER_LINE = (0.5, 0, 0.5, 1)
FRAME_SIZE = (640, 480)


def create_detection(x, y=0.5, label="nut"):
    return Detection(label, 0.8, Box(x - 0.05, y - 0.05, x + 0.05, y + 0.05))


def create_frames(*x_positions):
    return [[create_detection(x)] for x in x_positions]


def track_frames(frames, line=CENTER_LINE, period_seconds=0.2):
    tracker = Tracker(line)
    frames = (frame if isinstance(frame, Detections) else Detections(frame) for frame in frames)
    return [tracker.update(frame, index * period_seconds, *FRAME_SIZE) for index, frame in enumerate(frames)]


def list_crossings(results):
    return [(crossing.id, crossing.label, crossing.direction) for result in results for crossing in result.crossings]


@pytest.mark.parametrize(
    ("frame_rate", "speed"), [(2, 0.2), (3, 0.35), (6, 0.5), pytest.param(30, 0.5, marks=pytest.mark.slow)]
)
@pytest.mark.parametrize("has_stops", [False, True])
def test_items_are_counted_once_despite_detection_errors(frame_rate, speed, has_stops):
    for seed in range(3):
        labels, frames = simulate_conveyor(seed, frame_rate, speed, item_count=16, has_stops=has_stops)
        tracker = Tracker(CENTER_LINE)
        results = [tracker.update(detections, timestamp, *FRAME_SIZE) for timestamp, detections in frames]
        assert results[-1].totals == {label: {"right": count} for label, count in Counter(labels).items()}
        assert len({track_id for track_id, *_ in list_crossings(results)}) == len(labels)
        assert results[0].totals == {}


@pytest.mark.slow
@settings(derandomize=True, deadline=None, max_examples=40)
@given(
    seed=st.integers(0, 2**16),
    period_seconds=st.floats(np.log(0.03), np.log(5)).map(np.exp),
    step=st.floats(0.02, 0.12),  # In frame widths per frame.
)
@example(seed=0, period_seconds=0.03, step=0.02)
@example(seed=0, period_seconds=5, step=0.12)
def test_totals_are_exact_at_any_frame_interval(seed, period_seconds, step):
    labels, frames = simulate_conveyor(seed, 1 / period_seconds, step / period_seconds, 8, false_box_probability=0.1)
    tracker = Tracker(CENTER_LINE)
    *_, last_result = (tracker.update(detections, timestamp, *FRAME_SIZE) for timestamp, detections in frames)
    assert last_result.totals == {label: {"right": count} for label, count in Counter(labels).items()}


@pytest.mark.parametrize("period_seconds", [3.5, 5, 8, 600])
def test_item_keeps_id_at_low_frame_rate(period_seconds, caplog):
    frames = [*create_frames(0.1, 0.25, 0.4), [], *create_frames(0.7, 0.85)]
    assert list_crossings(track_frames(frames, period_seconds=period_seconds)) == [(1, "nut", "right")]
    assert not caplog.text


def test_identical_items_are_counted_when_step_exceeds_half_their_spacing():
    start_positions = [-0.05, -0.3, -0.62, -0.85, -1.25, -1.52]
    frames = [
        [create_detection(x) for x in np.add(start_positions, distance) if 0 < x < 1]
        for distance in np.arange(0.4, 2.6, 0.2)
    ]
    assert track_frames(frames, period_seconds=4)[-1].totals == {"nut": {"right": 6}}


@pytest.mark.parametrize("step", [0.5, 0.8, 1.5])
def test_frame_rate_too_low_for_association_is_reported_once(step, caplog):
    tracker = Tracker(CENTER_LINE, source_name="belt.avi")
    for timestamp, detections in simulate_conveyor(0, 1 / 4, step / 4, item_count=80)[1]:
        tracker.update(detections, timestamp, *FRAME_SIZE)
    (message,) = caplog.messages
    assert "belt.avi" in message
    assert "frame rate" in message


def test_outage_ends_tracks_and_is_reported(caplog):
    tracker = Tracker(CENTER_LINE)
    for timestamp, x in [(0, 0.4), (0.2, 0.4), (0.4, 0.4), (60, 0.6), (60.2, 0.6), (60.4, 0.6), (60.6, 0.6)]:
        tracks = tracker.update(Detections([create_detection(x)]), timestamp, *FRAME_SIZE)
    assert (tracks[0].id, tracks.totals) == (2, {})
    assert "not counted" in caplog.text


@pytest.mark.parametrize("period_seconds", [0.1, 0.33, 4])
@pytest.mark.parametrize("frame_count_before", [1, 4])
@pytest.mark.parametrize(
    "x_positions",
    [[[0.6], [0.4]], [[0.6], [0.6], [0.4]], [[], [0.6], [], [0.4]], [[0.6], *[[0.4, 0.6]] * 5], [[0.6], *[[]] * 9]],
)
def test_false_box_across_line_from_missed_item_is_not_counted(x_positions, frame_count_before, period_seconds):
    frames = [list(map(create_detection, positions)) for positions in [[0.4]] * frame_count_before + x_positions]
    results = track_frames(frames, period_seconds=period_seconds)
    assert list_crossings(results) == []
    assert {track.id for tracks in results for track in tracks if track.box.left < 0.4} == {1}


@pytest.mark.parametrize(
    "later_frames", [create_frames(0.6, 0.8), create_frames(0.6, 0.6, 0.6), [Detections([create_detection(0.6)])] * 3]
)
def test_stationary_item_that_moves_across_line_is_counted(later_frames):
    frames = [*create_frames(0.4, 0.4, 0.4), *later_frames]
    assert list_crossings(track_frames(frames, period_seconds=0.33)) == [(1, "nut", "right")]


def create_clipped_frames(x_positions, left=0, right=1):
    """Return frames of an item that is detected while its center is between `left` and `right`, and clipped to them."""
    return [
        [Detection("nut", 0.8, Box(max(x - 0.08, left), 0.4, min(x + 0.08, right), 0.6))] if left < x < right else []
        for x in x_positions
    ]


@pytest.mark.parametrize("step", [0.02, 0.15])
@pytest.mark.parametrize("line_x", [2, 10, 40, 600, 630])
def test_line_near_frame_edge_counts_each_direction_once(line_x, step):
    x_positions = np.arange(-0.21, 1.4, step)
    frames = create_clipped_frames([*x_positions, *x_positions[::-1]])
    results = track_frames(frames, (line_x, 0, line_x, 480))
    assert [direction for *_, direction in list_crossings(results)] == ["right", "left"]


@pytest.mark.parametrize("line_x", [0.26, 0.74])
def test_line_near_roi_edge_counts(line_x):
    tracker = Tracker((line_x, 0, line_x, 1))
    for index, frame in enumerate(create_clipped_frames(np.arange(0.11, 1, 0.04), 0.25, 0.75)):
        tracks = tracker.update(Detections(frame), index / 5, *FRAME_SIZE, Box(0.25, 0, 0.75, 1))
    assert tracks.totals == {"nut": {"right": 1}}


def test_item_that_stops_before_line_near_edge_is_not_counted():
    frames = [*create_clipped_frames([0.6, 0.7, 0.8, *[0.9] * 4]), *[[]] * 5]
    assert list_crossings(track_frames(frames, (630, 0, 630, 480))) == []


def test_line_outside_roi_is_rejected(frame):
    processor = StreamProcessor(Predictor(lambda _: [Detections()]), (0, 0, 0.4, 1), line=CENTER_LINE)
    with pytest.raises(TcldsError, match="outside the region of interest"):
        processor.process_frame(frame, 0)


def test_hysteresis_ignores_jitter_and_counts_return():
    frames = create_frames(0.3, 0.4, *[0.47, 0.53] * 10, 0.6, 0.62, 0.6, 0.55, 0.48, 0.42, 0.36)
    assert list_crossings(track_frames(frames)) == [(1, "nut", "right"), (1, "nut", "left")]


def test_item_occluded_at_line_keeps_id():
    unchanged_empty_frame = Detections()
    frames = [unchanged_empty_frame if 0.35 < x < 0.75 else [create_detection(x)] for x in np.arange(0.1, 1, 0.06)]
    assert list_crossings(track_frames(frames)) == [(1, "nut", "right")]


def test_missed_item_keeps_id_while_scene_is_unchanged():
    frames = [*create_frames(0.3, 0.4, 0.49), *[Detections()] * 500, *create_frames(0.51, 0.6)]
    assert list_crossings(track_frames(frames)) == [(1, "nut", "right")]


def test_stationary_object_keeps_id_beside_moving_objects():
    results = track_frames(
        [create_detection(0.3, 0.1, "sign"), create_detection(x), create_detection(1 - x, 0.8)]
        for x in np.arange(0.05, 1, 0.15)
    )
    assert {tuple(track.id for track in tracks) for tracks in results} == {(1, 2, 3)}


def test_long_frame_gap_ends_tracks():
    assert list_crossings(track_frames(create_frames(0.45, 0.55), period_seconds=60)) == []


def test_intermittent_false_positive_is_not_counted():
    frames = [[create_detection(0.2 + index / 100)] if index % 12 == 0 else [] for index in range(60)]
    assert list_crossings(track_frames(frames, period_seconds=0.05)) == []


def test_label_is_stable_until_gallery_changes():
    frames = [[create_detection(0.2, label=label)] for label in ("nut", "nut", "bolt", "nut")]
    results = track_frames([*frames, Detections([create_detection(0.2, label="renamed")], Origin(gallery="other"))])
    assert [(track.id, track.label) for (track,) in results] == [(1, "nut")] * 4 + [(1, "renamed")]


@pytest.mark.parametrize(
    ("line", "velocity", "expected"),
    [
        ((320, 480, 320, 0), (1, 0), ["right"]),
        (CENTER_LINE, (-1, 0), ["left"]),
        ((0, 0.5, 1, 0.5), (0, 1), ["down"]),
        ((1, 0.4, 0, 0.6), (0, -1), ["up"]),
        ((0.5, 0, 0.5, 0.4), (1, 0), []),
    ],
)
def test_crossing_has_image_direction_and_lies_on_segment(line, velocity, expected):
    frames = [[create_detection(*(0.5 + np.multiply(velocity, step)))] for step in np.arange(-0.32, 0.4, 0.1)]
    assert [direction for *_, direction in list_crossings(track_frames(frames, line))] == expected


@pytest.mark.parametrize(
    "line",
    [(1, 2, 3), (5, 5, 5, 5), (0, 0, 1, "nan"), "line", (700, 0, 700, 480), (1, 0, 1, 1), (600, -90, 700, 10)],
)
def test_invalid_line_is_rejected(line, frame):
    with pytest.raises(TcldsError, match="line"):
        StreamProcessor(Predictor(lambda _: [Detections()]), line=line).process_frame(frame, 0)


def test_tracker_state_is_bounded():
    tracker = Tracker(CENTER_LINE)
    state_sizes = []
    _, frames = simulate_conveyor(0, 5, item_count=400)
    for index, (timestamp, detections) in enumerate(frames):
        tracker.update(detections, timestamp, *FRAME_SIZE)
        if index % 50 == 49:
            state_sizes.append(len(pickle.dumps(tracker)))
    assert len(state_sizes) > 10
    assert max(state_sizes[5:]) < 1.5 * max(state_sizes[:5])


@pytest.fixture
def frame():
    return np.zeros((480, 640, 3), np.uint8)


@pytest.mark.slow
def test_to_supervision_converts_tracks(frame):
    import supervision

    zone = supervision.LineZone(supervision.Point(320, 0), supervision.Point(320, 480))
    for tracks in track_frames([[], *create_frames(0.3, 0.4, 0.5, 0.6, 0.7)]):
        converted = to_supervision(tracks, frame)
        zone.trigger(converted)
    assert (zone.in_count + zone.out_count, converted.tracker_id.tolist(), *converted["class_name"]) == (1, [1], "nut")
    np.testing.assert_allclose(converted.xyxy, [[416, 216, 480, 264]])
    assert supervision.BoxAnnotator().annotate(frame, converted).any()


@pytest.mark.slow
def test_to_supervision_takes_class_ids_from_classes(frame):
    converted = to_supervision([create_detection(0.5)], frame, ["bolt", "nut"])
    assert (converted.tracker_id, converted.class_id.tolist()) == (None, [1])


def test_to_supervision_rejects_unlisted_label(frame):
    with pytest.raises(TcldsError, match="nut"):
        to_supervision([create_detection(0.5)], frame, ["bolt"])
