"""A detector with preset results, for tests of how the page shows them."""

import threading

from tclds_rt.images.boxes import Box
from tclds_rt.recognition.task import Predictor, Task
from tclds_rt.tasks.detection.result import Detection, Detections
from tests.runtime.web.browsers import TIMEOUT_SECONDS


class FakeDetector:
    """Returns `objects`, which are (label, confidence, box) tuples. While `may_finish` is clear, `find` blocks."""

    def __init__(self, classifier):
        self._classifier = classifier
        self._get_real_predictor = classifier.get_predictor
        self.objects = []
        self.is_blocked = threading.Event()
        self.may_finish = threading.Event()
        self.may_finish.set()

    def find(self, image):
        if not self.may_finish.is_set():
            self.is_blocked.set()
            self.may_finish.wait(TIMEOUT_SECONDS)
        detections = [Detection(label, confidence, Box(*box)) for label, confidence, box in self.objects]
        return Detections(detections, self._classifier.origin)

    def get_predictor(self, task):
        if task != Task.FIND:
            return self._get_real_predictor(task)
        return Predictor(lambda images: list(map(self.find, images)), empty_result=Detections(), min_frame_size=640)
