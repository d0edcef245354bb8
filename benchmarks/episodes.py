"""python benchmarks/episodes.py --data MINI: training throughput, against a DataLoader loop with the N x N head.

Every row trains Conv-4 on 5-way 5-shot episodes with 15 queries per class, K = 2% and the paper's gate.
"""

import csv
import os
import random
import tempfile
import time
from pathlib import Path
from typing import Annotated

import torch
import typer
from PIL import Image
from torch import Tensor
from torch.nn.functional import cross_entropy
from torch.utils.data import DataLoader, Dataset
from torchvision import transforms

from tclds_rt.images.layouts import PathsByClass
from tclds_rt.terminal import run_app
from training.data.layouts import find_layout
from training.data.training_data import TrainingData
from training.devices import select_device
from training.model import TCDSNet
from training.presets import RECIPES
from training.run import train_model

RECIPE = RECIPES["conv4-mini-5shot"]
EPISODE_SHAPE = RECIPE.episodes
app = typer.Typer(add_completion=False)


class ImageFileDataset(Dataset):
    """Augmented images, indexed by path."""

    transform = transforms.Compose(
        [
            transforms.RandomResizedCrop(RECIPE.model.image_size, scale=(0.4, 1)),
            transforms.RandomHorizontalFlip(),
            transforms.ColorJitter(0.4, 0.4, 0.4),
            transforms.PILToTensor(),
        ]
    )

    def __getitem__(self, path: Path) -> Tensor:
        return self.transform(Image.open(path).convert("RGB"))


def compute_naive_logits(model: TCDSNet, support: Tensor, queries: Tensor) -> Tensor:
    """Return logits (B, C) for `support` (C, P, m, d) and `queries` (B, m, d), computing every pairwise cosine."""
    pools = support.flatten(1, 2)
    way, pool_size = pools.shape[:2]
    with torch.no_grad():
        class_sums = (pools.flatten(0, 1) @ pools.flatten(0, 1).T).view(way, pool_size, way, pool_size).sum(-1)
        same_class_sums = class_sums.diagonal(dim1=0, dim2=2).T
        intra_class = (same_class_sums - 1) / (pool_size - 1)
        inter_class = (class_sums.sum(-1) - same_class_sums) / (pool_size * (way - 1))
        scores = torch.sigmoid(intra_class.softmax(1) / inter_class.softmax(1))
        top_indices = scores.topk(int(model.config.keep * pool_size)).indices
    selected = pools.take_along_dim(top_indices.unsqueeze(-1), 1)
    similarity = torch.einsum("bmd,ckd->bmck", queries, selected).mean(-1)
    gate = model.head.gate(similarity, queries, selected.mean((0, 1)))
    return model.head.log_scale.exp() * (gate * similarity).sum(1) / gate.sum(1)


def measure_baseline_throughput(classes: PathsByClass, episode_count: int) -> float:
    """Return episodes per second with one DataLoader worker per core, after `episode_count` warm-up episodes."""
    device = select_device()
    images_per_class = EPISODE_SHAPE.shot + EPISODE_SHAPE.queries

    def sample_paths() -> list[Path]:
        episode_classes = random.sample(list(classes.values()), EPISODE_SHAPE.way)
        return [path for paths in episode_classes for path in random.sample(paths, images_per_class)]

    loader = DataLoader(
        ImageFileDataset(),
        batch_sampler=[sample_paths() for _ in range(2 * episode_count)],
        num_workers=os.cpu_count() or 1,
        pin_memory=device.type == "cuda",
    )
    model = TCDSNet(RECIPE.model).to(device)
    targets = EPISODE_SHAPE.create_targets(device)
    optimizer = torch.optim.Adam(model.parameters())
    end_times = []
    for images in loader:
        descriptors = model(images.to(device, non_blocking=True).permute(0, 2, 3, 1))
        descriptors = descriptors.unflatten(0, (1, EPISODE_SHAPE.way, images_per_class))
        support, queries = EPISODE_SHAPE.split_support_and_queries(descriptors)
        loss = cross_entropy(compute_naive_logits(model, support[0], queries[0]), targets)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        loss.item()  # Synchronizes with the device.
        end_times.append(time.perf_counter())
    return episode_count / (end_times[-1] - end_times[episode_count - 1])


def measure_tclds_throughput(data: TrainingData, episode_count: int, batch_size: int, is_compiled: bool) -> float:
    """Return episodes per second in the second of two validation intervals, as logged by the real training loop."""
    step_count = max(1, episode_count // batch_size)
    overrides = [
        f"episodes.steps={2 * step_count}",
        f"episodes.batch={batch_size}",
        f"validate_every={step_count}",
        f"compile={is_compiled}",
        "validation_episodes=1",
    ]
    with tempfile.TemporaryDirectory() as directory:
        train_model(RECIPE.with_overrides(overrides), data, Path(directory))
        *_, last_row = csv.DictReader(Path(directory, "metrics.csv").read_text().splitlines())
    return step_count * batch_size / float(last_row["seconds"])


@app.command()
def main(
    data_directory: Annotated[Path, typer.Option("--data", help="miniImageNet.")],
    episode_count: Annotated[int, typer.Option("--episodes", min=1, help="Number of timed episodes per row.")] = 240,
) -> None:
    data = TrainingData(data_directory, RECIPE.with_overrides(["validation_photos=6"]))
    throughputs = {
        "tclds, one episode per step": measure_tclds_throughput(data, episode_count, 1, is_compiled=False),
        "tclds, three episodes per step, compiled": measure_tclds_throughput(data, episode_count, 3, is_compiled=True),
    }
    # The baseline runs last, so that it has the same cuDNN tuning.
    baseline = measure_baseline_throughput(find_layout(data_directory).splits["train"], episode_count)
    print(torch.cuda.get_device_name() if torch.cuda.is_available() else "CPU", f"with {os.cpu_count()} cores")
    for name, throughput in {"DataLoader, naive head": baseline, **throughputs}.items():
        print(f"{name:40} {throughput:8.2f} episodes/s {throughput / baseline:5.1f}x")


if __name__ == "__main__":
    run_app(app)
