"""Rewrites of the FP32 backbone graph, shared by export, calibration and the assembly of pretrained models.

The names of the tensors that a rewrite creates are stored in bundles, and so affect their checksums.
"""
