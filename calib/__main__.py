"""python -m calib: calibrates a bundle on real images."""

import dataclasses
import json
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from tclds_rt.terminal import print_message, run_app

if TYPE_CHECKING:
    from calib.confidence import Refit
    from calib.precisions import Calibration

_REPORTED_LAYER_COUNT = 3

app = typer.Typer(add_completion=False)


@app.command()
def main(
    model: Annotated[Path, typer.Option(help="The bundle directory. It is updated in place, unless --out is given.")],
    images: Annotated[Path, typer.Option(help="Representative images, preferably in one subdirectory per class.")],
    out: Annotated[Path | None, typer.Option(help="Write the calibrated bundle to this directory instead.")] = None,
    max_images: Annotated[int, typer.Option(min=8, help="The maximum number of images to use.")] = 256,
    as_json: Annotated[
        bool, typer.Option("--json", help="Print the report as JSON, with every layer's range.")
    ] = False,
) -> None:
    """Build INT8 graphs, check FP16 ranges, adopt each lower precision that agrees with FP32, and refit confidence."""
    from calib.confidence import refit_coefficients
    from calib.precisions import calibrate_precisions
    from calib.samples import load_samples
    from tclds_rt.bundle.detector import DETECTOR_DIRECTORY
    from tclds_rt.bundle.loading import copy_detector, open_detector
    from tclds_rt.bundle.reading import Bundle
    from tclds_rt.bundle.writing import list_replaceable_files, write_bundle

    bundle = Bundle(model)
    output_directory = out or model
    list_replaceable_files(output_directory)  # Fail before the slow steps if the directory cannot be overwritten.
    samples = load_samples(images, bundle.manifest.image_size, max_images)
    calibration = calibrate_precisions(bundle, samples)
    refit = refit_coefficients(bundle, samples)
    manifest = calibration.manifest
    if refit and not refit.rejection_reason:
        manifest = manifest.model_copy(update={"prior": refit.prior})
    write_bundle(output_directory, manifest, calibration.files)
    if out and (model / DETECTOR_DIRECTORY).is_dir():
        copy_detector(open_detector(bundle), out, manifest.target)
    print_message(_format_refit_status(refit))
    if as_json:
        _print_json_report(calibration, refit)
    else:
        _print_precision_report(calibration)
        if refit:
            _print_refit_report(refit)


def _format_refit_status(refit: "Refit | None") -> str:
    from calib.confidence import MIN_CLASS_COUNT

    requirement = f"a refit requires {MIN_CLASS_COUNT} class directories with at least 3 images each"
    reason = refit.rejection_reason if refit else requirement
    return f"Confidence is unchanged: {reason}" if reason else "Confidence was refitted"


def _print_json_report(calibration: "Calibration", refit: "Refit | None") -> None:
    report = calibration.manifest.model_dump(include={"cpu_precision", "gpu_precision", "beyond_fp16"})
    report["agreements"] = list(map(dataclasses.asdict, calibration.agreements))
    report["confidence"] = dataclasses.asdict(refit) | {"adopted": not refit.rejection_reason} if refit else None
    report["layer_peaks"] = calibration.layer_peaks
    print(json.dumps(report))


def _print_refit_report(refit: "Refit") -> None:
    title = f"{refit.held_out_images} held-out images"
    print(f"{title:28}{'known correct':>14}{'unknown rejected':>19}{'log loss':>10}")
    for name, metrics in (("before the refit", refit.before), ("after", refit.after)):
        print(f"{name:28}{metrics.labelled_right:14.1%}{metrics.strangers_unknown:19.1%}{metrics.log_loss:10.3f}")
    print(f"Class separation: {refit.separation:.2f} (0 is chance level, 1 is perfect accuracy)")


def _print_precision_report(calibration: "Calibration") -> None:
    manifest = calibration.manifest
    peaks = calibration.layer_peaks
    print(f"{'graph':28}{'mean cos':>9}{'min cos':>10}{'same top-1':>12}{'when clear':>11}{'ms':>8}  result, device")
    for row in calibration.agreements:
        latency = f"{row.milliseconds:.2f}" if row.milliseconds else "-"
        print(
            f"{row.graph:28}{row.mean_cosine:9.4f}{row.least_cosine:10.4f}{row.same_answers:12.1%}"
            f"{row.same_clear_answers:11.1%}{latency:>8}  {'passes' if row.passed else 'FAILS'}, {row.ran_on}"
        )
    largest_layers = sorted(peaks, key=peaks.__getitem__, reverse=True)[:_REPORTED_LAYER_COUNT]
    formatted_peaks = ", ".join(f"{name} {peaks[name]:,.0f}" for name in largest_layers)
    print(f"Largest activations of {len(peaks)} layers: {formatted_peaks}")
    print(f"Too large for FP16, and left in FP32: {', '.join(manifest.beyond_fp16) or 'none'}")
    gpu_summary = "" if manifest.target == "cpu" else f", {manifest.gpu_precision} on a GPU"
    print(f"Adopted: {manifest.cpu_precision} on the CPU{gpu_summary}")


if __name__ == "__main__":
    run_app(app)
