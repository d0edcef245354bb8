"""The library leaves its host program's global settings unchanged."""

import subprocess
import sys
from pathlib import Path

HEIC_IMAGE = Path(__file__).parents[1] / "formats/turned-chelsea.heic"
HOST_SCRIPT = """
import logging, os, signal, sys, warnings
import cv2, numpy, PIL.Image, threadpoolctl
PIL.Image.init()
os.environ.pop("ORT_DISABLE_TELEMETRY", None)

def get_host_state():
    handlers = [signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)]
    pools = [pool["num_threads"] for pool in threadpoolctl.threadpool_info()]
    pillow = PIL.Image.MAX_IMAGE_PIXELS, list(PIL.Image.OPEN)
    return dict(os.environ), pillow, handlers, pools, cv2.getNumThreads(), logging.root.handlers[:], sys.path[:]

initial_state = get_host_state()
from tclds_rt import Camera, Classifier
with Classifier(sys.argv[1], backend="cpu") as classifier:
    classifier.enroll("cat", sys.argv[2])
    assert classifier.classify(sys.argv[2]).label == "cat"
assert get_host_state() == initial_state, (get_host_state(), initial_state)
"""


def test_enroll_and_classify_change_no_global_state(tmp_path, default_bundle):
    subprocess.run([sys.executable, "-c", HOST_SCRIPT, tmp_path / "gallery", HEIC_IMAGE], check=True)
