"""Model bundles: manifests, reading and writing, the registry of pretrained models, and graph rewrites."""
