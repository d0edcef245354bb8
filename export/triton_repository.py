"""Writes a model repository for Triton Inference Server, whose models share one bundle."""

from pathlib import Path

from tclds_rt.backends.gpu.profiles import DATACENTER
from tclds_rt.bundle.reading import MANIFEST_FILE
from tclds_rt.errors import TcldsError
from tclds_rt.files import write_atomically
from tclds_rt.terminal import print_message
from tclds_rt.triton.settings import BUNDLE_DIRECTORY_NAME

# Each model has its own queue and process, so that detection never delays classification. `find` processes scenes
# sequentially and responds once per batch, so its batch is only large enough to prefetch decoded images.
MAX_BATCH_SIZES = {"classify": DATACENTER.batch_size, "find": 4}
_CONFIG_FILE = "config.pbtxt"
_SCRIPT_FILE = "1/model.py"
_BUNDLE_LINK = f"find/1/{BUNDLE_DIRECTORY_NAME}"
_MODULE = "tclds_rt.triton.models"
_SCRIPT_TEMPLATE = """\
from {module} import {model}


class TritonPythonModel({model}):
    pass
"""
_CONFIG_TEMPLATE = """\
backend: "python"
max_batch_size: {max_batch_size}
input [
  {{ name: "encoded", data_type: TYPE_UINT8, dims: [-1], optional: true, allow_ragged_batch: true }},
  {{ name: "rgb", data_type: TYPE_UINT8, dims: [-1, -1, -1], optional: true, allow_ragged_batch: true }},
  {{ name: "bgr", data_type: TYPE_UINT8, dims: [-1, -1, -1], optional: true, allow_ragged_batch: true }},
  {{ name: "box", data_type: TYPE_FP32, dims: [4], optional: true }}
]
output [{{ name: "json", data_type: TYPE_STRING, dims: [1] }}]

# A batch contains the requests that arrived during the previous batch, so a single request never waits.
dynamic_batching {{ default_queue_policy {{ max_queue_size: 256 }} }}

# One instance on each GPU. With no GPU, one on the CPU, which uses every core.
instance_group [{{ kind: KIND_AUTO, count: 1 }}]

# An empty value selects $TCLDS_GALLERY, or else the user's default gallery.
parameters {{ key: "gallery", value {{ string_value: "" }} }}
"""


def get_bundle_directory(repository: Path) -> Path:
    """Return the directory of the bundle that the models in `repository` share."""
    return repository / "classify/1" / BUNDLE_DIRECTORY_NAME


def check_replaceable(repository: Path, has_detector: bool) -> None:
    """Raise TcldsError if an export to `repository` would overwrite another model or leave a stale `find` model.

    `has_detector` says whether the new bundle can serve `find`. Models with other names may share the repository.
    """
    if (repository / MANIFEST_FILE).exists():
        raise TcldsError(f"{repository} is a bundle, not a model repository: choose another directory")
    for directory in (repository / name for name in MAX_BATCH_SIZES):
        script = directory / _SCRIPT_FILE
        if script.exists():
            is_foreign = _MODULE.encode() not in script.read_bytes()
        else:
            is_foreign = (directory / _CONFIG_FILE).exists()
        if is_foreign:
            raise TcldsError(
                f"{directory} contains another model. It was left untouched: move it, or choose another directory"
            )
    if (link := repository / _BUNDLE_LINK).exists() and not link.is_symlink():  # scp replaces links with copies.
        raise TcldsError(f"{link} is a copy of the bundle, and would continue to serve the old model: delete it")
    if not has_detector and (directory := repository / "find").exists():
        raise TcldsError(f"this checkpoint cannot find objects: delete {directory}, or choose another directory")


def write_models(repository: Path, has_detector: bool) -> None:
    """Write the `classify` model to `repository`, and the `find` model if `has_detector` is true.

    Existing files are preserved, because the user may have edited them.
    """
    model_names = list(MAX_BATCH_SIZES) if has_detector else ["classify"]
    for model_name in model_names:
        files = {
            _SCRIPT_FILE: _SCRIPT_TEMPLATE.format(module=_MODULE, model=model_name.title()),
            _CONFIG_FILE: _CONFIG_TEMPLATE.format(max_batch_size=MAX_BATCH_SIZES[model_name]),
        }
        for file_name, text in files.items():
            if not (path := repository / model_name / file_name).exists():
                write_atomically(path, text.encode())
    if has_detector and not (link := repository / _BUNDLE_LINK).is_symlink():
        link.symlink_to(get_bundle_directory(Path("../..")), target_is_directory=True)
    print_message(f"Wrote the Triton models ({', '.join(model_names)}) to {repository}")
