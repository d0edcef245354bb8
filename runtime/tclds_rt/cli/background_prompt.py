"""Prompts an interactive user for a background image before a class is enrolled from a camera."""

import os
import select
import sys
from collections.abc import Sequence
from contextlib import suppress

from tclds_rt.errors import TcldsError
from tclds_rt.images.boxes import FULL_FRAME_BOX, Box, crop_to_box
from tclds_rt.images.foreground import BackgroundIndex, SceneImage
from tclds_rt.images.frames import Frame
from tclds_rt.terminal import print_message
from tclds_rt.video.cameras import Camera

_PROMPT_TIMEOUT_SECONDS = 20  # A script that was mistaken for an interactive user continues after this time.
_BACKGROUND_HINT = "`tclds-rt enroll --background --camera SOURCE` adds one at any time"


def prompt_for_background(camera: Camera, roi: Box | None, timeout_seconds: float) -> Frame | None:
    """Return the `roi` of an empty view from `camera`, or None if the user declines or is not interactive.

    `timeout_seconds` limits the wait for the frame. On return, the user has put the object back in view.
    """
    if os.name != "posix" or not all(stream.isatty() for stream in (sys.stdin, sys.stdout, sys.stderr)):
        return None
    print_message("The gallery has no background image of the empty view, which separates the object from its context.")
    prompt = "Clear the view and press Enter to capture one, or type n: "
    if not _is_foreground_leader() or _read_reply(prompt, _PROMPT_TIMEOUT_SECONDS) not in ("", "y", "yes"):
        print_message(f"Continuing without a background image. {_BACKGROUND_HINT}")
        return None
    if not (capture := camera.read(timeout_seconds)):
        raise TcldsError(f"{camera.name} delivered no frames, so nothing was enrolled: check the camera")
    background, _ = crop_to_box(Frame(capture.frame, "bgr"), roi or FULL_FRAME_BOX)
    _read_reply("Now put the object in view, and press Enter: ")
    return background


def discard_duplicate_background(background: Frame, object_images: Sequence[Frame]) -> Frame | None:
    """Return `background`, or None if it duplicates one of `object_images` and so would make the object unknown."""
    index = BackgroundIndex([background.to_rgb()])
    if any(index.find_match(SceneImage(image.to_rgb())) for image in object_images):
        print_message(f"The background image matches an image of the object, so it was discarded. {_BACKGROUND_HINT}")
        return None
    return background


def _is_foreground_leader() -> bool:
    """Return whether this process leads the foreground process group, as a typed command does and a script's do not."""
    with suppress(OSError):  # Standard input is not the controlling terminal.
        return os.tcgetpgrp(sys.stdin.fileno()) == os.getpid()
    return True


def _read_reply(prompt: str, timeout_seconds: float | None = None) -> str | None:
    """Print `prompt`, and return the reply in lower case, or None at the end of input or after `timeout_seconds`."""
    print(prompt, end="", file=sys.stderr, flush=True)
    readable, _, _ = select.select([sys.stdin], [], [], timeout_seconds)
    if readable and (line := sys.stdin.readline()):
        return line.strip().lower()
    print_message("")
    return None
