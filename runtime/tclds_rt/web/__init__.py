"""The page and the JSON API of `tclds-rt serve`. They require the `web` extra."""

from tclds_rt.errors import TcldsError

try:
    import fastapi  # noqa: F401
    import python_multipart  # noqa: F401
    import uvicorn  # noqa: F401
except ImportError as error:
    raise TcldsError(f'serve requires the web extra ({error}): run pip install ".[cpu,web]"') from error
