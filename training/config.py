"""The configuration from which a model is built. A checkpoint stores it."""

from typing import Any, Literal

from pydantic import BaseModel, ConfigDict, Field, field_validator, model_validator

from tclds_rt.bundle.catalogue import MODELS_BY_BACKBONE, PretrainedModel

_MIN_PATCH_MODEL_IMAGE_SIZE = 112


class ModelConfig(BaseModel):
    """A model's architecture and head settings. The field names are stored in checkpoints, and are `--set` options."""

    model_config = ConfigDict(frozen=True, extra="forbid")

    backbone: str
    image_size: int = Field(ge=28, le=1024)
    """The width and height of the input, in pixels."""
    keep: float = Field(gt=0, le=1)
    """K, the top-k ratio: the fraction of a descriptor pool that is selected."""
    pool: Literal["all_shots", "shot_mean", "each_photo"]
    """The pool to select from: all of a class's descriptors, their position-wise mean over shots, or each image's."""
    gate: Literal["threshold", "best_regions", "none"]
    """How a query's descriptors are weighted: by the paper's learned gate, by rank, or equally."""
    ridge: float | None = Field(default=None, gt=0)
    """Whiten by the selected descriptors' scatter plus `ridge` * I / d. None uses the paper's plain cosine."""
    between_classes: float = Field(default=1, ge=0, le=1)
    """The weight of the between-class scatter. The within-class scatter has weight 1."""
    query_scaling: float = Field(default=0, ge=0, le=1)
    """A query's whitened descriptors are divided by their norm to this power. At 1, similarity is a cosine."""
    prior_classes: float = Field(default=0, ge=0)
    """The number of classes that the background descriptor counts as, in SIM_inter and in the whitening center."""
    patches: bool = False
    """Whether patch descriptors separate objects from their context, and distinguish similar classes."""
    region_weight: float = Field(default=1, gt=0)
    """The weight of the region scores relative to the patch votes. Adaptation fits it."""

    @field_validator("backbone")
    @classmethod
    def _validate_backbone(cls, backbone: str) -> str:
        if backbone not in _DEFAULTS_BY_BACKBONE:
            raise ValueError(f"must be one of {', '.join(_DEFAULTS_BY_BACKBONE)}")
        return backbone

    @model_validator(mode="after")
    def _validate_patches(self) -> "ModelConfig":
        is_supported = self.pretrained and self.pool == "each_photo" and self.image_size >= _MIN_PATCH_MODEL_IMAGE_SIZE
        if self.patches and not is_supported:
            raise ValueError(
                "patches=true requires a pretrained backbone, pool=each_photo and "
                f"image_size >= {_MIN_PATCH_MODEL_IMAGE_SIZE}: set patches=false"
            )
        return self

    @property
    def pretrained(self) -> PretrainedModel | None:
        """The pretrained model whose frozen weights the backbone uses, if any."""
        return MODELS_BY_BACKBONE.get(self.backbone)


_PRETRAINED_DEFAULTS = {
    "keep": 0.5,
    "pool": "each_photo",
    "gate": "best_regions",
    "ridge": 0.5,
    "between_classes": 0.2,
    "query_scaling": 0.5,
    "prior_classes": 0.25,
    "patches": True,
}
_DEFAULTS_BY_BACKBONE: dict[str, dict[str, Any]] = {
    "conv4": {"image_size": 84, "keep": 0.02, "pool": "all_shots", "gate": "threshold"},
    "resnet12": {"image_size": 84, "keep": 0.05, "pool": "shot_mean", "gate": "threshold"},
    **{name: {"image_size": model.image_size, **_PRETRAINED_DEFAULTS} for name, model in MODELS_BY_BACKBONE.items()},
}


def create_model_config(backbone: str, **overrides: Any) -> ModelConfig:
    """Return the default configuration of `backbone`, with the fields in `overrides` replaced."""
    return ModelConfig(backbone=backbone, **(_DEFAULTS_BY_BACKBONE[backbone] | overrides))
