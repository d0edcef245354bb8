"""Fits the small set of weights that a pretrained model adds to its published backbone."""
