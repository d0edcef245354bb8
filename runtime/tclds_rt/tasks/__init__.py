"""One package for each task, and the engine that runs them against a gallery."""
