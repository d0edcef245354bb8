"""The ranking graph, which is appended to each score graph to compute the calibrated confidence and top candidates.

It is exported from `training/head/ranking.py` and ships with the runtime, so it applies to bundles of any version.
"""

from pathlib import Path

RANKING_GRAPH = Path(__file__).with_name("ranking.onnx")
CANDIDATE_COUNT = 5

# The columns of the graph's output.
CLASS_INDICES = slice(0, CANDIDATE_COUNT)
CLASS_PROBABILITIES = slice(CANDIDATE_COUNT, 2 * CANDIDATE_COUNT)
BACKGROUND_PROBABILITY, MAX_PROBABILITY, EMPTY_PROBABILITY, BEST_REGION_MATCH, REGION_GAIN, RANKING_WIDTH = range(
    2 * CANDIDATE_COUNT, 2 * CANDIDATE_COUNT + 6
)
