"""Reports the CPU's core counts and instruction sets."""

import os
from pathlib import Path

from tclds_rt.images.frames import cv2

CPU_SYSFS_DIRECTORY = Path("/sys/devices/system/cpu")
_CPU_FEATURE_COUNT = 512  # OpenCV's feature ids are below this.


def count_usable_cores() -> int:
    """Return the number of physical cores, limited by this process's CPU affinity."""
    allowed_count = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return min(allowed_count, _count_physical_cores() or allowed_count)


def count_offline_cores() -> int:
    """Return the number of offline cores, or 0 if unknown. A Jetson's low power modes disable some."""
    try:
        return _count_listed_cores("present") - _count_listed_cores("online")
    except (OSError, ValueError):
        return 0


def list_cpu_features() -> list[bool]:
    """Return whether the CPU has each feature that OpenCV knows, for cache keys."""
    return [cv2.checkHardwareSupport(feature_id) for feature_id in range(_CPU_FEATURE_COUNT)]


def _count_physical_cores() -> int | None:
    try:
        if cores := {path.read_bytes() for path in CPU_SYSFS_DIRECTORY.glob("cpu[0-9]*/topology/thread_siblings_list")}:
            return len(cores)
    except OSError:
        pass
    import psutil  # Slow to import, and not needed on Linux.

    return psutil.cpu_count(logical=False)


def _count_listed_cores(file_name: str) -> int:
    """Return the number of cores in the sysfs file `file_name`, which holds a list such as "0-3,6"."""
    ranges = [entry.split("-") for entry in (CPU_SYSFS_DIRECTORY / file_name).read_text().split(",")]
    return sum(int(bounds[-1]) - int(bounds[0]) + 1 for bounds in ranges)
