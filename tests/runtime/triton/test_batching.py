"""The adapter between Triton and the classifier. The tests in `live/` use a real server."""

import json

import cv2
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tclds_rt import Detection, TcldsError
from tclds_rt.images.boxes import FULL_FRAME_BOX
from tclds_rt.recognition.task import Predictor, Task
from tclds_rt.tasks.detection.result import Detections
from tclds_rt.triton.batching import BatchProcessor
from tclds_rt.triton.inputs import Request, RequestError, read_queries
from tclds_rt.triton.settings import parse_classifier_arguments
from tests.runtime.triton.json_results import to_json_object

# Gray levels that make inference and decoding fail.
OVERFLOWING = 254
UNREADABLE = 255


def predict_gray_levels(frames):
    """Return a detection for each of `frames`, labeled with its gray level."""
    values = [frame.pixels.max() for frame in frames]
    if OVERFLOWING in values:
        raise TcldsError("not finite")
    return [Detections([Detection(str(value), 1.0, FULL_FRAME_BOX)]) for value in values]


def create_processor(predict, batch_size):
    return BatchProcessor(Predictor(predict, batch_size=batch_size, min_frame_size=8), decoder_thread_count=2)


def create_request(rows):
    if UNREADABLE in rows:
        return Request("", {"encoded": np.uint8([rows])})
    return Request("", {"rgb": np.uint8(rows)[:, None, None, None].repeat(3, -1)})


@settings(derandomize=True, deadline=None)
@given(st.lists(st.lists(st.integers(249, 255), min_size=1, max_size=3), min_size=1, max_size=9), st.integers(1, 5))
def test_each_request_gets_own_results_or_error(batch, batch_size):
    outcomes = create_processor(predict_gray_levels, batch_size).process_requests(list(map(create_request, batch)))
    for rows, outcome in zip(batch, outcomes, strict=True):
        if max(rows) >= OVERFLOWING:
            assert type(outcome) is (RequestError if UNREADABLE in rows else TcldsError)
        else:
            assert [int(json.loads(text)["detections"][0]["label"]) for text in outcome] == rows


def test_requests_are_batched():
    batch_sizes = []
    processor = create_processor(lambda frames: batch_sizes.append(len(frames)) or predict_gray_levels(frames), 4)
    list(processor.process_requests([create_request([level]) for level in (1, 2, UNREADABLE, 3, 4, 5)]))
    assert batch_sizes == [3, 2]


@pytest.mark.slow
def test_each_input_type_matches_library(classifier, sample_directory, compose_frame):
    path = sample_directory / "cat.jpg"
    frame = compose_frame("cat", "cup")
    box = (320, 0, 640, 240)
    cases = [
        (Request("door", {"encoded": np.fromfile(path, np.uint8)[None]}), classifier.classify(path), "door"),
        (Request("", {"rgb": cv2.cvtColor(frame, cv2.COLOR_BGR2RGB)[None]}), classifier.classify(frame), "rgb"),
        (Request("", {"bgr": frame[None], "box": np.float32([box])}), classifier.classify(frame, box=box), "bgr"),
    ]
    requests, expected_results, sources = zip(*cases, strict=True)
    predictor = Predictor(
        classifier.get_predictor(Task.CLASSIFY).predict, batch_size=2, min_frame_size=classifier.least_side
    )
    outcomes = BatchProcessor(predictor, decoder_thread_count=2).process_requests(list(requests))
    assert [json.loads(text) for (text,) in outcomes] == list(map(to_json_object, expected_results, sources))
    assert (expected_results[0].label, expected_results[2].label) == ("cat", "cup")


def test_request_bytes_and_id_are_not_opened_as_paths(load_sample_image, tmp_path):
    load_sample_image("chelsea").save(path := tmp_path / "cat.jpg")
    with pytest.raises(RequestError, match="not an image"):
        read_queries(Request(str(path), {"encoded": np.frombuffer(bytes(path), np.uint8)[None]}), 224)


def parse_instance(kind, **parameters):
    config = {"parameters": {key: {"string_value": value} for key, value in parameters.items()}}
    instance = {"model_repository": "models/find", "model_version": "1", "model_instance_device_id": "3"}
    return parse_classifier_arguments({"model_config": json.dumps(config), "model_instance_kind": kind, **instance})


def test_instance_uses_device_assigned_by_triton():
    assert parse_instance("GPU", gallery="").items() >= {"backend": "auto", "device": 3, "gallery": None}.items()
    assert parse_instance("CPU", threads="2").items() >= {"backend": "cpu", "device": 0, "threads": 2}.items()
    assert parse_instance("GPU", backend="tensorrt", EXECUTION_ENV_PATH="env.tar.gz")["backend"] == "tensorrt"


@pytest.mark.parametrize("key", ["threads", "treads"])
def test_invalid_parameter_is_named_in_error(key):
    with pytest.raises(TcldsError, match=f"the parameter {key}:"):
        parse_instance("CPU", **{key: "many"})
