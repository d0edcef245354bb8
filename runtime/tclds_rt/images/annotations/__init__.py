"""Reads and writes detection data sets: YOLO, Pascal VOC, COCO and LabelMe."""
