"""The schemas of `manifest.json`. Field names are part of the file format, which docs/formats.md describes."""

import hashlib
from collections.abc import Mapping, Sequence
from typing import Annotated, Literal, TypeAlias, TypeVar

from pydantic import BaseModel, ConfigDict, Field, field_validator, model_validator

from tclds_rt.images.views import View

FORMAT_VERSION = 2
CONFIDENCE_FEATURE_COUNT = 11  # The inputs of the confidence regressions that every classifier has.
PATCH_FEATURE_COUNT = 7  # The additional inputs of a classifier with patches.
DETECTION_FEATURE_COUNT = 3

Precision: TypeAlias = Literal["fp32", "fp16", "int8"]
Target: TypeAlias = Literal["jetson", "datacenter", "cpu"]
_Fraction = Annotated[float, Field(ge=0, le=1)]
FileName = Annotated[str, Field(pattern=r"^[a-z0-9][a-z0-9._-]{0,99}$")]  # Rules out path traversal.
ManifestT = TypeVar("ManifestT", bound="BaseManifest")


class _StrictModel(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)


class StoredFile(_StrictModel):
    """The size in bytes and the digest of one file of a bundle."""

    size: int = Field(ge=0)
    sha256: str


class BaseManifest(_StrictModel):
    """The fields that the manifests of classifiers and detectors share."""

    version: int = Field(default=1, ge=1, le=FORMAT_VERSION, strict=True)
    backbone: str
    fingerprint: str
    """Models with equal fingerprints give comparable descriptors, in any precision and on any machine."""
    target: Target
    descriptor_width: int = Field(ge=1, le=8192)
    cpu_precision: Literal["fp32", "int8"] = "fp32"
    gpu_precision: Precision = "fp16"
    beyond_fp16: list[str] = []
    """The tensors that calibration found too large for FP16. Their layers stay in FP32."""
    files: dict[FileName, StoredFile] = {}

    def with_files(self: ManifestT, files: Mapping[str, bytes]) -> ManifestT:
        """Return a copy that lists exactly `files`, which maps file names to contents."""
        stored_files = {
            name: StoredFile(size=len(content), sha256=hashlib.sha256(content).hexdigest())
            for name, content in sorted(files.items())
        }
        return self.model_copy(update={"files": stored_files})


class PatchLayout(_StrictModel):
    """The layout of the patch descriptors, which follow the regions in a backbone's output, in row-major order."""

    grid: int = Field(ge=2, le=128)
    """The number of patches along each axis."""
    width: int = Field(ge=4, le=1024)
    """The dimension of one patch descriptor."""
    turns: list[Annotated[int, Field(ge=1, le=3)]] = Field(max_length=3)
    """The counterclockwise rotations, in multiples of 90 degrees, at which each image is also enrolled."""

    def count_rows(self, descriptor_width: int) -> int:
        """Return the number of rows of `descriptor_width` values that the packed patch descriptors occupy."""
        return -(-(self.grid**2 * self.width) // descriptor_width)


def get_coefficient_shape(has_patches: bool) -> tuple[int, int]:
    """Return the shape of `Manifest.prior`, which depends on `has_patches`: (regressions, features + 1)."""
    if has_patches:
        return 3, CONFIDENCE_FEATURE_COUNT + PATCH_FEATURE_COUNT + 1
    return 2, CONFIDENCE_FEATURE_COUNT + 1


class Manifest(BaseManifest):
    """The manifest of a classifier's bundle."""

    format: Literal["tclds-bundle"] = "tclds-bundle"
    image_size: int = Field(ge=1, le=1024)
    preprocessing: Literal["whole frame, squeezed, RGB, uint8"] = "whole frame, squeezed, RGB, uint8"
    regions: list[tuple[_Fraction, _Fraction, _Fraction, _Fraction]] = Field(min_length=1)
    """The box of each region descriptor, in normalized coordinates."""
    views: list[View] = Field(min_length=1, max_length=32)
    """The views of each image that are enrolled. The first is the full frame."""
    second_look: bool
    """Whether zoom refinement is enabled."""
    prior: list[list[float]]
    """The calibration coefficients: one logistic regression in each row, with the bias last."""
    patches: PatchLayout | None = None
    """Added in version 2."""

    @property
    def patch_row_count(self) -> int:
        """The number of rows of packed patch descriptors in the backbone's output."""
        return self.patches.count_rows(self.descriptor_width) if self.patches else 0

    @property
    def turns(self) -> Sequence[int]:
        """The rotations in `PatchLayout.turns`. A model without patches has none."""
        return self.patches.turns if self.patches else ()

    @property
    def enrolled_descriptor_shape(self) -> tuple[int, int]:
        """The shape of an enrolled image's descriptors: the full view's output, then each other view's regions."""
        return (len(self.views) + len(self.turns)) * len(self.regions) + self.patch_row_count, self.descriptor_width

    @model_validator(mode="after")
    def _check_coefficient_shape(self) -> "Manifest":
        row_count, column_count = get_coefficient_shape(self.patches is not None)
        if [len(row) for row in self.prior] != [column_count] * row_count:
            raise ValueError(f"prior must have {row_count} rows of {column_count} numbers")
        return self

    @field_validator("views")
    @classmethod
    def _check_view_bounds(cls, views: list[View]) -> list[View]:
        if not all(0 < view.scale <= 1 and 0 <= view.center_x <= 1 and 0 <= view.center_y <= 1 for view in views):
            raise ValueError("each view's scale must be in (0, 1], and its center coordinates in [0, 1]")
        return views


class DetectorManifest(BaseManifest):
    """The manifest of a detector."""

    format: Literal["tclds-finder"] = "tclds-finder"
    patch: int = Field(ge=1, le=64)
    """The patch size in pixels."""
    position_grid: int = Field(ge=2, le=256)
    """The number of the backbone's position embeddings along each axis."""
    prior: list[float] = Field(min_length=DETECTION_FEATURE_COUNT + 1, max_length=DETECTION_FEATURE_COUNT + 1)
    """The calibration coefficients: one logistic regression, with the bias last."""
