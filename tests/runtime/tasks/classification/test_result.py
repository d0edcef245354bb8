import numpy as np
import pytest

from tclds_rt.backends.base import Scores
from tclds_rt.backends.head_graphs import rank_scores
from tclds_rt.recognition.task import DEFAULT_THRESHOLD
from tclds_rt.tasks.classification.prediction import read_prediction
from tclds_rt.tasks.classification.result import build_result

CERTAIN_COEFFICIENTS = [[0, 30], [0, 30]]


def create_prediction(probabilities, feature=0.0, coefficients=CERTAIN_COEFFICIENTS, class_count=2):
    """Columns beyond `class_count` are background images."""
    scores = Scores(np.float32([probabilities]), np.float32([[feature]]), region_match=np.float32([[0]]))
    outputs = rank_scores(scores, coefficients, np.arange(len(probabilities)) < class_count)
    return read_prediction(outputs[0].tolist(), class_count, None)


def create_result(probabilities, threshold=DEFAULT_THRESHOLD, empty=False):
    return build_result(create_prediction(probabilities)._replace(is_empty=empty), "AB", threshold, None)


@pytest.mark.parametrize(
    ("probabilities", "label"),
    [([0.30, 0.25, 0.45], None), ([0.30, 0.25, 0.22, 0.23], None), ([0.45, 0.25, 0.30], "A"), ([0.30, 0.25], "A")],
)
def test_label_requires_higher_probability_than_background(probabilities, label):
    assert create_result(probabilities, threshold=0.2).label == label


@pytest.mark.parametrize(
    ("probabilities", "label"), [([0.49, 0.48], None), ([0.51, 0.01], "A"), ([0.2, 0.7, 0.1], "B")]
)
def test_default_threshold_is_one_half(probabilities, label):
    assert create_result(probabilities).label == label


def test_labeled_result_is_never_empty():
    assert [create_result([probability, 0], empty=True).empty for probability in (0.1, 0.9)] == [True, False]


def test_unknown_object_nearest_to_background_is_not_empty():
    predictions = [create_prediction([0.1, 0.9], feature, [[1, 0], [0, 8]], class_count=1) for feature in (6, -6)]
    assert [prediction.is_empty for prediction in predictions] == [True, False]


@pytest.mark.parametrize("feature", [3, -30, -500])
@pytest.mark.parametrize("class_count", [1, 3, 40])
def test_candidates_are_top_classes_at_any_confidence(feature, class_count):
    probabilities = np.random.default_rng(class_count).dirichlet(np.ones(class_count + 2))
    indices, calibrated = zip(*create_prediction(probabilities, feature, [[1, 0]], class_count).candidates, strict=True)
    assert list(indices) == np.argsort(-probabilities[:class_count])[:5].tolist()
    scale = min(1, 1 / (1 + np.exp(-feature)) / probabilities.max())
    np.testing.assert_allclose(calibrated, scale * probabilities[list(indices)], rtol=1e-4, atol=1e-30)
