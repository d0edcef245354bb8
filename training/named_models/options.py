"""The command-line options that this package's commands share."""

from pathlib import Path
from typing import Annotated

import typer

from tclds_rt.bundle.catalogue import MODELS_BY_NAME, PretrainedModel

DataOption = Annotated[Path, typer.Option("--data", help="miniImageNet. Only its training classes are read.")]
ModelOption = Annotated[str, typer.Option("--model", metavar="|".join(MODELS_BY_NAME))]


def get_pretrained_model(name: str) -> PretrainedModel:
    """Return the registry entry of `name`, or raise a usage error."""
    if name not in MODELS_BY_NAME:
        raise typer.BadParameter(f"--model must be one of {', '.join(MODELS_BY_NAME)}; got {name!r}")
    return MODELS_BY_NAME[name]
