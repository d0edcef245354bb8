"""A PyTorch implementation of the runtime's back-end protocol, for a model that has not been exported."""

from collections.abc import Iterable, Iterator, Sequence

import numpy as np
import torch
from torch import Tensor

from tclds_rt.backends.base import ScoreInputs, Scores
from tclds_rt.backends.head_graphs import rank_scores
from tclds_rt.bundle.reading import Bundle, InMemoryBundle
from tclds_rt.images.crops import NetworkInput, Preprocessor
from tclds_rt.images.frames import Pixels
from tclds_rt.recognition.session import InferenceSession
from training.adapting.feature_cache import FeatureCache
from training.head.evidence import score_episode
from training.model import TCDSNet


class TorchBackend:
    """Computes the outputs that a bundle of `model` would, from the backbone features in `feature_cache`."""

    name = "pytorch"
    precision = "fp32"
    device_name = "CPU"
    batch_size = 128

    def __init__(self, model: TCDSNet, feature_cache: FeatureCache) -> None:
        self._model = model
        self._feature_cache = feature_cache
        self._preprocessor = Preprocessor(model.config.image_size)
        self._support: list[Tensor] = []

    @torch.no_grad()
    def extract_descriptors(self, images: Iterable[Pixels]) -> np.ndarray:
        return self._model.compute_descriptors(self._feature_cache.get_features(images).float()).numpy()

    def set_score_inputs(self, score_inputs: ScoreInputs) -> None:
        """Set the support descriptors from `score_inputs`, which `pack_support` returned."""
        image_counts = score_inputs.per_class["image_counts"].tolist()
        self._support = list(torch.from_numpy(score_inputs.shared["support"]).split(image_counts))

    def compute_scores(self, inputs: Iterable[NetworkInput]) -> Iterator[np.ndarray]:
        if images := list(map(self._preprocessor.prepare_on_host, inputs)):
            with torch.no_grad():
                outputs = score_episode(
                    self._model.head, self._support, torch.from_numpy(self.extract_descriptors(images))
                )
            scores = Scores(*(tensor.numpy() for tensor in outputs.to_tuple()))
            yield rank_scores(scores, self._model.head.prior.numpy())

    def close(self) -> None:
        """Do nothing: the feature cache belongs to the caller."""


def pack_support(support: Sequence[np.ndarray]) -> ScoreInputs:
    """Return the score inputs of a `TorchBackend`, from each class's `support` descriptors (P, rows, d)."""
    image_counts = np.array([len(descriptors) for descriptors in support])
    return ScoreInputs(per_class={"image_counts": image_counts}, shared={"support": np.concatenate(support)})


def open_torch_session(model: TCDSNet, feature_cache: FeatureCache) -> InferenceSession[Bundle]:
    """Return a session that runs `model` on a `TorchBackend`. It holds no resources other than `feature_cache`."""
    bundle = feature_cache.pretrained_bundle
    geometry = {
        "image_size": model.config.image_size,
        "regions": model.backbone.regions,
        "patches": model.backbone.patches,
    }
    network: Bundle = InMemoryBundle(bundle.directory, bundle.manifest.model_copy(update=geometry), files={})
    session = InferenceSession(network, log_backend=False)
    session.activate(TorchBackend(model, feature_cache))
    return session
