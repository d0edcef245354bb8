"""The configuration of a training run. The field names are `--set` options, and `presets` has the named recipes."""

import json
import math
from collections.abc import Iterable
from typing import Any, Literal

from pydantic import BaseModel, ConfigDict, Field, ValidationError, model_validator

from tclds_rt.errors import TcldsError
from training.config import ModelConfig
from training.data.episodes import EpisodeShape

_WARMUP_FRACTION = 0.05  # Of a cosine schedule.
_STEP_DECAY_FACTOR = 0.1


class PhaseConfig(BaseModel):
    """The length, optimizer and learning rate schedule of a training phase."""

    model_config = ConfigDict(frozen=True, extra="forbid")

    steps: int = Field(ge=0)
    optimiser: Literal["adam", "sgd"] = "adam"
    rate: float = Field(default=1e-3, gt=0)
    """The peak learning rate."""
    head_rate_factor: float = Field(default=1, ge=0)
    """The head's learning rate, as a multiple of the backbone's."""
    weight_decay: float = Field(default=0, ge=0)
    decays: int | None = Field(default=None, ge=0)
    """The number of evenly spaced tenfold reductions of the learning rate. None uses warm-up and cosine decay."""

    def compute_learning_rate(self, step: int) -> float:
        """Return the learning rate at the zero-based `step`."""
        progress = step / self.steps
        if self.decays is not None:
            return self.rate * _STEP_DECAY_FACTOR ** (step * (self.decays + 1) // self.steps)
        warmup_factor = min(1, (step + 1) / (_WARMUP_FRACTION * self.steps))
        return self.rate * warmup_factor * (1 + math.cos(math.pi * progress)) / 2


class PretrainingConfig(PhaseConfig):
    """The phase that trains the backbone as a classifier of the training classes."""

    batch: int = Field(default=300, ge=2)
    """The number of images per step."""
    dense: float = Field(default=0.5, ge=0, le=1)
    """The weight of the loss on each descriptor. The loss on an image's mean descriptor has weight 1 - `dense`."""


class EpisodicConfig(PhaseConfig, EpisodeShape):
    """The phase that trains on few-shot episodes."""

    batch: int = Field(default=1, ge=1)
    """The number of episodes per step."""
    head: Literal["tcds", "protonet", "dn4"] = "tcds"
    """The head whose logits give the loss. A baseline head trains only the backbone."""
    annealing: float | None = Field(default=None, gt=0, le=1)
    """The fraction of the steps over which K decreases from 100% to `model.keep`."""
    softness: float | None = Field(default=None, gt=0)
    """The initial width of a sigmoid that relaxes selection, in standard deviations of the contrast. It decays to 0."""
    distillation: float | None = Field(default=None, gt=0)
    """The weight of the relational distillation loss."""
    teacher: str | None = None
    """The teacher's checkpoint or pretrained model name. None uses the checkpoint that the run starts from."""


class Recipe(BaseModel):
    """A model configuration, its two training phases, and the validation settings."""

    model_config = ConfigDict(frozen=True, extra="forbid")

    model: ModelConfig
    pretraining: PretrainingConfig = PretrainingConfig(steps=0)
    episodes: EpisodicConfig
    seed: int = Field(default=0, ge=0)
    validate_every: int = Field(default=500, ge=1)
    """The number of steps between validations. Each validation also saves the state to resume from."""
    validation_episodes: int = Field(default=600, ge=1)
    validation_photos: int = Field(default=200, ge=2)
    """The maximum number of images to read per validation class."""
    training_photos: int | None = Field(default=None, ge=2)
    """The maximum number of images to read per training class. None reads all."""
    frozen: bool = False
    """Whether to train only the transformation layer and the head, on features that are computed once."""
    compile: bool = False
    """Whether to use torch.compile on a GPU."""

    @model_validator(mode="after")
    def _validate_image_limits(self) -> "Recipe":
        if min(self.validation_photos, self.training_photos or self.validation_photos) <= self.episodes.shot:
            raise ValueError(
                f"training_photos and validation_photos must be greater than episodes.shot ({self.episodes.shot})"
            )
        return self

    @model_validator(mode="after")
    def _reject_ineffective_settings(self) -> "Recipe":
        episodes = self.episodes
        if (episodes.annealing or episodes.softness) and (self.frozen or episodes.head != "tcds"):
            raise ValueError("episodes.annealing and episodes.softness require episodes.head=tcds and frozen=false")
        if episodes.softness and (self.model.ridge is not None or self.model.pool == "each_photo"):
            raise ValueError("episodes.softness requires model.ridge=null, and a model.pool other than each_photo")
        if episodes.teacher and not episodes.distillation:
            raise ValueError("episodes.teacher requires a loss weight in episodes.distillation")
        return self

    def with_overrides(self, overrides: Iterable[str]) -> "Recipe":
        """Return a copy with each of `overrides` applied. Each is `name=value`, as in `episodes.rate=0.01`."""
        fields = self.model_dump()
        for override in overrides:
            name, separator, value = override.partition("=")
            section_name, _, field_name = name.rpartition(".")
            section = fields.get(section_name) if section_name else fields
            if not separator or not isinstance(section, dict) or field_name not in section:
                valid_names = ", ".join(_list_field_names(fields))
                raise TcldsError(f"{override}: expected NAME=VALUE, where NAME is one of {valid_names}")
            try:
                section[field_name] = json.loads(value)
            except ValueError:
                section[field_name] = value
        try:
            return Recipe.model_validate(fields)
        except ValidationError as error:
            details = error.errors()[0]
            location = f"{'.'.join(map(str, details['loc']))}={details['input']}: " if details["loc"] else ""
            raise TcldsError(location + details["msg"].removeprefix("Value error, ")) from error

    def with_max_steps(self, max_steps: int) -> "Recipe":
        """Return a recipe whose phases and schedules are scaled down to at most `max_steps` steps in total."""
        total_steps = self.pretraining.steps + self.episodes.steps
        if max_steps >= total_steps:
            return self
        pretraining_steps = min(max_steps - 1, math.ceil(max_steps * self.pretraining.steps / total_steps))
        episodic_steps = max_steps - pretraining_steps
        return self.with_overrides([f"pretraining.steps={pretraining_steps}", f"episodes.steps={episodic_steps}"])


def _list_field_names(fields: dict[str, Any]) -> list[str]:
    names = []
    for name, value in fields.items():
        names += [f"{name}.{nested_name}" for nested_name in value] if isinstance(value, dict) else [name]
    return names
