import pytest
import torch
from torch.nn.functional import cross_entropy, normalize

from training.config import create_model_config
from training.data.episodes import EpisodeShape
from training.head import Head

SHAPE = EpisodeShape(way=5, shot=3, queries=4)
WIDTH = 16
OBJECT_COUNT = 4  # Descriptors in each image.
CLUTTER_COUNT = 8


def sample_cluttered_episodes(count):
    """Return `count` episodes. An image's first descriptors show its class, and the others a random class.

    The last channel tells the two kinds apart.
    """
    image_count = SHAPE.shot + SHAPE.queries
    prototypes = torch.randn(count, SHAPE.way, WIDTH)
    clutter = prototypes[torch.arange(count)[:, None, None], torch.randint(SHAPE.way, (count, SHAPE.way, image_count))]
    clutter[:, :, : SHAPE.shot] = 0  # Support images have a plain background.
    objects = prototypes[:, :, None, None].expand(-1, -1, image_count, OBJECT_COUNT, -1)
    descriptors = torch.cat([objects, clutter.unsqueeze(3).expand(-1, -1, -1, CLUTTER_COUNT, -1)], 3)
    descriptors = descriptors + 0.3 * torch.randn_like(descriptors)
    descriptors[..., :OBJECT_COUNT, -1] = -2
    descriptors[..., OBJECT_COUNT:, -1] = 2
    return SHAPE.split_support_and_queries(normalize(descriptors, dim=-1))


@pytest.mark.slow
def test_gate_learns_to_pass_object_and_suppress_clutter():
    torch.manual_seed(0)
    head = Head(create_model_config("conv4", keep=1), WIDTH)
    targets = SHAPE.create_targets(torch.device("cpu"))
    optimizer = torch.optim.Adam(head.parameters(), 0.02)
    held_out = sample_cluttered_episodes(20)
    initial_accuracy = (head(*held_out).logits.argmax(-1) == targets).float().mean()
    for _ in range(150):
        cross_entropy(head(*sample_cluttered_episodes(4)).logits.flatten(0, 1), targets.repeat(4)).backward()
        optimizer.step()
        optimizer.zero_grad()
    logits, gate = head(*held_out)
    assert initial_accuracy < 0.5 < 0.9 < (logits.argmax(-1) == targets).float().mean()
    assert gate[..., :OBJECT_COUNT, :].mean() > 10 * gate[..., OBJECT_COUNT:, :].mean()
