"""Compares variants of the paper's method by successive halving within a time budget."""
