"""Builds a bundle's lower-precision graphs from real images, evaluates each, and adopts those that pass."""

import dataclasses
from collections.abc import Mapping, Sequence

import onnx

from calib.agreement import Agreement, BackboneRun, measure_agreement, run_int8_on_cpu, run_on_backend, simulate_on_cpu
from calib.quantization import quantize_convnet_for_cpu, quantize_for_tensorrt
from calib.ranges import find_fp16_overflows, measure_channel_ranges, measure_layer_peaks
from calib.samples import Samples
from tclds_rt.backends.cpu import CpuBackbone
from tclds_rt.backends.factory import BackendOptions
from tclds_rt.backends.gpu.device import UnavailableError
from tclds_rt.backends.onnx_runtime.backbone import OnnxRuntimeBackbone
from tclds_rt.backends.openvino.backbone import OpenVinoBackbone, is_openvino_preferred
from tclds_rt.bundle.assembly import build_int8_graphs
from tclds_rt.bundle.catalogue import MODELS_BY_BACKBONE
from tclds_rt.bundle.graphs.fp16 import convert_to_fp16
from tclds_rt.bundle.graphs.smoothing import list_calibrated_tensors, smooth_activations
from tclds_rt.bundle.manifest import Manifest
from tclds_rt.bundle.reading import (
    ACTIVATION_RANGES_FILE,
    CPU_BACKBONE_FILES,
    GPU_BACKBONE_FILES,
    STATIC_INT8_FILE,
    Bundle,
    InMemoryBundle,
    pack_arrays,
)
from tclds_rt.errors import TcldsError
from tclds_rt.tasks.classification.head import ClassifierHead
from tclds_rt.terminal import print_message, track_progress

MIN_INT8_SPEEDUP = 1.05
_FP32_FILE = CPU_BACKBONE_FILES["fp32"]
_ONNX_RUNTIME_INT8_FILE = CPU_BACKBONE_FILES["int8"]
_CPU_INT8_FILES = [_ONNX_RUNTIME_INT8_FILE, STATIC_INT8_FILE]


@dataclasses.dataclass(frozen=True)
class Calibration:
    """The manifest and files of a calibrated bundle, with the measurements that they are based on."""

    manifest: Manifest
    files: dict[str, bytes]
    layer_peaks: dict[str, float]
    """The maximum absolute value of each activation tensor."""
    agreements: list[Agreement]


def calibrate_precisions(bundle: Bundle, samples: Samples) -> Calibration:
    """Calibrate `bundle` on `samples`, without writing it. A graph that is not adopted runs only on request."""
    backbone = onnx.load_from_string(bundle.read(_FP32_FILE))
    peaks = measure_layer_peaks(backbone, track_progress(samples.calibration, "Layer ranges", len(samples.calibration)))
    manifest = bundle.manifest.model_copy(update={"beyond_fp16": find_fp16_overflows(peaks)})
    files = bundle.read_all() | build_low_precision_graphs(backbone, manifest, samples)
    candidate = InMemoryBundle(bundle.directory, manifest, files)
    fp32_run = run_on_backend(candidate, BackendOptions("cpu", precision="fp32"), samples)
    head = ClassifierHead(candidate)
    agreements = {_FP32_FILE: measure_agreement(_FP32_FILE, "fp32", fp32_run, fp32_run, head, samples)}
    agreements |= _evaluate_cpu_int8(candidate, _CPU_INT8_FILES, samples, fp32_run)
    if ACTIVATION_RANGES_FILE in candidate and not all(agreement.passed for agreement in agreements.values()):
        print_message("INT8 differs too much from FP32 on these images: retrying without token merging")
        retried_names = [STATIC_INT8_FILE] if agreements[_ONNX_RUNTIME_INT8_FILE].passed else _CPU_INT8_FILES
        unmerged_files = build_int8_graphs(backbone, candidate.read_arrays(ACTIVATION_RANGES_FILE), merge_schedule={})
        files |= {name: unmerged_files[name] for name in retried_names}
        unmerged_candidate = InMemoryBundle(bundle.directory, manifest, files)
        agreements |= _evaluate_cpu_int8(unmerged_candidate, retried_names, samples, fp32_run)
    if STATIC_INT8_FILE in agreements and not agreements[STATIC_INT8_FILE].passed:
        # The runtime would prefer this graph to the other INT8 graph.
        print_message(f"{STATIC_INT8_FILE} is omitted from the bundle")
        del files[STATIC_INT8_FILE]
    agreements |= _evaluate_gpu_graphs(candidate, samples, fp32_run)

    precisions = {"cpu_precision": _select_cpu_precision(agreements)}
    if manifest.target != "cpu":
        precisions["gpu_precision"] = _select_gpu_precision(agreements)
    return Calibration(manifest.model_copy(update=precisions), files, peaks, list(agreements.values()))


