"""Selects the training device and precision."""

import logging

import torch
from lightning.fabric import Fabric
from lightning.fabric.plugins.environments import LightningEnvironment

from tclds_rt.errors import TcldsError


def select_device() -> torch.device:
    """Return the CUDA device if one is available, and otherwise the CPU."""
    return torch.device("cuda" if torch.cuda.is_available() else "cpu")


def launch_fabric(devices: int = 1, nodes: int = 1) -> Fabric:
    """Start `devices` processes on each of `nodes` machines, with mixed precision on a GPU and FP32 on a CPU."""
    logging.getLogger("lightning.fabric").setLevel(logging.WARNING)
    logging.getLogger("lightning.pytorch").setLevel(logging.WARNING)
    precision = "32-true"
    if torch.cuda.is_available():
        if devices > torch.cuda.device_count():
            raise TcldsError(f"--devices {devices}: this machine has {torch.cuda.device_count()} GPUs")
        precision = "bf16-mixed" if torch.cuda.is_bf16_supported(including_emulation=False) else "16-mixed"
        torch.backends.cudnn.benchmark = True
        torch.set_float32_matmul_precision("high")
    is_single_process = devices * nodes == 1
    fabric = Fabric(
        accelerator=select_device().type,
        devices=devices,
        num_nodes=nodes,
        precision=precision,  # type: ignore[arg-type]
        strategy="auto" if is_single_process else "ddp_find_unused_parameters_true",  # Pre-training skips the head.
        plugins=[LightningEnvironment()] if is_single_process else None,  # Skips cluster detection.
    )
    fabric.launch()
    return fabric
