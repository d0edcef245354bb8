"""Adapts a pretrained model to a domain, and validates it with the runtime's own inference code."""
