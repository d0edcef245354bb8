"""Relational distillation: a student learns a teacher's similarities between images, at any embedding width."""

from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from training.checkpoint import load_checkpoint
from training.data.samples import LabeledSamples
from training.seen_classes import SeenClasses

_TEMPERATURE = 0.1
_MASKED_LOGIT = -1e4


class TeacherOutputs(NamedTuple):
    embeddings: Tensor
    """(N, d): the mean descriptor of each training image, without augmentation."""
    seen_classes: SeenClasses
    """The classes that the teacher was trained or validated on."""


def compute_teacher_outputs(checkpoint: str | Path, images: LabeledSamples, device: torch.device) -> TeacherOutputs:
    """Embed `images` on `device` with the model in `checkpoint`."""
    model = load_checkpoint(checkpoint).to(device)

    def embed_images(pixels: Tensor) -> Tensor:
        resized = functional.interpolate(pixels.permute(0, 3, 1, 2).float(), model.config.image_size, mode="bicubic")
        with torch.autocast("cuda", torch.float16, enabled=pixels.is_cuda):
            rows = model(resized.clamp(0, 255).permute(0, 2, 3, 1))
        return rows[:, : len(model.backbone.regions)].mean(1)  # Any further rows are packed patches.

    embeddings = images.compute_embeddings(embed_images, device, "Embedding with the teacher")
    return TeacherOutputs(embeddings.items.to(device), model.seen_classes)


def compute_relation_loss(student: Tensor, teacher: Tensor) -> Tensor:
    """Return the KL divergence between each image's neighbor distributions under `teacher` and under `student`.

    Both are embeddings (B, width), and their widths may differ.
    """
    with torch.autocast(student.device.type, enabled=False):
        student_distribution = _compute_neighbor_log_softmax(student)
        teacher_distribution = _compute_neighbor_log_softmax(teacher)
        return functional.kl_div(student_distribution, teacher_distribution, reduction="batchmean", log_target=True)


def _compute_neighbor_log_softmax(embeddings: Tensor) -> Tensor:
    normalized = functional.normalize(embeddings.float() - embeddings.float().mean(0), dim=-1)
    diagonal = torch.eye(len(normalized), dtype=torch.bool, device=normalized.device)
    return (normalized @ normalized.T / _TEMPERATURE).masked_fill(diagonal, _MASKED_LOGIT).log_softmax(-1)
