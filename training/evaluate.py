"""python -m training.evaluate: measures the few-shot accuracy of a checkpoint, or of a bundle in the runtime."""

import json
from contextlib import closing
from dataclasses import asdict
from pathlib import Path
from typing import Annotated, Literal

import torch
import typer
from torch import Tensor

from tclds_rt.backends.factory import BackendOptions
from tclds_rt.bundle.reading import Bundle, DamagedBundleError
from tclds_rt.errors import TcldsError
from tclds_rt.tasks.classification.head import ClassifierHead
from tclds_rt.tasks.classification.pipeline import open_session
from tclds_rt.terminal import print_message, run_app
from training.checkpoint import load_checkpoint
from training.data.layouts import PathsByClass, Split, find_layout
from training.data.samples import check_class_sizes, decode_images, limit_images_per_class
from training.devices import select_device
from training.model import TCDSNet
from training.options import DATA_HELP
from training.protocol import EvaluationProtocol, FewShotMetrics, measure_accuracy
from training.seen_classes import SEEN_CLASSES_FILE, SeenClasses

app = typer.Typer(add_completion=False)


def select_evaluation_classes(
    root: Path,
    split: Split | Literal["all"] | None,
    protocol: EvaluationProtocol,
    seen_classes: SeenClasses | None = None,
) -> tuple[str, PathsByClass]:
    """Return the name and the classes of `split` of the data set in `root`. Test classes exclude `seen_classes`.

    A `split` of None means test, or all classes if an automatic test split has fewer than `protocol.way`.
    """
    original_layout = find_layout(root)
    layout = seen_classes.reassign_splits(original_layout) if seen_classes else original_layout
    excluded_names = original_layout.splits["test"].keys() - layout.splits["test"].keys()
    if split in (None, "test") and excluded_names:
        names = ", ".join(map(repr, sorted(excluded_names)))
        print_message(f"Excluded from the test split, because training has seen them: {names}")
    if split is None:
        split = "test"
        test_class_count = len(layout.splits["test"])
        if layout.is_auto_split and test_class_count < protocol.way <= len(layout.classes):
            split = "all"
            print_message(
                f"warning: {root} has only {test_class_count} held-out test classes, so all {len(layout.classes)} are "
                "used. The accuracy is overestimated if the model was trained on this directory"
            )
    classes = layout.classes if split == "all" else layout.splits[split]
    if len(classes) < protocol.way:
        raise TcldsError(
            f"{root}: {protocol.way}-way episodes require {protocol.way} classes, but the split {split!r} has "
            f"{len(classes)}: lower --way, or add classes"
        )
    check_class_sizes(classes, protocol.shot)
    return split, classes


def evaluate_checkpoint(model: TCDSNet, classes: PathsByClass, protocol: EvaluationProtocol) -> FewShotMetrics:
    """Return the accuracy of `model` in PyTorch, on the episodes of `classes` that `protocol` defines."""
    device = select_device()
    model.to(device)
    descriptors = decode_images(classes, model.config.image_size).compute_embeddings(model, device, "Embedding")
    return measure_accuracy(model.head, descriptors, protocol, device, "Episodes")


def evaluate_bundle(
    bundle: Bundle, classes: PathsByClass, protocol: EvaluationProtocol, options: BackendOptions
) -> FewShotMetrics:
    """Return the accuracy of `bundle` on the back end in `options`, on the same episodes as `evaluate_checkpoint`."""
    cpu = torch.device("cpu")
    with closing(open_session(bundle, options)) as session:
        head = ClassifierHead(bundle)

        def extract_descriptors(pixels: Tensor) -> Tensor:
            return torch.from_numpy(session.extract_descriptors(pixels.numpy()))

        def score_episodes(support: Tensor, queries: Tensor) -> tuple[Tensor, None]:
            probabilities = []
            for episode_support, episode_queries in zip(support.numpy(), queries.numpy(), strict=True):
                scores = head.score(episode_queries, head.fit(list(episode_support)))
                probabilities.append(torch.from_numpy(scores.probabilities))
            return torch.stack(probabilities), None

        images = decode_images(classes, bundle.manifest.image_size)
        descriptors = images.compute_embeddings(extract_descriptors, cpu, "Embedding")
        return measure_accuracy(score_episodes, descriptors, protocol, cpu, "Episodes")


