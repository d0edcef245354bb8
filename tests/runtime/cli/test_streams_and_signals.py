"""The standard streams and the signal handling of the `tclds-rt` process."""

import os
import signal
import subprocess
import sys

import pytest

pytestmark = pytest.mark.slow

SCRIPT_TEMPLATE = """
import os, signal, sys, time
from tclds_rt import cli
from tclds_rt.cli import gallery
from tclds_rt.errors import require_module

def list_classes():
    {}

gallery.list_classes = list_classes
sys.argv[1:] = ["classes"]
cli.main()
"""


def run_as_subcommand(body, redirection="", stdout=subprocess.PIPE, **options):
    """Run the statements in `body` as a subcommand, with the shell `redirection`, and return the completed process."""
    command = ["sh", "-c", f'exec "$@" {redirection}', "sh", sys.executable, "-c", SCRIPT_TEMPLATE.format(body)]
    return subprocess.run(command, text=True, stdout=stdout, stderr=subprocess.PIPE, **options)


def test_native_output_goes_to_stderr():
    process = run_as_subcommand("os.write(1, b'GST_ARGUS: Starting\\n'); print('result')")
    assert (process.stdout, process.stderr) == ("result\n", "GST_ARGUS: Starting\n")


@pytest.mark.parametrize(
    ("redirection", "expected"),
    [
        (">&-", (0, "", "message\n")),
        ("<&- 2>&-", (0, "result\n", "")),
        (">/dev/full", (1, "", "error: No space left on device\n")),
    ],
)
def test_closed_or_full_stream_causes_no_traceback(redirection, expected):
    process = run_as_subcommand("print('result'); print('message', file=sys.stderr)", redirection)
    assert (process.returncode, process.stdout, process.stderr) == expected


def test_broken_pipe_exits_silently():
    read_descriptor, write_descriptor = os.pipe()
    os.close(read_descriptor)
    process = run_as_subcommand("print('result')", stdout=write_descriptor)
    os.close(write_descriptor)
    assert (process.returncode, process.stderr) == (141, "")


@pytest.mark.parametrize("signal_number", [signal.SIGINT, signal.SIGTERM])
def test_signal_during_import_is_not_reported_as_missing_package(tmp_path, signal_number):
    (tmp_path / "engine.py").write_text(
        f"import signal\ntry: signal.raise_signal({signal_number:d})\nexcept BaseException: raise ImportError('failed')"
    )
    process = run_as_subcommand(
        "require_module('engine'); time.sleep(60)",
        cwd=tmp_path,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    )
    assert (process.returncode, process.stderr.strip()) == (128 + signal_number, "")
