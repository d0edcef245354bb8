"""TCDSNet in PyTorch: backbones, the head, training and evaluation."""
