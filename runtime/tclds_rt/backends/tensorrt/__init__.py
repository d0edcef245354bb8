"""Builds, stores and runs engines with TensorRT 10.3 to 11.x and TensorRT-RTX."""
