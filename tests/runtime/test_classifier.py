"""`Classifier` as a host program calls it."""

import time
from unittest.mock import Mock

import numpy as np
import pytest

from tclds_rt import Classifier, TcldsError
from tclds_rt.backends.onnx_runtime.sessions import ort


def test_classify_boxes_equals_classifying_crops(classifier, compose_frame):
    frame = compose_frame("cat", "rocket", "cup")
    results = classifier.classify_boxes(frame, np.array([[0, 0, 320, 240], [320, -9, 640, 250], [640, 0, 999, 240]]))
    assert [result.label for result in results] == ["cat", None, "cup"]
    assert results[2] == classifier.classify(frame[:, 640:]) == classifier.classify_boxes(frame, [(2 / 3, 0, 1, 1)])[0]
    assert results[2].box.left >= 2 / 3
    assert (results[2].heat_map(90, 30)[:, :60].max(), results[2].heat_map(90, 30).max()) == (0, 1)
    assert classifier.classify_boxes(frame, []) == []


def test_enrolling_box_equals_enrolling_crop(classifier, compose_frame):
    assert classifier.enroll("rocket", compose_frame("cat", "rocket"), box=(320, 0, 640, 240)) == 1
    assert classifier.enroll("rocket", compose_frame("rocket")) == 0


@pytest.mark.parametrize("box", [(9, 9, 5, 5), (1, 2, 3), (0, 0, np.nan, 9), (400, 0, 500, 9), "left", None])
def test_invalid_box_raises(classifier, compose_frame, box):
    with pytest.raises(TcldsError, match="box"):
        classifier.classify_boxes(compose_frame("cat"), [box])


def test_predictor_matches_task_method(classifier, compose_frame):
    frames = [compose_frame("cat"), compose_frame("cup", "rocket")]
    for task in ("classify", "find"):
        predictor = classifier.get_predictor(task)
        assert predictor.predict(frames) == list(map(getattr(classifier, task), frames))
        assert predictor.get_state() == classifier.state(task)
    with pytest.raises(TcldsError, match="'classify' or 'find', not 'segment'"):
        classifier.get_predictor("segment")


def test_idle_classifier_runs_no_graph_and_no_spinning_threads(gallery, compose_frame, monkeypatch):
    sessions = []
    executed_sessions = []

    class RecordingSession(ort.InferenceSession):
        def __init__(self, *arguments, **options):
            super().__init__(*arguments, **options)
            sessions.append(self)

        def run(self, *arguments, **options):
            executed_sessions.append(self)
            return super().run(*arguments, **options)

    monkeypatch.setattr(ort, "InferenceSession", RecordingSession)
    for name in ("inv", "solve"):  # The BLAS threads of numpy would spin after either call.
        monkeypatch.setattr(np.linalg, name, Mock(side_effect=AssertionError(f"numpy.linalg.{name} was called")))
    with Classifier(gallery, backend="cpu", threads=2) as classifier:
        classifier.enroll("rocket", compose_frame("rocket"))
        classifier.classify(compose_frame("cat"))
        run_count = len(executed_sessions)
        time.sleep(0.5)
        assert len(executed_sessions) == run_count > 0
    for session in sessions:
        assert session.get_session_options().get_session_config_entry("session.force_spinning_stop") == "1"
