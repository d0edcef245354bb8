"""The node's parameters."""

import difflib
from collections.abc import Iterable, Mapping
from typing import Annotated, Any, Literal

from pydantic import BaseModel, Field, PlainValidator, ValidationError

from tclds_rt.classifier import Classifier
from tclds_rt.errors import TcldsError
from tclds_rt.images.boxes import FULL_FRAME_BOX, Box, validate_box
from tclds_rt.live.lines import Line, parse_line
from tclds_rt.recognition.task import Task
from tclds_rt.video.keyframes import DEFAULT_KEYFRAME_COUNT

_MIN_NAME_SIMILARITY = 0.8


def _parse_optional_line(value: Any) -> Line | Literal[""]:
    return "" if value == "" else parse_line(value)


class Settings(BaseModel, strict=True):
    """The validated parameters. A frozen field is read only at startup.

    ROS has no null value, so "", 0 and "auto" represent the library's None. Each description also completes the error
    message "the parameter NAME must be ...".
    """

    gallery: str = Field(default="", frozen=True, description="the gallery path, or empty for the default")
    model: str = Field(default="", frozen=True, description="a model name, a bundle directory, or empty")
    backend: str = Field(default="auto", frozen=True, description="auto, tensorrt, cuda or cpu")
    device: int = Field(default=0, ge=0, frozen=True, description="a GPU index")
    precision: str = Field(default="auto", frozen=True, description="auto, int8, fp16 or fp32")
    threads: int = Field(
        default=0, ge=0, frozen=True, description="the maximum number of CPU threads, or 0 for no limit"
    )
    build_engines: bool = Field(
        default=True, frozen=True, description="true to build missing TensorRT engines, or false"
    )
    reliable: bool | Literal["auto"] = Field(
        default="auto", frozen=True, description="true to subscribe reliably, false for best effort, or auto"
    )
    allow_remove: bool = Field(
        default=False, frozen=True, description="true to offer the services that delete images, or false"
    )
    job: Literal["classify", "find", "track"] = Field(
        default="classify", frozen=True, description="classify, find or track"
    )
    line: Annotated[Line | Literal[""], PlainValidator(_parse_optional_line)] = Field(
        default="", frozen=True, description="the x1, y1, x2 and y2 of the counting line, or empty"
    )
    threshold: Annotated[float, Field(ge=0, le=1)] | Literal["auto"] = Field(
        default="auto", description="the minimum confidence of a label, from 0 to 1, or auto"
    )
    roi: Annotated[Box, PlainValidator(validate_box)] = Field(
        default=FULL_FRAME_BOX,
        description="the left, top, right and bottom of the region of interest, in pixels or normalized",
    )
    smooth: bool = Field(default=True, description="true to smooth the label over time, or false")
    enroll_seconds: float = Field(
        default=3.0, gt=0, le=600, description="the recording duration of an enrollment in seconds, up to 600"
    )
    enroll_photos: int = Field(
        default=DEFAULT_KEYFRAME_COUNT,
        ge=1,
        le=50,
        description="the maximum number of images per enrollment, from 1 to 50",
    )

    def merge_values(self, values: Mapping[str, Any]) -> "Settings":
        """Return a validated copy with `values` applied. Unknown names, such as use_sim_time, are ignored."""
        try:
            return Settings(**{**dict(self), **values})
        except ValidationError as error:
            name = str(error.errors()[0]["loc"][0])
            expected = Settings.model_fields[name].description
            raise TcldsError(f"the parameter {name} must be {expected}, not {values[name]!r}") from error

    @property
    def task(self) -> Task:
        """The inference task of `job`. Tracking runs on detections."""
        return Task.FIND if self.job == "track" else Task(self.job)

    @property
    def fixed_threshold(self) -> float | None:
        """The `threshold` argument of `Classifier`."""
        return None if self.threshold == "auto" else self.threshold

    def open_classifier(self) -> Classifier:
        """Return a new `Classifier` with these settings."""
        if self.line and self.job != "track":
            raise TcldsError("the parameter line requires job:=track")
        return Classifier(
            self.gallery or None,
            self.model or None,
            threshold=self.fixed_threshold,
            backend=self.backend,
            device=self.device,
            precision=None if self.precision == "auto" else self.precision,
            threads=self.threads or None,
            build_engines=self.build_engines,
        )


def reject_misspelled_names(names: Iterable[str]) -> None:
    """Raise `TcldsError` if one of `names` is close to a parameter name, because ROS ignores undeclared parameters.

    Other unknown names are accepted, because several nodes may share a parameter file.
    """
    for name in sorted(set(names) - Settings.model_fields.keys()):
        if close_names := difflib.get_close_matches(
            name.lower(), Settings.model_fields, 1, cutoff=_MIN_NAME_SIMILARITY
        ):
            raise TcldsError(
                f"the node has no parameter {name}: use {close_names[0]}, or move it under another node's name"
            )
