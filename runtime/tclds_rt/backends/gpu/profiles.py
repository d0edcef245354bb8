"""Batch sizes and memory limits for Jetson and datacenter GPUs."""

from typing import NamedTuple

from tclds_rt.bundle.reading import Network

MIN_CLASS_CAPACITY = 64  # The score buffers' capacity doubles from this value as the gallery grows.


class Profile(NamedTuple):
    batch_size: int
    workspace_bytes: int


JETSON = Profile(batch_size=8, workspace_bytes=1 << 30)  # Its GPU shares system memory.
DATACENTER = Profile(batch_size=64, workspace_bytes=8 << 30)


def get_profile(target: str, is_integrated: bool = False) -> Profile:
    """Return the profile for a manifest's `target`. If the GPU `is_integrated`, that is always `JETSON`."""
    return JETSON if is_integrated or target == "jetson" else DATACENTER


def get_batch_sizes(network: Network, is_integrated: bool) -> tuple[int, ...]:
    """Return the batch sizes to compile `network` for, in ascending order."""
    return (1, get_profile(network.manifest.target, is_integrated).batch_size) if network.supports_batching else (1,)
