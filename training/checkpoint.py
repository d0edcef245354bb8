"""Saves and loads checkpoints: safetensors files with the configuration in the header. Loading runs no code."""

from pathlib import Path

import safetensors
import safetensors.torch
from torch import Tensor, nn

from tclds_rt.bundle.catalogue import DEFAULT, MODELS_BY_NAME, PretrainedModel
from tclds_rt.errors import TcldsError
from tclds_rt.files import write_atomically
from training.config import ModelConfig
from training.model import TCDSNet
from training.seen_classes import SeenClasses

PRETRAINED_PREFIX = "backbone.pretrained."  # Frozen published weights, which are fetched by hash and never stored.

_FORMAT_NAME = "tclds-checkpoint"
_FORMAT_VERSION = 2
_VERSION_2_FIELDS = {"patches", "region_weight"}


def get_checkpoint_path(model: PretrainedModel) -> Path:
    """Return the path of the checkpoint that the package ships for `model`."""
    return Path(__file__).parent / "named_models" / f"{model.name}.ckpt"


def save_checkpoint(model: TCDSNet, path: Path) -> None:
    """Write `model` to `path` atomically. A model without patches is written in format version 1."""
    tensors = {name: tensor.detach().cpu().contiguous() for name, tensor in get_checkpoint_tensors(model).items()}
    version = _FORMAT_VERSION if model.config.patches else 1
    header = {
        "format": _FORMAT_NAME,
        "version": str(version),
        "config": model.config.model_dump_json(exclude=_VERSION_2_FIELDS if version == 1 else None),
        "seen_classes": model.seen_classes.model_dump_json(),
    }
    write_atomically(path, safetensors.torch.save(tensors, header))


def load_checkpoint(path: str | Path) -> TCDSNet:
    """Return the model in `path`, in evaluation mode.

    A string `path` may also be `default`, or a pretrained model's name if no file has that name.
    """
    if path == "default":
        path = get_checkpoint_path(DEFAULT)
    elif isinstance(path, str) and path in MODELS_BY_NAME and not Path(path).is_file():
        path = get_checkpoint_path(MODELS_BY_NAME[path])
    if not Path(path).is_file():
        raise TcldsError(f"{path}: no such checkpoint file")
    try:
        with safetensors.safe_open(path, "pt") as file:
            header = file.metadata() or {}
            if header.get("format") != _FORMAT_NAME:
                raise TcldsError(f"{path}: not a tclds checkpoint")
            if int(header["version"]) > _FORMAT_VERSION:
                raise TcldsError(f"{path}: checkpoint version {header['version']} needs a newer tclds")
            model = TCDSNet(ModelConfig.model_validate_json(header["config"]))
            model.seen_classes = SeenClasses.model_validate_json(header.get("seen_classes", "[]"))
            tensors = {name: file.get_tensor(name) for name in get_checkpoint_tensors(model)}
        model.load_state_dict(tensors, strict=False)
    except (safetensors.SafetensorError, OSError, KeyError, ValueError, RuntimeError) as error:
        raise TcldsError(f"{path}: damaged, or not a tclds checkpoint ({str(error).splitlines()[0]})") from error
    return model.eval()


def get_checkpoint_tensors(model: nn.Module) -> dict[str, Tensor]:
    """Return the state of `model` without the published weights."""
    return {name: tensor for name, tensor in model.state_dict().items() if not name.startswith(PRETRAINED_PREFIX)}
