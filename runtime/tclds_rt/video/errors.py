"""Errors of cameras and video files. `source_name` never contains a password."""

from tclds_rt.errors import TcldsError


class VideoReadError(TcldsError):
    """The video `source_name` cannot be decoded, or is truncated, for `reason`."""

    def __init__(self, source_name: str, reason: str) -> None:
        super().__init__(f"{source_name}: {reason}")
        self.source_name = source_name
        self.reason = reason


class CameraUnavailableError(TcldsError):
    """The camera `source_name` cannot be opened now, but a retry may succeed. `advice` says what to check."""

    def __init__(self, source_name: str, advice: str) -> None:
        super().__init__(f"{source_name} cannot be opened: {advice}")
        self.source_name = source_name
        self.advice = advice
