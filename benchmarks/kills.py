"""python benchmarks/kills.py: kills the jobs that write files at random times, and verifies the state after each kill.

Every run is a fork of this warmed-up process, and starts a timer whose signal has no handler. The kernel then ends it
as SIGKILL would, but precisely enough to interrupt a write that takes a millisecond.
"""

import multiprocessing
import os
import pkgutil
import random
import signal
import tarfile
import tempfile
import time
from contextlib import closing
from pathlib import Path
from typing import Annotated, Any
from unittest.mock import patch

import typer
from kill_jobs import Download, EngineBuild, Enrollment, Export, Job

SAMPLES_ARCHIVE = Path(__file__).parents[1] / "tests" / "formats" / "version-1.tar.xz"
# Download is first, because it sets environment variables that the hub client reads on import.
_JOB_TYPES = (Download, Enrollment, EngineBuild, Export)
_UNTARGETED_FRACTION = 0.25  # The fraction of the kills that do not target a write function.
# The probability of a complete run after a kill. Otherwise, the next run starts from the interrupted state.
_RECOVERY_PROBABILITY = 0.5
_MIN_DELAY_SECONDS = 1e-6  # A delay of 0 disables the timer.
_TEMPORARY_FILE_PATTERNS = ("*.partial", "*.incomplete", "*-journal", ".incoming")
_FORK_CONTEXT = multiprocessing.get_context("fork")


def run_job(job: Job, target: str | None, kill_delay_seconds: float = 0) -> float | None:
    """Run and verify `job`, and kill it `kill_delay_seconds` after the start of the function named `target`.

    If `target` is None, the delay counts from the job's start. Return its duration in seconds, or None if killed.
    """
    duration_seconds = _FORK_CONTEXT.Value("d", lock=False)

    def add_kill_timer(function: Any) -> Any:
        def wrapper(*arguments: Any, **options: Any) -> Any:
            start_time = time.perf_counter()
            signal.setitimer(signal.ITIMER_REAL, kill_delay_seconds)
            result = function(*arguments, **options)
            duration_seconds.value = time.perf_counter() - start_time
            return result

        return wrapper

    def run_child() -> None:
        if target is None:
            add_kill_timer(job.execute)()
        else:
            with patch(target, add_kill_timer(pkgutil.resolve_name(target))):
                job.execute()

    job.prepare()
    process = _FORK_CONTEXT.Process(target=run_child)
    process.start()
    process.join()
    was_killed = process.exitcode == -signal.SIGALRM
    assert was_killed or process.exitcode == 0, f"{type(job).__name__} failed with exit code {process.exitcode}"
    job.verify(has_finished=not was_killed)
    return None if was_killed else duration_seconds.value


def find_temporary_files(job: Job) -> list[Path]:
    return [path for pattern in _TEMPORARY_FILE_PATTERNS for path in job.directory.rglob(pattern)]


def kill_repeatedly(job: Job, kill_count: int, rng: random.Random) -> int:
    """Kill `job` `kill_count` times, and return how many of the kills interrupted a write."""
    durations = {target: run_job(job, target) or 0 for target in (None, *job.write_functions)}
    remaining_count = kill_count
    interrupted_write_count = 0
    while remaining_count:
        target = None if rng.random() < _UNTARGETED_FRACTION else rng.choice(job.write_functions)
        if (seconds := run_job(job, target, rng.uniform(_MIN_DELAY_SECONDS, durations[target]))) is not None:
            durations[target] = seconds or durations[target]
            continue
        remaining_count -= 1
        interrupted_write_count += bool(job.was_write_interrupted or find_temporary_files(job))
        if rng.random() < _RECOVERY_PROBABILITY or not remaining_count:
            run_job(job, None)
            assert not find_temporary_files(job), f"a complete run left temporary files: {find_temporary_files(job)}"
    return interrupted_write_count


def main(
    kills: Annotated[int, typer.Option(min=len(_JOB_TYPES), help="The total number of kills.")] = 200,
    seed: int = 0,
) -> None:
    kills_per_job = kills // len(_JOB_TYPES)
    with tempfile.TemporaryDirectory() as work_directory, tarfile.open(SAMPLES_ARCHIVE) as archive:
        samples_directory = Path(work_directory, "samples")
        archive.extractall(samples_directory, filter="data")
        os.environ.pop("TCLDS_MODEL", None)
        for job_type in _JOB_TYPES:
            directory = Path(work_directory, job_type.__name__)
            directory.mkdir()
            os.environ["TCLDS_CACHE"] = str(directory / "cache")
            with closing(job_type(directory, samples_directory)) as job:
                write_count = kill_repeatedly(job, kills_per_job, random.Random(seed))
            print(f"{job_type.__name__}: {kills_per_job} kills, {write_count} during a write, no errors", flush=True)


if __name__ == "__main__":
    typer.run(main)
