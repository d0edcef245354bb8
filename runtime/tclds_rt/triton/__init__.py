"""The models of a Triton Inference Server repository, which take images and return the command line's JSON."""
