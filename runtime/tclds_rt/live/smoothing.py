"""Temporal smoothing of the labels of a sequence of frames."""

from dataclasses import replace

from tclds_rt.bundle.ranking import CANDIDATE_COUNT
from tclds_rt.tasks.classification.result import Candidate, Result

_RESET_GAP_SECONDS = 2.0
# Limits on a run of consecutive frames that disagree with the stable label, however narrowly.
_MAX_DISAGREEING_FRAMES = 7
_MAX_DISAGREEING_SECONDS = 1.0
_MAX_FRAME_EVIDENCE = 1
# No margin separates an empty view from an unknown object. With this evidence, three frames switch between them.
_EMPTY_CHANGE_EVIDENCE = 0.4
_EPSILON = 1e-12


class Smoother:
    """Keeps a label, or `empty`, until the accumulated evidence against it exceeds the maximum of a single frame.

    A clear change therefore takes two frames, one outlier frame changes nothing, and a near tie does not flicker.
    """

    def __init__(self) -> None:
        self._stable_result: Result | None = None
        self._opposing_evidence = 0.0
        self._disagreeing_frame_count = 0
        self._agreement_timestamp = 0.0
        self._previous_timestamp = 0.0
        self._state: object = None

    def update(self, result: Result, timestamp: float, state: object = None) -> Result:
        """Return `result` with the stable label. Only a first disagreeing frame also gets the previous confidence.

        A change to the gallery or to `state`, or a gap before `timestamp` (in seconds), resets the smoother.
        """
        stable = self._stable_result
        if stable and (
            state != self._state
            or stable._class_names is not result._class_names
            or abs(timestamp - self._previous_timestamp) >= _RESET_GAP_SECONDS
        ):
            stable = None
        self._state = state
        self._previous_timestamp = timestamp
        self._opposing_evidence = max(0, self._opposing_evidence - _compute_evidence(result, stable)) if stable else 0
        if stable and (stable.label, stable.empty) != (result.label, result.empty):
            self._disagreeing_frame_count += 1
            if self._opposing_evidence <= _MAX_FRAME_EVIDENCE:
                if self._disagreeing_frame_count == 1:
                    return replace(stable, _attribution=result._attribution)
                if (
                    self._disagreeing_frame_count <= _MAX_DISAGREEING_FRAMES
                    and timestamp - self._agreement_timestamp < _MAX_DISAGREEING_SECONDS
                ):
                    return _apply_stable_label(result, stable)
            self._opposing_evidence = 0
        self._stable_result = result
        self._disagreeing_frame_count = 0
        self._agreement_timestamp = timestamp
        return result


def _apply_stable_label(result: Result, stable: Result) -> Result:
    """Return `result` with the label of `stable` as its first candidate, at the probability that `result` gives it."""
    if (label := stable.label) is None:
        return replace(result, label=None, empty=stable.empty)
    target = next((candidate for candidate in result.candidates if candidate.label == label), Candidate(label, 0.0))
    candidates = (target, *(candidate for candidate in result.candidates if candidate is not target))[:CANDIDATE_COUNT]
    return replace(result, label=label, empty=False, confidence=target.probability, candidates=candidates)


def _compute_evidence(result: Result, stable: Result) -> float:
    """Return how strongly `result` supports the label of `stable`, from -1 to 1."""
    if (label := stable.label) is None:
        if result.label is None and result.empty != stable.empty:
            return -_EMPTY_CHANGE_EVIDENCE
        return -min(result._margin, _MAX_FRAME_EVIDENCE)
    probabilities = {candidate.label: candidate.probability for candidate in result.candidates}
    target_probability = probabilities.pop(label, 0)
    other_probability = max(probabilities.values(), default=0)
    class_margin = (target_probability - other_probability) / (target_probability + other_probability + _EPSILON)
    return min(result._margin, class_margin)
