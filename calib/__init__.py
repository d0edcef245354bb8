"""Calibrates a bundle on real images: INT8 scales, FP16 overflow checks and the confidence coefficients."""
