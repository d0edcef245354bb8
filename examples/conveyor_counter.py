"""Count the enrolled items that cross the middle of the frame, until Ctrl-C.

Usage: conveyor_counter.py CAMERA
"""

import sys
from contextlib import suppress

from tclds_rt import Classifier

totals = {}
with Classifier() as classifier, suppress(KeyboardInterrupt):
    for observation in classifier.track(sys.argv[1], line=(0.5, 0, 0.5, 1)):
        for crossing in observation.result.crossings:  # One per item. A sorter would set its gate here.
            print(f"{observation.timestamp:.2f} {crossing.label} {crossing.direction}", flush=True)
        totals = observation.result.totals
print(totals)
