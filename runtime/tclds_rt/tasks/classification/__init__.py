"""The `classify` task: from a frame to one label, with a confidence."""
