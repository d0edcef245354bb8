"""A pretrained model's detector. Its backbone is frozen, so all models adapted from that model share it."""

from pathlib import Path

import safetensors.torch
import torch
from torch import Tensor, nn

from tclds_rt.bundle.catalogue import PretrainedModel
from tclds_rt.bundle.manifest import DETECTION_FEATURE_COUNT
from tclds_rt.files import write_atomically
from training.checkpoint import get_checkpoint_path, get_checkpoint_tensors
from training.config import create_model_config
from training.finding.backbone import PatchBackbone
from training.finding.head import DetectorHead


class DetectorNet(nn.Module):
    """The detector's backbone and head. The background and the calibration load from `weights_path`, if it exists."""

    prior: Tensor
    """(features + 1,): the calibration coefficients."""

    def __init__(self, model: PretrainedModel) -> None:
        super().__init__()
        self.pretrained_model = model.detector_model
        self.backbone = PatchBackbone(self.pretrained_model)
        self.head = DetectorHead(create_model_config(self.pretrained_model.backbone), self.backbone.width)
        self.register_buffer("prior", torch.zeros(DETECTION_FEATURE_COUNT + 1))
        if self.weights_path.exists():
            self.load_state_dict(safetensors.torch.load_file(self.weights_path), strict=False)
        self.eval()

    @property
    def weights_path(self) -> Path:
        return get_checkpoint_path(self.pretrained_model).with_suffix(".finder.safetensors")

    def forward(self, pixels: Tensor) -> Tensor:
        return self.backbone(pixels)

    def save_weights(self) -> None:
        """Write the fitted tensors to `weights_path`."""
        write_atomically(self.weights_path, safetensors.torch.save(get_checkpoint_tensors(self)))
