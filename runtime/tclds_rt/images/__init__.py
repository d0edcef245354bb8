"""Image input: decoding, bit depth, resizing, boxes, views, directories and data sets."""
