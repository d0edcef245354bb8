from pathlib import Path

import numpy as np
import pytest
import torch

from tclds_rt.images.reading import load_image
from training.checkpoint import load_checkpoint
from training.presets import RECIPES

CHECKPOINT_DIRECTORY = Path(__file__).parents[2] / "checkpoints"

pytestmark = pytest.mark.parametrize("recipe_name", ["conv4", "conv4-refit"])


@pytest.fixture
def checkpoint_path(recipe_name):
    return CHECKPOINT_DIRECTORY / f"{recipe_name}-miniimagenet.ckpt"


def test_checkpoint_is_small_and_matches_recipe(checkpoint_path, recipe_name):
    assert checkpoint_path.stat().st_size < 1_000_000
    assert load_checkpoint(checkpoint_path).config == RECIPES[recipe_name].model


def test_checkpoint_classifies_sample_images(checkpoint_path, load_sample_image):
    model = load_checkpoint(checkpoint_path)
    names = ["astronaut", "chelsea", "rocket", "grass", "brick"]
    images = [load_image(load_sample_image(name, view), 84) for name in names for view in (0, 1)]
    support, queries = model(torch.from_numpy(np.stack(images))).unflatten(0, (-1, 2)).unbind(1)
    assert model.head(support.unsqueeze(1), queries).logits.argmax(-1).tolist() == [0, 1, 2, 3, 4]
