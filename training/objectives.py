"""The losses of the two training phases. Each samples its batch from a generator, so a step depends only on a seed."""

from collections.abc import Callable

import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy, normalize

from training.baselines import BASELINE_HEADS, ProtoNetHead
from training.data.augment import augment_images
from training.data.episodes import EpisodeSampler
from training.data.samples import LabeledSamples
from training.distillation import compute_relation_loss
from training.model import TCDSNet
from training.protocol import Scorer
from training.recipe import EpisodicConfig, PhaseConfig, PretrainingConfig, Recipe
from training.relaxation import RelaxedSelection

_INITIAL_CLASS_WEIGHT_STD = 0.1
_INITIAL_DENSE_LOG_SCALE = 2.5
_INITIAL_POOLED_LOG_SCALE = 3.0


def get_descriptor_function(model: TCDSNet, recipe: Recipe) -> Callable[[Tensor], Tensor]:
    """Return the function of `model` that computes descriptors: from features if `recipe.frozen`, else from pixels."""
    return (lambda features: model.compute_descriptors(features.float())) if recipe.frozen else model.forward


class Objective(nn.Module):
    """A training phase's loss. Calling it with a random generator returns the loss of one batch."""

    name: str
    """The phase's field in `Recipe`."""
    phase: PhaseConfig

    def __init__(self, model: TCDSNet, recipe: Recipe, samples: LabeledSamples) -> None:
        super().__init__()
        self.model = model
        self.samples = samples
        self._is_frozen = recipe.frozen
        self._compute_descriptors = get_descriptor_function(model, recipe)
        if recipe.compile and samples.class_sizes.is_cuda and not recipe.frozen:
            self._compute_descriptors = torch.compile(self._compute_descriptors, dynamic=False)

    def get_scorer(self) -> Scorer:
        """Return the head to validate with."""
        raise NotImplementedError

    def set_progress(self, progress: float) -> None:
        """Update any schedule before a step. `progress` is the completed fraction of the phase."""

    def _embed_batch(self, indices: Tensor, generator: torch.Generator) -> Tensor:
        """Return the descriptors of the samples at `indices`. Images are augmented with `generator`."""
        items = self.samples.gather_items(indices)
        if not self._is_frozen:
            with torch.autocast(items.device.type, enabled=False):
                items = augment_images(items, generator)
        return self._compute_descriptors(items)


class PretrainingObjective(Objective):
    """A cosine classifier over the training classes, applied to each descriptor and to each image's mean descriptor."""

    name = "pretraining"
    phase: PretrainingConfig

    def __init__(self, model: TCDSNet, recipe: Recipe, samples: LabeledSamples) -> None:
        super().__init__(model, recipe, samples)
        self.phase = recipe.pretraining
        self._labels = samples.labels
        # These two names are keys in resume.pt. `directions` (C, d) has the classifier's weights.
        class_weights = _INITIAL_CLASS_WEIGHT_STD * torch.randn(len(samples.class_sizes), model.backbone.width)
        self.directions = nn.Parameter(class_weights)
        self.log_scales = nn.Parameter(torch.tensor([_INITIAL_DENSE_LOG_SCALE, _INITIAL_POOLED_LOG_SCALE]))

    def forward(self, generator: torch.Generator) -> Tensor:
        indices = torch.randint(len(self._labels), (self.phase.batch,), generator=generator, device=self._labels.device)
        descriptors = self._embed_batch(indices, generator)
        labels = self._labels[indices]
        dense_weights, pooled_weights = self.log_scales.exp()[:, None, None] * normalize(self.directions, dim=-1)
        loss = (1 - self.phase.dense) * cross_entropy(descriptors.mean(1) @ pooled_weights.T, labels)
        if self.phase.dense:
            dense_logits = descriptors.flatten(0, 1) @ dense_weights.T
            dense_labels = labels[:, None].expand(descriptors.shape[:2]).reshape(-1, 1)
            loss = loss - self.phase.dense * dense_logits.log_softmax(-1).gather(1, dense_labels).mean()
        return loss

    def get_scorer(self) -> Scorer:
        return ProtoNetHead()  # The model's gate is not trained in this phase.


class EpisodicObjective(Objective):
    """The cross-entropy of the head's logits over episodes, plus any distillation loss."""

    name = "episodes"
    phase: EpisodicConfig

    def __init__(self, model: TCDSNet, recipe: Recipe, samples: LabeledSamples, teacher: Tensor | None = None) -> None:
        """For distillation, `teacher` (N, any width) has the teacher's embedding of each of `samples`."""
        super().__init__(model, recipe, samples)
        self._teacher_embeddings = teacher
        if recipe.episodes.annealing or recipe.episodes.softness:
            model.head.selection = RelaxedSelection(model.config, recipe.episodes)
        self.phase = recipe.episodes.model_copy(update={"way": min(recipe.episodes.way, len(samples.class_sizes))})
        # The name puts a baseline's parameters in the optimizer's head group, and is a key in resume.pt.
        self.head = BASELINE_HEADS[self.phase.head]() if self.phase.head in BASELINE_HEADS else None
        self._sampler = EpisodeSampler(samples.class_sizes, self.phase)
        self._targets = self.phase.create_targets(samples.class_sizes.device).repeat(self.phase.batch)

    def forward(self, generator: torch.Generator) -> Tensor:
        indices = self._sampler.sample_episodes(self.phase.batch, generator)
        descriptors = self._embed_batch(indices.flatten(), generator).unflatten(0, indices.shape)
        logits, _ = self.get_scorer()(*self.phase.split_support_and_queries(descriptors))
        loss = cross_entropy(logits.flatten(0, 1), self._targets)
        if self._teacher_embeddings is not None and self.phase.distillation:
            student = descriptors.mean(-2).flatten(0, -2)
            teacher = self._teacher_embeddings[indices.flatten()]
            loss = loss + self.phase.distillation * compute_relation_loss(student, teacher)
        return loss

    def set_progress(self, progress: float) -> None:
        if isinstance(selection := self.model.head.selection, RelaxedSelection):
            selection.progress = progress

    def get_scorer(self) -> Scorer:
        return self.head or self.model.head
