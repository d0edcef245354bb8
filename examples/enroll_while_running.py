"""Type a class name to enroll the current frame, while classification continues.

Usage: enroll_while_running.py CAMERA
"""

import sys
import threading

from tclds_rt import Camera, Classifier


def enroll_typed_names():
    for line in sys.stdin:
        if (name := line.strip()) and latest_observation:
            classifier.enroll(name, latest_observation.frame)


latest_observation = None
with Classifier() as classifier, Camera(sys.argv[1]) as camera:
    if not classifier.classes:
        input("Show the camera an empty scene, and press Enter")
        classifier.enroll("empty scene", camera.read().frame)
    threading.Thread(target=enroll_typed_names, daemon=True).start()
    for observation in classifier.watch(camera):
        previous_observation = latest_observation
        latest_observation = observation
        if previous_observation is None or observation.result.label != previous_observation.result.label:
            print(observation.result, flush=True)
