"""Enrolls and classifies through the TensorRT back end where ONNX Runtime must not be loaded.

The GPU is a fake whose engines run in numpy. scripts/check-arm runs this too, so it imports only the runtime.
The argument is a directory with the extracted contents of tests/formats/version-1.tar.xz.
"""

import sys
from pathlib import Path
from unittest.mock import patch

import numpy as np

from tclds_rt import Classifier
from tclds_rt.backends.gpu.profiles import Profile
from tclds_rt.backends.numpy_graphs import open_numpy_graph
from tclds_rt.bundle.loading import open_bundle
from tclds_rt.bundle.ranking import CLASS_INDICES
from tclds_rt.bundle.reading import REFERENCE_FILE
from tclds_rt.tasks.classification.head import ClassifierHead
from tests.runtime.backends.fake_gpu import FakeEngine, fake_tensorrt


class NumpyEngine(FakeEngine):
    def open_graph(self, plan):
        return open_numpy_graph(Path("plan"), plan)


def check_enroll_and_classify(sample_directory):
    image_paths = {name: sample_directory / f"{name}.png" for name in ("chelsea", "coffee", "rocket")}
    with (
        fake_tensorrt(engine_type=NumpyEngine),
        patch("tclds_rt.backends.gpu.profiles.JETSON", Profile(batch_size=2, workspace_bytes=0)),
        # numpy multiplies FP16 matrices without BLAS, so the resize graph would take minutes.
        patch("tclds_rt.backends.gpu.pipeline.get_canvases", lambda network, batch_size: []),
        Classifier(
            sample_directory / "new.gallery", sample_directory / "bundle", backend="tensorrt", precision="fp32"
        ) as classifier,
    ):
        classifier.enroll_classes(image_paths)
        assert [classifier.classify(path).candidates[0].label for path in image_paths.values()] == list(image_paths)


def check_default_head():
    bundle = open_bundle()
    head = ClassifierHead(bundle)
    descriptors = bundle.read_arrays(REFERENCE_FILE)["descriptors"]
    score_inputs = head.fit([np.stack([image_descriptors] * 3) for image_descriptors in descriptors])
    outputs = head.score_descriptors(descriptors, score_inputs.to_graph_inputs())
    assert outputs[:, CLASS_INDICES][:, 0].tolist() == list(range(len(descriptors)))


if __name__ == "__main__":
    check_enroll_and_classify(Path(sys.argv[1]))
    check_default_head()
    assert not sys.modules.get("onnxruntime")
    print("Enrollment, classification and the default head work without ONNX Runtime.")
