"""The detector in PyTorch: patch descriptors, and the steps from them to labeled boxes. See docs/research/method.md."""
