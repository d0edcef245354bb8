"""The registry of pretrained models. Each model's properties are defined in one record."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TypeAlias

MergeSchedule: TypeAlias = Mapping[int, float]
"""By block index: the fraction of all patch tokens that the CPU's INT8 graphs merge after that block's attention."""

# Resolved, because some installers create a symbolic link to each file of a package.
_TEMPLATES_DIRECTORY = Path(__file__).resolve().parent / "templates"


@dataclass(frozen=True)
class PretrainedModel:
    """A published backbone, with the source of its weights and its input format."""

    name: str
    """The value of `--model` and `--ckpt`."""
    backbone: str
    """The backbone's name in checkpoints, manifests and recipes."""
    repository: str
    """The Hugging Face repository of the weights, which are in timm's format."""
    revision: str
    sha256: str
    """The digest of the weights file."""
    size_mb: int
    """The size of the weights file."""
    width: int
    """The embedding dimension."""
    merge_schedule: MergeSchedule
    patch_size: int = 14
    image_size: int = 224
    mean: tuple[float, float, float] = (0.485, 0.456, 0.406)
    std: tuple[float, float, float] = (0.229, 0.224, 0.225)
    license_name: str = "Apache 2.0"
    former_fingerprints: tuple[str, ...] = ()
    """The model's fingerprints in earlier releases, which identify the galleries that those releases wrote."""
    detector_source: "PretrainedModel | None" = None
    """A model with the same weights whose detector this one shares. A detector does not depend on `image_size`."""

    @property
    def template_directory(self) -> Path:
        """The shipped bundle, which lacks the published weights."""
        return _TEMPLATES_DIRECTORY / self.name

    @property
    def detector_model(self) -> "PretrainedModel":
        """The model under whose name the detector is fitted, exported and cached."""
        return self.detector_source or self

    @property
    def detector_template_directory(self) -> Path:
        """The shipped detector, which lacks the published weights."""
        return _TEMPLATES_DIRECTORY / f"{self.detector_model.name}-finder"


_SMALL = PretrainedModel(
    name="small",
    backbone="dinov2",
    repository="timm/vit_small_patch14_dinov2.lvd142m",
    revision="4610ca143709d58a633b6397a74412c2c3842454",
    sha256="04d27f3400d059fc0cfd7d17dd1909a75bf3ea8fb3eeb48b97cb99e57ee20081",
    size_mb=88,
    width=384,
    merge_schedule={5: 3 / 16, 7: 5 / 32},
    former_fingerprints=("97e3f39f0e15f3d5d1952086a8ce434c",),
)
_BASE = PretrainedModel(
    name="base",
    backbone="dinov2-base",
    repository="timm/vit_base_patch14_dinov2.lvd142m",
    revision="4685c99dabffe5affac90bd99dbffd25801ae58d",
    sha256="55cbb5d887b336d430e649c277b85a1429e724871f9d02ac16203235886d8c7b",
    size_mb=346,
    width=768,
    merge_schedule={7: 3 / 16},
)
# Its 121 patches have too little redundancy to merge.
_FAST = replace(
    _SMALL,
    name="fast",
    backbone="dinov2-fast",
    image_size=154,
    merge_schedule={},
    former_fingerprints=(),
    detector_source=_SMALL,
)

MODELS_BY_NAME = {model.name: model for model in (_SMALL, _BASE, _FAST)}
DEFAULT = _SMALL
MODELS_BY_BACKBONE = {model.backbone: model for model in MODELS_BY_NAME.values()}
