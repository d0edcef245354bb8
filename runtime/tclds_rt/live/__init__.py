"""Results over time: streams, files, smoothing, tracking and recording. It takes functions, never the `Classifier`."""
