"""Classify each box from an external detector.

Usage: detector_boxes.py IMAGE
This detector thresholds objects on a plain, light background. Replace it with your own.
"""

import sys

import cv2

from tclds_rt import Classifier

MIN_BACKGROUND_LEVEL = 235
MIN_AREA_PIXELS = 1000


def detect_boxes(frame):
    foreground_mask = (frame.min(-1) < MIN_BACKGROUND_LEVEL).astype("uint8")
    for left, top, width, height, area in cv2.connectedComponentsWithStats(foreground_mask)[2][1:].tolist():
        if area > MIN_AREA_PIXELS:
            yield left, top, left + width, top + height


frame = cv2.imread(sys.argv[1])
boxes = list(detect_boxes(frame))
with Classifier() as classifier:
    for box, result in zip(boxes, classifier.classify_boxes(frame, boxes), strict=True):
        print(box, result)
