"""Measures the quality of a gallery: cross-validation on its own images, and evaluation on a labeled data set."""
