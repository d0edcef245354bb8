"""Exports a checkpoint as a bundle of ONNX graphs, and builds its TensorRT engines."""
