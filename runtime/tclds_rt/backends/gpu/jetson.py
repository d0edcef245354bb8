"""Detects a Jetson and its JetPack version."""

import re
from pathlib import Path

RELEASE_FILE = Path("/etc/nv_tegra_release")
_JETPACK_BY_LINUX_RELEASE = {32: "4", 35: "5", 36: "6", 38: "7", 39: "7"}


def is_jetson() -> bool:
    return RELEASE_FILE.exists()


def read_jetpack_version() -> tuple[str, tuple[int, int]] | None:
    """Return JetPack's major version and Jetson Linux's (release, revision), or None on other machines."""
    match = re.search(r"R(\d+).*?REVISION: (\d+)", RELEASE_FILE.read_text()) if is_jetson() else None
    if not match:
        return None
    release, revision = map(int, match.groups())
    return _JETPACK_BY_LINUX_RELEASE.get(release, "(unknown)"), (release, revision)
