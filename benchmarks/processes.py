"""Measures a command's wall time and peak memory, and the installed size of its packages."""

import importlib.metadata
import subprocess
import sys
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import NamedTuple

from packaging.requirements import Requirement

TCLDS_COMMAND = [sys.executable, "-m", "tclds_rt"]
# A child inherits its parent's peak memory, so a small intermediate process launches the command.
_LAUNCHER_SCRIPT = """
import resource, subprocess, sys, time
start_time = time.perf_counter()
subprocess.run(sys.argv[1:], check=True, capture_output=True)
print(time.perf_counter() - start_time, resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss * 1024 / 1e6)
"""


class ResourceUsage(NamedTuple):
    seconds: float
    peak_megabytes: float


def measure_command(command: Sequence[object], run_count: int = 1) -> ResourceUsage:
    """Run `command` `run_count` times, and return the usage of the run with the median duration."""
    launcher = [sys.executable, "-Sc", _LAUNCHER_SCRIPT, *map(str, command)]
    runs = [ResourceUsage(*map(float, subprocess.check_output(launcher).split())) for _ in range(run_count)]
    return sorted(runs)[run_count // 2]


def measure_installed_megabytes(requirements: Iterable[str]) -> float:
    """Return the size of `requirements` and their transitive dependencies, as installed in this environment."""
    visited: set[Requirement] = set()
    paths: set[Path] = set()
    pending = list(map(Requirement, requirements))
    while pending:
        if (requirement := pending.pop()) in visited:
            continue
        visited.add(requirement)
        distribution = importlib.metadata.distribution(requirement.name)
        paths |= {Path(file.locate()) for file in distribution.files or []}
        extras = ("", *requirement.extras)
        for dependency in map(Requirement, distribution.requires or []):
            if not dependency.marker or any(dependency.marker.evaluate({"extra": extra}) for extra in extras):
                pending.append(dependency)
    return sum(path.stat().st_size for path in paths if path.is_file()) / 1e6
