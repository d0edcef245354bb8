"""Records which cached engine each consumer used last, so that superseded engines can be deleted.

A consumer is one graph and batch size of one bundle on one GPU type. The modification time of the empty file
`uses/CONSUMER.ENGINE` is when that consumer last used that engine. An engine's name is a hash, so it does not identify
its consumers.
"""

import os
import re
from contextlib import suppress
from pathlib import Path

from tclds_rt.bundle.cache import lock_cache_entry, remove_if_idle

FAILURE_SUFFIX = ".refused"  # Appended to an engine's file name for its failure record.
_RECORDS_DIRECTORY = "uses"
_RECORD_NAME_PATTERN = re.compile(r"(?P<consumer>[0-9a-f]{16})\.(?P<engine>.+-batch\d+-[0-9a-f]{16}\.engine)")


def record_usage(engine_path: Path, consumer_key: str, timestamp: float | None = None) -> None:
    """Record that `consumer_key` uses `engine_path` now, and lock the engine against deletion.

    With `timestamp`, record a past use instead, unless a record already exists.
    """
    record_path = engine_path.parent / _RECORDS_DIRECTORY / f"{consumer_key}.{engine_path.name}"
    if timestamp is None:
        lock_cache_entry(engine_path)
    with suppress(OSError):  # The cache is read-only, or the record of a past use exists.
        record_path.parent.mkdir(exist_ok=True)
        record_path.touch(exist_ok=timestamp is None)
        if timestamp is not None:
            os.utime(record_path, (timestamp, timestamp))


def remove_superseded_engines(cache_directory: Path) -> None:
    """Delete idle engines in `cache_directory` whose consumers all use newer ones. Keep engines without records."""
    records_by_engine: dict[str, list[Path]] = {}
    latest_engine_by_consumer: dict[str, str] = {}
    with suppress(OSError):
        for record_path in sorted((cache_directory / _RECORDS_DIRECTORY).iterdir(), key=os.path.getmtime):
            if match := _RECORD_NAME_PATTERN.fullmatch(record_path.name):
                records_by_engine.setdefault(match["engine"], []).append(record_path)
                latest_engine_by_consumer[match["consumer"]] = match["engine"]

    def remove_engine(engine_path: Path) -> None:
        failure_path = engine_path.with_name(engine_path.name + FAILURE_SUFFIX)
        for path in (engine_path, failure_path, *records_by_engine[engine_path.name]):
            path.unlink(missing_ok=True)

    for engine_name in records_by_engine.keys() - latest_engine_by_consumer.values():
        remove_if_idle(cache_directory / engine_name, remove_engine)
