"""Steer toward an enrolled object at a fixed rate, and stop if the result is stale.

Usage: control_loop.py CAMERA CLASS [SECONDS], where SECONDS is the maximum age of a frame that is used for steering.
"""

import sys
import threading
import time

from tclds_rt import Camera, Classifier

PERIOD_SECONDS = 1 / 20

source, target_label = sys.argv[1:3]
max_age_seconds = float(sys.argv[3]) if sys.argv[3:] else 0.5
latest_observation = None


def run_perception():
    """Classify frames on a separate thread, so that neither inference nor a lost camera delays a command."""
    global latest_observation
    for observation in classifier.watch(camera):
        latest_observation = observation


def compute_command(observation):
    if observation is None or observation.result.label != target_label:
        return "stop"
    if camera.is_live and observation.age > max_age_seconds:
        return "stop"
    box = observation.result.box
    return f"turn {(box.left + box.right) / 2 - 0.5:+.2f}"


with Classifier(threads=2) as classifier, Camera(source) as camera:
    perception_thread = threading.Thread(target=run_perception)
    perception_thread.start()
    start_time = time.monotonic()
    try:
        while perception_thread.is_alive():
            print(compute_command(latest_observation), flush=True)
            # Sleep until the next multiple of the period, so that delays do not accumulate.
            time.sleep(PERIOD_SECONDS - (time.monotonic() - start_time) % PERIOD_SECONDS)
    finally:
        print("stop", flush=True)
        camera.close()
        perception_thread.join()