def build_low_precision_graphs(backbone: onnx.ModelProto, manifest: Manifest, samples: Samples) -> dict[str, bytes]:
    """Return the INT8 and FP16 files of `backbone` for the target in `manifest`, with ranges from `samples`."""
    print_message("Quantizing")
    images = samples.calibration
    files = {}
    if tensor_names := list_calibrated_tensors(backbone):
        ranges = measure_channel_ranges(backbone, tensor_names, images)
        files[ACTIVATION_RANGES_FILE] = pack_arrays(ranges)
        files |= build_int8_graphs(backbone, ranges, MODELS_BY_BACKBONE[manifest.backbone].merge_schedule)
        smoothed_backbone, _ = smooth_activations(backbone, ranges)
    else:
        files[_ONNX_RUNTIME_INT8_FILE] = quantize_convnet_for_cpu(backbone, images).SerializeToString()
        smoothed_backbone = backbone
    if manifest.target != "cpu":
        files[GPU_BACKBONE_FILES["fp16"]] = convert_to_fp16(backbone, manifest.beyond_fp16).SerializeToString()
        int8_backbone = quantize_for_tensorrt(smoothed_backbone, images, manifest.beyond_fp16)
        files[GPU_BACKBONE_FILES["int8"]] = int8_backbone.SerializeToString()
    return files


def _select_cpu_precision(agreements: Mapping[str, Agreement]) -> str:
    is_faster = any(
        _is_improvement(agreements[name], agreements[_FP32_FILE]) for name in _CPU_INT8_FILES if name in agreements
    )
    # ONNX Runtime's graph must always pass, because short commands and other CPUs run it.
    return "int8" if is_faster and agreements[_ONNX_RUNTIME_INT8_FILE].passed else "fp32"


def _select_gpu_precision(agreements: Mapping[str, Agreement]) -> str:
    fp16_agreement = agreements[GPU_BACKBONE_FILES["fp16"]]
    if _is_improvement(agreements[GPU_BACKBONE_FILES["int8"]], fp16_agreement):
        return "int8"
    return "fp16" if fp16_agreement.passed else "fp32"


def _is_improvement(candidate: Agreement, baseline: Agreement) -> bool:
    """Return whether `candidate` passed and was measured to be `MIN_INT8_SPEEDUP` times as fast as `baseline`."""
    if not (candidate.passed and candidate.milliseconds and baseline.milliseconds):
        return False
    return candidate.milliseconds * MIN_INT8_SPEEDUP < baseline.milliseconds


def _evaluate_cpu_int8(
    bundle: Bundle, graph_names: Sequence[str], samples: Samples, fp32_run: BackboneRun
) -> dict[str, Agreement]:
    """Evaluate each of `graph_names` that `bundle` contains, if this machine has its inference engine."""
    head = ClassifierHead(bundle)
    agreements = {}
    for name in filter(bundle.__contains__, graph_names):
        backbone: CpuBackbone
        if name != STATIC_INT8_FILE:
            backbone = OnnxRuntimeBackbone(bundle, name, None)
        else:
            try:
                if not is_openvino_preferred(bundle):
                    raise TcldsError("it requires OpenVINO on x86 with AVX-512 VNNI")
                backbone = OpenVinoBackbone(bundle, None)
            except TcldsError as error:
                print_message(f"{name} cannot be evaluated on this machine: {error}")
                continue
        run = run_int8_on_cpu(bundle, backbone, head, samples)
        agreements[name] = measure_agreement(name, "int8", run, fp32_run, head, samples)
    return agreements


def _evaluate_gpu_graphs(bundle: Bundle, samples: Samples, fp32_run: BackboneRun) -> dict[str, Agreement]:
    """Evaluate the FP16 and INT8 GPU graphs of `bundle` with TensorRT, or else by simulation on the CPU."""
    if bundle.manifest.target == "cpu":
        return {}
    head = ClassifierHead(bundle)
    agreements = {}
    for precision in ("fp16", "int8"):
        name = GPU_BACKBONE_FILES[precision]
        try:
            run = run_on_backend(bundle, BackendOptions("tensorrt", precision=precision), samples)
        except TcldsError as error:
            # Any other error means that TensorRT is available, but failed to build the graph or to pass the self-check.
            is_rejected = not isinstance(error, UnavailableError)
            if is_rejected:
                print_message(error)
            run = simulate_on_cpu(bundle, name, samples)._replace(is_rejected=is_rejected)
        agreements[name] = measure_agreement(name, precision, run, fp32_run, head, samples)
    return agreements
