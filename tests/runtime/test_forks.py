"""A program that forks after it has opened a classifier."""

import subprocess
import sys

import pytest

from tests.runtime.backends.cases import CPU_ENGINES

FORKING_SCRIPT = """
import faulthandler, os, sys, threading
from tclds_rt import Classifier, TcldsError
from tclds_rt.backends.openvino import backbone
gallery, cat, engine = sys.argv[1:]
backbone.has_avx512_vnni = lambda: engine == "OpenVINO"
classifier = Classifier(gallery, backend="cpu", threads=2)
stop = threading.Event()

def classify_and_write():
    while not stop.wait(0.01):
        classifier.classify(cat)
        classifier.rename("cup", "cup")

(worker := threading.Thread(target=classify_and_write, daemon=True)).start()
for child_action in ("close", "delete", "reopen"):
    stop.wait(0.05)
    if (child := os.fork()) == 0:
        faulthandler.dump_traceback_later(60, exit=True)
        for call in (lambda: classifier.classify(cat), lambda: classifier.classes, lambda: classifier.enroll("x", cat)):
            try:
                print(call())
            except TcldsError as error:
                print("open a new classifier" in str(error))
        if child_action == "close":
            classifier.close()
        elif child_action == "delete":
            classifier = None
        else:
            child_classifier = Classifier(gallery, backend="cpu", threads=2)
            child_classifier.rename("cat", "cat")
            print(child_classifier.classify(cat).label == "cat")
        sys.exit()
    if child_action == "reopen":
        stop.set()
    print(os.waitpid(child, 0)[1] == 0, flush=True)
worker.join()
print(classifier.classify(cat).label == "cat")
"""


@pytest.mark.parametrize("engine", CPU_ENGINES)
def test_forked_child_raises_without_hanging(gallery, sample_directory, engine):
    command = [sys.executable, "-c", FORKING_SCRIPT, gallery, sample_directory / "cat.jpg", engine]
    assert subprocess.check_output(command, text=True, timeout=300).split() == ["True"] * 14
