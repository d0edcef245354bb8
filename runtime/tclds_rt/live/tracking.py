"""Assigns persistent ids to the detections of one source, and counts their crossings of a line."""

import itertools
from collections import Counter
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from tclds_rt.images.boxes import FULL_FRAME_BOX, Box
from tclds_rt.live.flow import FlowEstimator
from tclds_rt.live.frame_rate import FrameRateMonitor
from tclds_rt.live.lines import Line, parse_line
from tclds_rt.live.motion import compute_densities
from tclds_rt.live.passages import MAX_EXTRAPOLATED_FRAMES, View
from tclds_rt.live.tracked_object import TrackedObject
from tclds_rt.live.tracks import Crossing, Track, Tracks, import_tracking_dependency
from tclds_rt.tasks.detection.result import Detections

_MIN_MATCH_DENSITY = 0.02  # A box with a lower density starts a new track.
_LABEL_MISMATCH_FACTOR = 0.03  # Scales the density if the detection's label differs from the object's.
_MISSED_FRAME_FACTOR = 0.3  # Scales the density if the object was missed in the previous frame.
_MAX_UNEXPLAINED_FRACTION = 0.25  # Of a frame's boxes. Above it, the flow is checked, which is costly.


class Tracker:
    """Tracks the objects of one source, and reports their crossings of `line` if there is one.

    Warnings name the source as `source_name`.
    """

    def __init__(self, line: Iterable[Any] | None = None, source_name: str = "the camera") -> None:
        self._solve_assignment = import_tracking_dependency("scipy.optimize").linear_sum_assignment
        self.line = None if line is None else parse_line(line)
        self._rate_monitor = FrameRateMonitor(source_name)
        self._track_ids = itertools.count(1)
        self._timestamp = 0.0
        self._continuous_frame_count = 0
        """The number of frames since the start of the stream, or since its last outage."""
        self._objects: list[TrackedObject] = []
        self._flow = FlowEstimator()
        self._previous_detections = Detections()
        self._tracks: list[Track] = []
        self._totals: Mapping[str, Mapping[str, int]] = {}

    def update(
        self, detections: Detections, timestamp: float, width: int, height: int, roi: Box = FULL_FRAME_BOX
    ) -> Tracks:
        """Return the tracks for the `detections` of the next frame, of `width` x `height`, at `timestamp` in seconds.

        Passing the previous `detections` object again means that the scene has not changed. `roi` is the normalized
        part of the frame that was searched.
        """
        line = self.line and self.line.to_pixels(width, height)
        view = line and View(line, width, height, roi)
        elapsed_seconds = timestamp - self._timestamp if self._continuous_frame_count else 0
        self._timestamp = timestamp
        is_outage = self._continuous_frame_count and self._rate_monitor.add_interval(elapsed_seconds)
        if detections is self._previous_detections:
            for tracked in self._objects:
                tracked.repeat_frame(timestamp)
        else:
            if is_outage:
                self._end_tracks()
            visible_objects = self._update_objects(detections, elapsed_seconds)
            self._previous_detections = detections
            self._tracks = list(map(TrackedObject.add_detection, visible_objects, detections))
            self._assess_motion(visible_objects, elapsed_seconds, roi)
            if view:
                for tracked in visible_objects:
                    tracked.counter.add_position(tracked.trajectory, view)
        self._continuous_frame_count += 1
        crossings = self._count_crossings(view) if view else []
        normalized_line = line and Line(line.x1 / width, line.y1 / height, line.x2 / width, line.y2 / height)
        tracks = sorted(self._tracks, key=lambda track: -track.confidence)
        return Tracks(tracks, detections.origin, normalized_line, crossings, self._totals)

    def _end_tracks(self) -> None:
        if self.line and self._objects:
            self._rate_monitor.warn_of_outage()
        self._objects = []
        self._continuous_frame_count = 0

    def _update_objects(self, detections: Detections, elapsed_seconds: float) -> list[TrackedObject]:
        """Extend, start and end tracks, and return the object of each of `detections`."""
        boxes = np.reshape([detection.box for detection in detections], (-1, 4))
        self._flow.add_frame(self._previous_detections, detections, elapsed_seconds)
        matches = self._match_detections(detections, boxes)
        if self._is_flow_in_doubt(matches, boxes) and (flow := self._flow.correct_by_vote()) is not None:
            for tracked in self._objects:
                tracked.trajectory.discard_velocity_unlike(flow)
            matches = self._match_detections(detections, boxes)
        self._revert_false_jumps(matches, boxes)
        if detections.origin != self._previous_detections.origin:  # A class may have been renamed or removed.
            for tracked in self._objects:
                tracked.label_votes = {}
                if tracked.before_jump:
                    tracked.before_jump.label_votes = {}
        entry_seconds = elapsed_seconds * min(self._continuous_frame_count, MAX_EXTRAPOLATED_FRAMES)
        visible_objects = []
        for index, box in enumerate(boxes):
            if index in matches:
                matches[index].move_to(detections[index].label, box, self._timestamp, self._flow.velocity)
                visible_objects.append(matches[index])
            else:
                visible_objects.append(TrackedObject(next(self._track_ids), box, self._timestamp, entry_seconds))
        missed_objects = [tracked for tracked in self._objects if tracked not in visible_objects]
        for tracked in missed_objects:
            tracked.add_miss(elapsed_seconds)
        self._objects = visible_objects + [tracked for tracked in missed_objects if not tracked.has_ended]
        return visible_objects

    def _assess_motion(self, visible_objects: list[TrackedObject], elapsed_seconds: float, roi: Box) -> None:
        """Update the flow from `visible_objects`, and warn if they move too far within `roi` in `elapsed_seconds`."""
        predicted = [
            tracked.trajectory for tracked in visible_objects if tracked.was_predicted and not tracked.before_jump
        ]
        velocities = [trajectory.velocity for trajectory in predicted if trajectory.is_moving]
        self._flow.add_velocities(velocities, elapsed_seconds)
        roi_size = np.subtract(roi[2:], roi[:2])
        steps = [(abs(velocity) / roi_size).max() * elapsed_seconds for velocity in velocities]
        self._rate_monitor.add_associations(len(visible_objects), len(predicted), steps)

    def _is_flow_in_doubt(self, matches: dict[int, TrackedObject], boxes: np.ndarray) -> bool:
        """Return whether many of `boxes` are new or are jumps in `matches`. Before the flow is known, one is enough."""
        flow = self._flow.velocity
        unexplained_count = sum(
            index not in matches or matches[index].trajectory.is_jump(box, self._timestamp, flow)
            for index, box in enumerate(boxes)
        )
        return unexplained_count > (0 if flow is None else _MAX_UNEXPLAINED_FRACTION * len(boxes))

    def _revert_false_jumps(self, matches: dict[int, TrackedObject], boxes: np.ndarray) -> None:
        """Restore each object that one of `boxes` shows where it would be without its jump, and update `matches`."""
        timestamp = self._timestamp
        for object_index, tracked in enumerate(self._objects):
            if not (original := tracked.before_jump):
                continue
            own_index = next((index for index, match in matches.items() if match is tracked), None)
            if own_index is not None and tracked.is_in_steady_motion(boxes[own_index], timestamp):
                continue
            for index, box in enumerate(boxes):
                is_free = index not in matches or matches[index].trajectory.is_jump(box, timestamp, self._flow.velocity)
                if is_free and not original.trajectory.is_jump(box, timestamp, self._flow.velocity):
                    if own_index is not None:
                        del matches[own_index]
                    matches[index] = original
                    self._objects[object_index] = original
                    break

    def _match_detections(self, detections: Detections, boxes: np.ndarray) -> dict[int, TrackedObject]:
        """Return the existing objects that match `detections`, keyed by detection index."""
        objects = self._objects
        if not (detections and objects):
            return {}
        densities = compute_densities(
            [tracked.trajectory for tracked in objects], self._flow.velocity, boxes, self._timestamp
        )
        densities *= [
            [1 if tracked.label == detection.label else _LABEL_MISMATCH_FACTOR for detection in detections]
            for tracked in objects
        ]
        densities *= [[_MISSED_FRAME_FACTOR if tracked.consecutive_miss_count else 1] for tracked in objects]
        for row, column in np.argwhere(densities > _MIN_MATCH_DENSITY):
            if not objects[row].can_match(
                detections[column].label, boxes[column], self._timestamp, self._flow.velocity
            ):
                densities[row, column] = 0
        log_ratios = np.log(np.maximum(densities / _MIN_MATCH_DENSITY, 1))
        pairs = zip(*self._solve_assignment(log_ratios, maximize=True), strict=True)
        return {column: objects[row] for row, column in pairs if log_ratios[row, column]}

    def _count_crossings(self, view: View) -> list[Crossing]:
        """Return the new crossings in `view` by the confirmed objects, and update the totals."""
        crossings = []
        for tracked in self._objects:
            if tracked.is_confirmed:
                trajectory = tracked.trajectory
                if 0 < trajectory.missed_frame_count <= MAX_EXTRAPOLATED_FRAMES:
                    tracked.counter.add_exit(trajectory, self._timestamp - trajectory.timestamp, view)
                directions = tracked.counter.pending_directions
                crossings += [Crossing(tracked.track_id, tracked.label, direction) for direction in directions]
                directions.clear()
        for crossing in crossings:  # Copy the totals, so that earlier results keep theirs.
            counts = Counter(self._totals.get(crossing.label)) + Counter([crossing.direction])
            self._totals = {**self._totals, crossing.label: dict(counts)}
        return crossings
