"""A simulated conveyor belt, as an imperfect detector reports it."""

import numpy as np

from tclds_rt import Detection
from tclds_rt.images.boxes import Box
from tclds_rt.tasks.detection.result import Detections

LABELS = ("nut", "bolt", "washer")
_LANE_CENTERS = (0.4, 0.55)
_ITEM_SIZE = 0.1
_SPACING_RANGE = (1.6, 5)  # In item sizes.
_ERROR_PROBABILITY = 0.05  # Of a miss, and of a wrong label, for each item in each frame.
_CYCLE_SECONDS = 4
_RUNNING_SECONDS_PER_CYCLE = 2.5


def simulate_conveyor(seed, frame_rate, speed=0.4, item_count=24, has_stops=False, false_box_probability=0):
    """Return the labels of `item_count` items, and an iterator of each frame's timestamp and detections.

    The items move right in two lanes at `speed` frame widths per second, with periodic pauses if `has_stops`.
    Frames arrive at irregular intervals, `frame_rate` per second on average. Each has a box at a random position with
    `false_box_probability`.
    """
    rng = np.random.default_rng(seed)
    start_x = -np.cumsum(rng.uniform(*_SPACING_RANGE, (item_count // 2, 2)) * _ITEM_SIZE, 0).ravel()
    center_y = np.tile(_LANE_CENTERS, item_count // 2) + rng.uniform(-0.02, 0.02, item_count)
    labels = rng.choice(LABELS, item_count).tolist()

    def generate_frames():
        timestamp = 0.0
        distance = 0.0
        while distance + start_x.min() < 1.2:
            interval_seconds = rng.uniform(0.7, 1.3) / frame_rate
            timestamp += interval_seconds
            if not (has_stops and timestamp % _CYCLE_SECONDS > _RUNNING_SECONDS_PER_CYCLE):
                distance += speed * interval_seconds
            detections = []
            for index in np.flatnonzero(abs(start_x + distance - 0.5) < 0.5):
                center = [start_x[index] + distance, center_y[index]]
                corners = np.tile(center, 2) + np.array([-1, -1, 1, 1]) * _ITEM_SIZE / 2
                box = Box(*(corners + rng.normal(0, 0.05 * _ITEM_SIZE, 4)).clip(0, 1).tolist())
                if rng.random() < _ERROR_PROBABILITY:
                    continue
                if rng.random() < _ERROR_PROBABILITY:
                    detections.append(Detection(str(rng.choice(LABELS)), 0.6, box))
                else:
                    detections.append(Detection(labels[index], 0.8, box))
            if false_box_probability and rng.random() < false_box_probability:
                corner = rng.uniform(0, 1 - _ITEM_SIZE, 2)
                detections.append(Detection(str(rng.choice(LABELS)), 0.6, Box(*corner, *corner + _ITEM_SIZE)))
            yield timestamp, Detections(detections)

    return labels, generate_frames()
