"""Declares the options that select the model and the hardware, and opens the model with them."""

import enum
import inspect
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from tclds_rt.bundle.catalogue import DEFAULT, MODELS_BY_NAME
from tclds_rt.terminal import track_progress

if TYPE_CHECKING:
    from tclds_rt.bundle.reading import Bundle
    from tclds_rt.classifier import Classifier
    from tclds_rt.recognition.session import InferenceSession

_QUICK_START_IMAGE_LIMIT = 100  # With fewer images, computing the prototypes is a noticeable part of the run.
_HELP_PANEL = "Model and hardware"


class BackendName(str, enum.Enum):
    AUTO = "auto"
    TENSORRT = "tensorrt"
    CUDA = "cuda"
    CPU = "cpu"


class PrecisionName(str, enum.Enum):
    INT8 = "int8"
    FP16 = "fp16"
    FP32 = "fp32"


Model = Annotated[
    str | None,
    typer.Option(
        metavar=f"{'|'.join(MODELS_BY_NAME)}|DIR",
        help=f"A pretrained model or a bundle. Default: $TCLDS_MODEL, the gallery's model, or {DEFAULT.name}.",
        rich_help_panel=_HELP_PANEL,
    ),
]
Device = Annotated[int, typer.Option(min=0, help="The index of the GPU.", rich_help_panel=_HELP_PANEL)]
Precision = Annotated[
    PrecisionName | None,
    typer.Option(help="The numeric precision. Default: the model's own.", rich_help_panel=_HELP_PANEL),
]
_Backend = Annotated[
    BackendName, typer.Option(help="The back end. auto selects the fastest that works.", rich_help_panel=_HELP_PANEL)
]
_Threads = Annotated[
    int | None, typer.Option(min=1, help="The maximum number of CPU threads.", rich_help_panel=_HELP_PANEL)
]
_NoBuild = Annotated[
    bool, typer.Option("--no-build", help="Never build a TensorRT engine.", rich_help_panel=_HELP_PANEL)
]


@dataclass(frozen=True)
class ModelOptions:
    """The options of every subcommand that runs the model."""

    model: Model = None
    backend: _Backend = BackendName.AUTO
    device: Device = 0
    precision: Precision = None
    threads: _Threads = None
    no_build: _NoBuild = False

    def open_classifier(
        self,
        gallery: Path | None,
        threshold: float | None = None,
        warm_up: bool = False,
        image_count: int | None = None,
    ) -> "Classifier":
        """Return a `Classifier` for `gallery`. `image_count` is the number of images to process, if it is known."""
        from tclds_rt.classifier import Classifier
        from tclds_rt.images.frames import cv2

        if self.threads:
            cv2.setNumThreads(self.threads)  # The setting is process-wide, so the library leaves it to the application.
        return Classifier(
            gallery,
            self.model,
            threshold=threshold,
            backend=self.backend.value,
            device=self.device,
            precision=self.precision.value if self.precision else None,
            threads=self.threads,
            build_engines=not self.no_build,
            warm_up=warm_up,
            quick_start=image_count is not None and image_count < _QUICK_START_IMAGE_LIMIT,
            progress=track_progress,
        )

    def open_session(self) -> "InferenceSession[Bundle]":
        """Return an inference session for the model, without a gallery."""
        from tclds_rt.backends.factory import BackendOptions
        from tclds_rt.bundle.loading import open_bundle
        from tclds_rt.tasks.classification.pipeline import open_session

        precision = self.precision.value if self.precision else None
        backend_options = BackendOptions(self.backend.value, self.device, precision, self.threads, not self.no_build)
        return open_session(open_bundle(self.model), backend_options)


def add_model_options(command: Callable[..., None]) -> Callable[..., None]:
    """Wrap `command` so that Typer sees the fields of `ModelOptions` instead of its first parameter."""
    model_parameters = inspect.signature(ModelOptions).parameters
    parameters = [*list(inspect.signature(command).parameters.values())[1:], *model_parameters.values()]

    def run_command(**arguments: Any) -> None:
        command(ModelOptions(**{name: arguments.pop(name) for name in model_parameters}), **arguments)

    run_command.__name__ = command.__name__
    run_command.__doc__ = command.__doc__
    run_command.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    run_command.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    return run_command