def _read_seen_classes(model: TCDSNet | Bundle) -> SeenClasses | None:
    if isinstance(model, TCDSNet):
        return model.seen_classes
    try:
        return SeenClasses.model_validate_json(model.read(SEEN_CLASSES_FILE)) if SEEN_CLASSES_FILE in model else None
    except ValueError as error:
        raise DamagedBundleError(model.directory, f"{SEEN_CLASSES_FILE} is not a valid list of classes") from error


@app.command()
def main(
    data_directory: Annotated[Path, typer.Option("--data", help=DATA_HELP)],
    checkpoint: Annotated[
        str | None, typer.Option("--ckpt", help="A checkpoint, or a pretrained model's name.", show_default="default")
    ] = None,
    bundle_directory: Annotated[
        Path | None, typer.Option("--model", help="An exported bundle, to evaluate in the runtime.")
    ] = None,
    backend: Annotated[str, typer.Option(help="The runtime's back end. Requires --model.")] = "auto",
    precision: Annotated[str | None, typer.Option(help="The runtime's precision. Requires --model.")] = None,
    way: Annotated[int, typer.Option(min=2, help="Classes per episode.")] = 5,
    shot: Annotated[int, typer.Option(min=1, help="Support images per class.")] = 5,
    queries: Annotated[int, typer.Option(min=1, help="Query images per class.")] = 15,
    episodes: Annotated[int, typer.Option(min=1, help="Episodes per repeat.")] = 10_000,
    repeats: Annotated[int, typer.Option(min=1, help="Number of repeats.")] = 5,
    split: Annotated[Literal["train", "val", "test", "all"] | None, typer.Option(show_default="test")] = None,
    max_images: Annotated[int | None, typer.Option("--photos", min=2, help="Maximum images per class.")] = None,
    seed: Annotated[int, typer.Option(min=0, help="The same seed gives the same episodes.")] = 0,
    as_json: Annotated[bool, typer.Option("--json", help="Print one JSON object.")] = False,
) -> None:
    """Measure accuracy over random episodes, in percent, with a 95% confidence interval."""
    if bundle_directory and checkpoint:
        raise typer.BadParameter("--ckpt and --model are mutually exclusive")
    if not bundle_directory and (backend != "auto" or precision):
        raise typer.BadParameter("--backend and --precision require --model")
    if max_images and max_images <= shot:
        raise typer.BadParameter(f"--photos ({max_images}) must be greater than --shot ({shot})")
    protocol = EvaluationProtocol(way=way, shot=shot, queries=queries, episodes=episodes, repeats=repeats, seed=seed)
    model = Bundle(bundle_directory) if bundle_directory else load_checkpoint(checkpoint or "default")
    split_name, classes = select_evaluation_classes(data_directory, split, protocol, _read_seen_classes(model))
    classes = limit_images_per_class(classes, max_images)
    if isinstance(model, Bundle):
        metrics = evaluate_bundle(model, classes, protocol, BackendOptions(backend, precision=precision))
    else:
        metrics = evaluate_checkpoint(model, classes, protocol)
    if as_json:
        print(json.dumps(asdict(metrics) | protocol.model_dump() | {"split": split_name, "classes": len(classes)}))
    else:
        summary = f"{way}-way {shot}-shot, {repeats} x {episodes} episodes, {len(classes)} {split_name} classes"
        print(f"{metrics}% ({summary})")


if __name__ == "__main__":
    run_app(app)
