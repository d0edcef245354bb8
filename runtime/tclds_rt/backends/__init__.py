"""Runs a network's graphs on a device, and verifies the outputs. Each inference library has a subpackage."""
