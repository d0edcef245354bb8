"""Loads image directories, and samples augmented episodes on the training device."""
