"""Limits on input size, as documented in docs/library.md. Larger input is rejected."""

MAX_PIXELS = 300_000_000
MAX_CLASSES = 16_384  # Each background image counts as one class.
MAX_IMAGES_PER_CLASS = 2_000
MAX_NAME_LENGTH = 200  # Characters in a class name.
MAX_DETECTION_CLASSES = 2_048
