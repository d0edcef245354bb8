"""The first `find` must not stall the host program's threads, and a program can do that work in advance."""

import os
import subprocess
import sys
from unittest.mock import Mock

import onnx
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from onnx import TensorProto, helper

from tclds_rt import Classifier, TcldsError
from tclds_rt.bundle.token_shape import set_token_shape

FIND_PROGRAM = """
import shutil, sys
from tclds_rt import Classifier
gallery, image, bundle, cache = sys.argv[1:]
shutil.copytree(bundle, cache)
with Classifier(gallery, backend="cpu") as classifier:
    print(classifier.find(image) is not None, "onnx" in sys.modules)
"""


def test_first_find_never_imports_onnx(gallery, sample_directory, default_bundle, tmp_path):
    """That import, and the assembly of the detector that needs it, hold the GIL for seconds."""
    cached_bundle = tmp_path / "cache/models" / default_bundle.directory.name
    arguments = [gallery, sample_directory / "cat.jpg", default_bundle.directory, cached_bundle]
    environment = os.environ | {"TCLDS_CACHE": str(tmp_path / "cache")}
    output = subprocess.check_output([sys.executable, "-c", FIND_PROGRAM, *arguments], env=environment, text=True)
    assert output.split() == ["True", "False"]


def test_warm_up_prepares_find(gallery, compose_frame, monkeypatch):
    with Classifier(gallery, threshold=0, warm_up=["find"]) as classifier:
        for name in ("networks.open_backend", "prototypes.extract_example_record"):
            monkeypatch.setattr(f"tclds_rt.tasks.detection.{name}", Mock(side_effect=AssertionError(name)))
        assert classifier.find(compose_frame("cat"))
        with pytest.raises(TcldsError, match="not 'track'"):
            classifier.warm_up("track")


def create_model(leading_axes, has_value_info):
    def create_tensor(name, shape):
        return helper.make_tensor_value_info(name, TensorProto.FLOAT, shape)

    graph = helper.make_graph(
        [helper.make_node("Mul", ["pixels", "scale"], ["descriptors"], alpha=0.5)],
        "backbone",
        [create_tensor("pixels", [*leading_axes, 592]), create_tensor("scale", [1, 1, 1, 592])],
        [create_tensor("descriptors", [*leading_axes, 592])],
        value_info=[create_tensor("hidden", leading_axes)] * has_value_info,
    )
    return helper.make_model(graph)


@settings(derandomize=True, max_examples=30, deadline=None)
@given(st.integers(1, 300), st.integers(1, 20_000), st.sampled_from([(1, 8, 64), ("batch", 200, "patches")]))
def test_token_shape_edit_equals_model_built_with_that_shape(window_count, patch_count, stored_axes):
    edited = set_token_shape(create_model(stored_axes, True).SerializeToString(), window_count, patch_count)
    assert onnx.load_from_string(edited) == create_model((1, window_count, patch_count), False)
