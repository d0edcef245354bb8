"""Runs `tclds-rt` in a subprocess."""

import contextlib
import json
import subprocess
import sys

# torch cannot be imported, as on a deployment target.
MAIN_SCRIPT = "import sys; sys.modules['torch'] = None; from tclds_rt.cli import main; main()"
MODULE_COMMAND = [sys.executable, "-m", "tclds_rt"]


def run_cli(*arguments, **options):
    """Run `tclds-rt` with `arguments`, and return the completed process. `options` go to `subprocess.run`."""
    command = [sys.executable, "-c", MAIN_SCRIPT, *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, **options)


@contextlib.contextmanager
def start_cli(*arguments):
    """Yield a process that runs `python -m tclds_rt` with `arguments` on one thread, and kill it afterward."""
    command = [*MODULE_COMMAND, *map(str, arguments), "--threads=1"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True) as process:
        try:
            yield process
        finally:
            process.kill()


def parse_json_lines(process):
    """Return the JSON objects on the standard output of the completed `process`."""
    return [json.loads(line) for line in process.stdout.splitlines()]
