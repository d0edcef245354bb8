"""python -m export.build_engine: exports a checkpoint as a bundle, and builds its TensorRT engines if possible."""

import enum
import shlex
from pathlib import Path
from typing import Annotated, Literal

import typer

from tclds_rt.errors import TcldsError
from tclds_rt.terminal import print_message, run_app

app = typer.Typer(add_completion=False)


class Target(str, enum.Enum):
    jetson = "jetson"
    datacenter = "datacenter"
    cpu = "cpu"
    triton = "triton"


@app.command()
def main(
    ckpt: Annotated[str, typer.Option(help="A checkpoint file, a pretrained model's name, or `default`.")],
    out: Annotated[Path, typer.Option(help="The bundle directory, or the model repository for --target triton.")],
    target: Annotated[
        Target | None, typer.Option(help="The deployment platform. Default: jetson on a Jetson, otherwise datacenter.")
    ] = None,
) -> None:
    """Export a checkpoint as a bundle, compare it with PyTorch, and build this machine's TensorRT engines."""
    from export import triton_repository
    from export.bundling import export_bundle
    from tclds_rt.backends.factory import BackendOptions, open_backend
    from tclds_rt.backends.gpu.device import UnavailableError
    from tclds_rt.backends.gpu.jetson import is_jetson
    from tclds_rt.bundle.loading import copy_detector, open_pretrained_detector
    from tclds_rt.tasks.classification.head import ClassifierHead
    from training.checkpoint import load_checkpoint
    from training.prior import has_fitted_prior

    host_target: Literal[Target.jetson, Target.datacenter] = Target.jetson if is_jetson() else Target.datacenter
    repository = out if target is Target.triton else None
    if target is None or target is Target.triton:
        target = host_target
    model = load_checkpoint(ckpt)
    if not has_fitted_prior(model):
        raise TcldsError(
            f"{ckpt} has no fitted confidence prior, so it would label every image: repeat its training command to "
            f"finish the run, or fit one by adding --init {shlex.quote(ckpt)} --set episodes.steps=0 and a new --out"
        )
    has_detector = bool(model.config.pretrained)
    bundle_directory = out
    if repository:
        triton_repository.check_replaceable(repository, has_detector)
        bundle_directory = triton_repository.get_bundle_directory(repository)
    bundle = export_bundle(model, bundle_directory, target.value)
    if model.config.pretrained:
        copy_detector(open_pretrained_detector(model.config.pretrained), bundle_directory, target.value)
    print_message(f"Wrote the bundle to {bundle_directory}")
    if repository:
        triton_repository.write_models(repository, has_detector)
    if target is Target.cpu:
        return
    reason = f"this machine is not a {target.value} machine"
    if target is host_target:
        options = BackendOptions("tensorrt", ship_engines_to=bundle_directory)
        try:
            backend = open_backend(bundle, options, ClassifierHead(bundle))
        except UnavailableError as error:
            reason = str(error)
        else:
            backend.close()
            print_message(f"Built and checked the {backend.precision} engines for {backend.device_name}")
            return
    print_message(f"No engine was built: {reason}")
    print_message("Copy the directory to the machine with the GPU, and run this command there:")
    print(f"tclds-rt build --model {shlex.quote(str(bundle_directory))}")


if __name__ == "__main__":
    run_app(app)
