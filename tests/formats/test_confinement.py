"""Loading a bundle executes no code from it, and reads nothing outside its directory."""

import io
import subprocess
import sys
from types import SimpleNamespace

import numpy as np
import onnx
import pytest
from onnx import helper

from tclds_rt import Classifier, TcldsError
from tclds_rt.backends.tensorrt.store import EngineStore
from tclds_rt.bundle.reading import REFERENCE_FILE, Bundle
from tclds_rt.bundle.writing import write_bundle
from tests.runtime.backends.fake_gpu import FakeDriver

# Each adds a tensor at one of the locations that an ONNX model allows.
TENSOR_FACTORIES = {
    "initializer": lambda model: model.graph.initializer.add(),
    "sparse values": lambda model: model.graph.sparse_initializer.add().values,
    "sparse indices": lambda model: model.graph.sparse_initializer.add().indices,
    "attribute": lambda model: model.graph.node[0].attribute.add().t,
    "list attribute": lambda model: model.graph.node[0].attribute.add().tensors.add(),
    "sparse attribute": lambda model: model.graph.node[0].attribute.add().sparse_tensor.values,
    "subgraph": lambda model: (
        model.graph.node[0].attribute.add().g.node.add().attribute.add().graphs.add().initializer.add()
    ),
    "function": lambda model: model.functions.add().node.add().attribute.add().t,
    "function default": lambda model: model.functions.add().attribute_proto.add().t,
    "training": lambda model: model.training_info.add().algorithm.initializer.add(),
}


def write_modified_bundle(sample_directory, file_name, content):
    """Return a copy of the sample bundle with `content` in `file_name`, and a matching checksum in its manifest."""
    bundle = Bundle(sample_directory / "bundle")
    return write_bundle(sample_directory / "modified", bundle.manifest, bundle.read_all() | {file_name: content})


def create_engine_store(bundle):
    return EngineStore(SimpleNamespace(title="TensorRT"), FakeDriver(), bundle)


@pytest.mark.parametrize("location", TENSOR_FACTORIES)
def test_external_data_is_rejected_by_every_reader(sample_directory, location):
    model = onnx.load(sample_directory / "bundle" / "backbone.onnx")
    tensor = TENSOR_FACTORIES[location](model)
    tensor.data_location = onnx.TensorProto.EXTERNAL
    tensor.external_data.add(key="location", value="../answers.json")
    bundle = write_modified_bundle(sample_directory, "backbone.onnx", model.SerializeToString())
    with pytest.raises(TcldsError, match=r"backbone\.onnx uses ONNX external data"):
        Classifier(sample_directory / "sample.gallery", bundle.directory, backend="cpu", precision="fp32", threads=1)
    with pytest.raises(TcldsError, match="external data"):
        create_engine_store(bundle).build_plan("backbone.onnx", 1)


def test_word_location_in_metadata_is_accepted(sample_directory):
    model = onnx.load(sample_directory / "bundle" / "backbone.onnx")
    helper.set_model_props(model, {"location": "the kitchen"})
    graph = model.SerializeToString()
    assert write_modified_bundle(sample_directory, "backbone.onnx", graph).read("backbone.onnx") == graph


@pytest.mark.slow
def test_reading_default_model_does_not_import_onnx(default_bundle):
    code = "import sys, tclds_rt.bundle.reading as r; r.Bundle(sys.argv[1]).read_all(); print('onnx' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", code, default_bundle.directory], text=True) == "False\n"


@pytest.mark.parametrize("file_name", ["manifest.json", "score.onnx"])
def test_link_to_outside_file_is_rejected(sample_directory, file_name):
    link = sample_directory / "bundle" / file_name
    outside_path = link.rename(sample_directory / file_name)
    link.symlink_to(outside_path)
    with pytest.raises(TcldsError, match=f"{file_name} is a link"):
        Bundle(sample_directory / "bundle")


def test_links_to_and_within_bundle_are_followed(sample_directory):
    directory = sample_directory / "bundle"
    expected = Bundle(directory).read_all()
    (directory / "score.onnx").rename(directory / "renamed")
    (directory / "score.onnx").symlink_to("renamed")
    (sample_directory / "current").symlink_to(directory)
    assert Bundle(sample_directory / "current").read_all() == expected


def test_linked_engine_directory_is_neither_read_nor_written(sample_directory):
    directory = sample_directory / "bundle"
    store = create_engine_store(Bundle(directory))
    store.save_plan("score.onnx", 1, b"plan", directory)
    assert store.read_plan("score.onnx", 1) == b"plan"
    (directory / "engines").rename(sample_directory / "outside")
    (directory / "engines").symlink_to(sample_directory / "outside")
    assert store.read_plan("score.onnx", 1) is None
    with pytest.raises(TcldsError, match="is a link"):
        store.save_plan("score.onnx", 1, b"plan", directory)


def test_pickled_arrays_are_rejected(sample_directory):
    archive = io.BytesIO()
    np.savez(archive, pixels=np.array([print], object))
    with pytest.raises(TcldsError, match="plain arrays"):
        write_modified_bundle(sample_directory, REFERENCE_FILE, archive.getvalue()).read_arrays(REFERENCE_FILE)
