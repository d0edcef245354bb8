"""Converts the configuration of a Triton model instance into `Classifier` arguments."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from pydantic import BaseModel, ValidationError

from tclds_rt.errors import TcldsError

BUNDLE_DIRECTORY_NAME = "bundle"  # In the directory of model.py.


class Parameters(BaseModel):
    """The parameters in config.pbtxt, except Triton's own, which are uppercase (EXECUTION_ENV_PATH)."""

    model_config = {"extra": "forbid"}

    gallery: str | None = None
    threshold: float | None = None
    backend: str | None = None
    precision: str | None = None
    threads: int | None = None
    build_engines: bool = True


def parse_classifier_arguments(instance: Mapping[str, str]) -> dict[str, Any]:
    """Return the keyword arguments of `Classifier` for `instance`, the argument of a Python model's `initialize`."""
    raw_parameters = json.loads(instance["model_config"]).get("parameters", {})
    values = {
        key: value["string_value"]
        for key, value in raw_parameters.items()
        if value["string_value"] and not key.isupper()
    }
    try:
        parameters = Parameters.model_validate(values)
    except ValidationError as error:
        first_error = error.errors()[0]
        raise TcldsError(
            f"config.pbtxt: the parameter {first_error['loc'][0]}: {first_error['msg']}. "
            f"Valid parameters are {', '.join(Parameters.model_fields)}"
        ) from error
    instance_kind = instance["model_instance_kind"]
    return parameters.model_dump() | {
        "model": Path(instance["model_repository"], instance["model_version"], BUNDLE_DIRECTORY_NAME),
        "backend": parameters.backend or ("cpu" if instance_kind == "CPU" else "auto"),
        "device": int(instance["model_instance_device_id"]) if instance_kind == "GPU" else 0,
    }
