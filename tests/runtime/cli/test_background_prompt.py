"""The prompt for a background image when `enroll --camera` runs at a terminal."""

import os
import pty
import select
import subprocess
from contextlib import closing

import pytest

from tclds_rt.cli.background_prompt import discard_duplicate_background
from tclds_rt.gallery.names import BACKGROUND
from tclds_rt.gallery.store import Gallery
from tclds_rt.images.reading import load_full_frame
from tests.polling import wait_until
from tests.runtime.cli.commands import MODULE_COMMAND

with_http_server = pytest.mark.parametrize("server", ["http"], indirect=True)
ENROLL_COMMAND = [*MODULE_COMMAND, "enroll", "--class=object", "--seconds=2", "--threads=1", "--camera"]


def run_in_terminal(command, replies):
    """Run `command` as the foreground leader of a pseudo-terminal, and return its output.

    `replies` maps each expected prompt to a function that returns the text to type.
    """
    master, slave = pty.openpty()
    output = ""

    def serve_terminal():
        """Read the pending output and reply to its prompts. Return whether the process has exited."""
        nonlocal output
        has_exited = process.poll() is not None
        while select.select([master], [], [], 0.2)[0]:
            output += os.read(master, 4096).decode(errors="replace")
            for prompt in [prompt for prompt in replies if prompt in output]:
                os.write(master, replies.pop(prompt)().encode())
        return has_exited

    with subprocess.Popen(["setsid", "--ctty", *command], stdin=slave, stdout=slave, stderr=slave) as process:
        try:
            wait_until(serve_terminal, message=lambda: output)
        finally:
            process.kill()
            os.close(master)
            os.close(slave)
    assert (process.returncode, replies) == (0, {}), output
    return output


def count_gallery_images():
    with closing(Gallery()) as gallery:
        return gallery.count_images()


@pytest.mark.slow
@with_http_server
def test_background_is_captured_first_and_prompted_once(server, gallery, sample_directory):
    def show_object():
        server.stop()
        server.start(sample_directory / "rocket.jpg")
        return ""

    replies = {"Clear the view": lambda: "\n", "Now put the object": show_object, "has reconnected": lambda: "\n"}
    run_in_terminal([*ENROLL_COMMAND, server.url], replies)
    assert count_gallery_images()[BACKGROUND] == 1
    assert "empty view" not in run_in_terminal([*ENROLL_COMMAND, server.url], {})


@pytest.mark.slow
@with_http_server
def test_declined_prompt_enrolls_without_background(server, gallery):
    assert "Continuing without" in run_in_terminal([*ENROLL_COMMAND, server.url], {"Clear the view": lambda: "n\n"})
    assert count_gallery_images().keys() == {"cat", "cup", "object"}


@pytest.mark.slow
@with_http_server
def test_script_enrolls_without_prompt(server, gallery):
    assert "Clear the view" not in run_in_terminal(["sh", "-c", '"$@" && true', "sh", *ENROLL_COMMAND, server.url], {})
    assert count_gallery_images().keys() == {"cat", "cup", "object"}


def test_background_showing_object_is_discarded(load_sample_image):
    cat = load_full_frame(load_sample_image("chelsea"))
    rotated_cat = load_full_frame(load_sample_image("chelsea", 1))
    resized_cat = load_full_frame(load_sample_image("chelsea").resize((300, 200)))
    grass = load_full_frame(load_sample_image("grass"))
    assert discard_duplicate_background(cat, [rotated_cat, resized_cat]) is None
    assert discard_duplicate_background(grass, [rotated_cat, cat]) is grass
