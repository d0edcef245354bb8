"""python -m export.templates [NAME...]: writes the shipped ranking graph and the pretrained models' templates."""

import sys

from export.bundling import export_bundle
from export.detector import export_detector
from export.head_graphs import trace_ranking_graph
from tclds_rt.bundle.catalogue import MODELS_BY_NAME
from tclds_rt.bundle.ranking import RANKING_GRAPH
from training.checkpoint import get_checkpoint_path, load_checkpoint
from training.finding.model import DetectorNet

if __name__ == "__main__":
    RANKING_GRAPH.write_bytes(trace_ranking_graph().SerializeToString())
    for name in sys.argv[1:] or MODELS_BY_NAME:
        pretrained = MODELS_BY_NAME[name]
        model = load_checkpoint(get_checkpoint_path(pretrained))
        export_bundle(model, pretrained.template_directory, "datacenter", template_only=True)
        if not pretrained.detector_source:
            export_detector(DetectorNet(pretrained))
