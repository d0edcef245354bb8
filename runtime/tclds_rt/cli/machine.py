"""The `build`, `bench` and `doctor` subcommands."""

import dataclasses
from pathlib import Path
from typing import Annotated

import typer

from tclds_rt.cli import options
from tclds_rt.cli.model_options import Device, Model, ModelOptions, Precision, add_model_options
from tclds_rt.cli.printing import print_json, print_result


def build_engines(
    output_directory: Annotated[
        Path | None, typer.Option("--out", help="Write the bundle and its engines here, for identical machines.")
    ] = None,
    with_detector: Annotated[bool, typer.Option("--find", help="Also build the engines that `find` needs.")] = False,
    as_json: options.Json = False,
    model: Model = None,
    device: Device = 0,
    precision: Precision = None,
) -> None:
    """Build and verify the TensorRT engines for this GPU now, instead of on first use. Failed builds are retried."""
    from tclds_rt.backends.factory import BackendOptions, open_backend
    from tclds_rt.bundle.loading import copy_detector, open_bundle, open_detector
    from tclds_rt.bundle.writing import write_bundle
    from tclds_rt.tasks.classification.head import ClassifierHead
    from tclds_rt.tasks.detection.networks import DetectorNetworks

    bundle = open_bundle(model)
    backend_options = BackendOptions(
        "tensorrt", device, precision.value if precision else None, ship_engines_to=output_directory, retry_builds=True
    )
    backend = open_backend(bundle, backend_options, ClassifierHead(bundle))
    backend.close()
    if with_detector:
        DetectorNetworks(open_detector(bundle), backend_options).close()
    if output_directory and output_directory.resolve() != bundle.directory.resolve():
        write_bundle(output_directory, bundle.manifest, bundle.read_all())
        if with_detector:
            copy_detector(open_detector(bundle), output_directory, bundle.manifest.target)
    fields = {
        "gpu": backend.device_name,
        "precision": backend.precision,
        "out": output_directory and str(output_directory),
    }
    print_result(as_json, fields, f"{backend.precision} engines for {backend.device_name} are built and verified")


@add_model_options
def benchmark_model(
    model_options: ModelOptions,
    seconds: Annotated[float, typer.Option(min=0.01, help="The measurement time of each stage.")] = 2.0,
    as_json: options.Json = False,
) -> None:
    """Measure the latency of each stage on a 640 x 480 frame, and the memory use. Uses a temporary gallery."""
    import tempfile

    from tclds_rt.cli.benchmark import run_benchmark

    with tempfile.TemporaryDirectory() as directory:
        gallery = Path(directory, "gallery")
        report = run_benchmark(model_options.open_session, lambda: model_options.open_classifier(gallery), seconds)
    if as_json:
        print_json(dataclasses.asdict(report))
        return
    print(f"{report.backend}\n{'stage':20}{'median ms':>12}{'p99 ms':>12}")
    for stage, latency in report.stages.items():
        print(f"{stage:20}{latency.median_ms:12.3f}{latency.p99_ms:12.3f}")
    print(f"batches: {report.images_per_second:,.0f} images per second\nmemory: {report.memory_mb:,.0f} MB")
    if report.gpu_memory_mb is not None:
        print(f"GPU memory used by all processes: {report.gpu_memory_mb:,.0f} MB")


def diagnose_machine(as_json: options.Json = False, device: Device = 0) -> None:
    """Check the GPU, driver, JetPack, TensorRT, ONNX Runtime, CPU engine and OpenCV, and print a fix for each error."""
    from tclds_rt.cli.diagnosis import run_diagnostics

    diagnostics = run_diagnostics(device)
    for diagnostic in diagnostics:
        text = f"{'FAULT' if diagnostic.fix else 'ok':6}{diagnostic.subject:14}{diagnostic.state}"
        if diagnostic.fix:
            text += f". Fix: {diagnostic.fix}"
        print_result(as_json, dataclasses.asdict(diagnostic), text)
    raise typer.Exit(1 if any(diagnostic.fix for diagnostic in diagnostics) else 0)
