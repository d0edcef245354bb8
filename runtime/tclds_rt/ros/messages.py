"""Creates the messages that the node publishes."""

import array
import json

import numpy as np
from sensor_msgs.msg import Image
from std_msgs.msg import Header, String
from vision_msgs.msg import Classification, Detection2D, Detection2DArray, ObjectHypothesis, ObjectHypothesisWithPose

from tclds_rt.drawing import draw_overlay
from tclds_rt.images.frames import Frame, Pixels
from tclds_rt.live.tracks import Crossing, Track
from tclds_rt.tasks.classification.result import Result
from tclds_rt.tasks.detection.result import Detections


def create_classification_message(header: Header, result: Result | None) -> Classification:
    """Return the candidates of `result` under `header`. An unknown result has none, so none is mistaken for a label."""
    candidates = result.candidates if result and result.label is not None else ()
    hypotheses = [ObjectHypothesis(class_id=candidate.label, score=candidate.probability) for candidate in candidates]
    return Classification(header=header, results=hypotheses)


def create_verdict_message(header: Header, result: Result | None) -> Classification:
    """Return whether `result` is an enrolled class, an unknown object or an empty view, for a reject gate.

    If `result` is None, because the gallery is empty, the message has only its `header`.
    """
    if result is None:
        return Classification(header=header)
    verdict = "taught" if result.label is not None else "empty" if result.empty else "untaught"
    return Classification(header=header, results=[ObjectHypothesis(class_id=verdict, score=1.0)])


def create_detections_message(header: Header, frame: Frame, detections: Detections | None) -> Detection2DArray:
    """Return `detections` under `header`, with boxes in pixels of the full `frame`."""
    height, width = frame.pixels.shape[:2]
    messages = []
    for detection in detections or ():
        hypothesis = ObjectHypothesis(class_id=detection.label, score=detection.confidence)
        track_id = str(detection.id) if isinstance(detection, Track) else ""
        message = Detection2D(header=header, results=[ObjectHypothesisWithPose(hypothesis=hypothesis)], id=track_id)
        left, top, right, bottom = detection.box
        message.bbox.center.position.x = (left + right) / 2 * width
        message.bbox.center.position.y = (top + bottom) / 2 * height
        message.bbox.size_x = float(right - left) * width
        message.bbox.size_y = float(bottom - top) * height
        messages.append(message)
    return Detection2DArray(header=header, detections=messages)


def create_crossing_message(header: Header, crossing: Crossing) -> String:
    """Return `crossing` as JSON, with the stamp and the frame id of `header`."""
    stamp = {"sec": header.stamp.sec, "nanosec": header.stamp.nanosec}
    return String(data=json.dumps({**crossing.as_dict(), "stamp": stamp, "frame_id": header.frame_id}))


def create_overlay_message(header: Header, frame: Frame, result: Result | Detections | None) -> Image:
    """Return `frame` under `header`, with `result` drawn on it.

    Without a result, the plain frame is still published, so that the user can aim the camera to enroll a first class.
    """
    rgb = frame.to_rgb()
    return create_image_message(header, rgb if result is None else np.asarray(draw_overlay(rgb, result)))


def create_image_message(header: Header, rgb: Pixels) -> Image:
    """Return `rgb`, of shape (height, width, 3), as an rgb8 image under `header`."""
    height, width = rgb.shape[:2]
    data = array.array("B")  # rclpy validates any other sequence type byte by byte, in Python.
    data.frombytes(np.ascontiguousarray(rgb).data)
    return Image(header=header, height=height, width=width, encoding="rgb8", step=3 * width, data=data)
