import importlib.util

# scripts/check-triton runs the `live` directory, in an environment that has the server.
collect_ignore = [] if importlib.util.find_spec("pytriton") else ["live"]
