"""Runs a pretrained model's frozen backbone once per image, and caches the features in memory and on disk."""

import hashlib
import io
from collections.abc import Iterable
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from tclds_rt.backends.factory import BackendOptions
from tclds_rt.bundle.loading import open_bundle
from tclds_rt.files import write_atomically
from tclds_rt.images.frames import Pixels
from tclds_rt.tasks.classification.pipeline import open_session
from training.checkpoint import load_checkpoint
from training.model import TCDSNet


class FeatureCache:
    """Serves `model` and copies of it that differ only in the transformation layer and the head.

    The files in `directory` let a resumed run reuse the features.
    """

    def __init__(self, model: TCDSNet, directory: Path) -> None:
        assert model.config.pretrained
        self.image_size = model.config.image_size
        self.pretrained_bundle = open_bundle(model.config.pretrained.name)
        self._session = open_session(self.pretrained_bundle, BackendOptions("cpu", threads=torch.get_num_threads()))
        self._model = model
        self._uses_bundle = _can_use_pretrained_descriptors(model)
        # An interrupted run of another model may have left its features in `directory`.
        digest = hashlib.sha256(f"{self.pretrained_bundle.manifest.fingerprint} {self._uses_bundle}".encode())
        digest.update(model.get_buffer("backbone.projection").numpy().tobytes())
        self._directory = directory / digest.hexdigest()[:16]
        self._directory.mkdir(parents=True, exist_ok=True)
        self._features_by_key: dict[str, np.ndarray] = {}

    def get_features(self, images: Iterable[Pixels]) -> Tensor:
        """Return the FP16 features (B, r, d) of `images`, which are the input of `TCDSNet.compute_descriptors`."""
        return torch.from_numpy(np.stack([self._load_or_extract(image) for image in images]))

    def close(self) -> None:
        self._session.close()

    def _load_or_extract(self, image: Pixels) -> np.ndarray:
        image = np.ascontiguousarray(image)
        key = hashlib.sha256(image.data).hexdigest()[:32]
        if key not in self._features_by_key:
            path = self._directory / f"{key}.npy"
            try:
                features = np.load(path)
            except (OSError, ValueError, EOFError):
                features = self._run_backbone(image).astype(np.float16)
                np.save(buffer := io.BytesIO(), features)
                write_atomically(path, buffer.getvalue())
            self._features_by_key[key] = features
        return self._features_by_key[key]

    @torch.no_grad()
    def _run_backbone(self, image: Pixels) -> np.ndarray:
        if self._uses_bundle:
            return self._session.extract_descriptors([image])[0]
        return self._model.extract_features(torch.tensor(image)[None])[0].numpy()


def _can_use_pretrained_descriptors(model: TCDSNet) -> bool:
    """Return whether the pretrained bundle's unit descriptors can serve as the features of `model`.

    They can if the transformation layer has no bias, because its normalized output then ignores the input's norm.
    """
    assert model.config.pretrained
    pretrained_model = load_checkpoint(model.config.pretrained.name)
    state = model.backbone.state_dict()
    pretrained_state = pretrained_model.backbone.state_dict()
    return (
        model.config.image_size == pretrained_model.config.image_size
        and not any(tensor.any() for tensor in (pretrained_state["transform.weight"], state["transform.bias"]))
        and all(torch.equal(state[name], pretrained_state[name]) for name in ("transform.bias", "projection", "offset"))
    )
