"""Video input: cameras, streams and files, and keyframe selection for enrollment."""
