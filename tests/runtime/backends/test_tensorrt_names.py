"""Checks the TensorRT API names in the source against each supported release's bindings, which needs no GPU."""

import ast
import re
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

import tclds_rt.backends.tensorrt

pytestmark = pytest.mark.slow

RELEASES = ["10.3.0", "10.16.1.11", "11.4.0.106"]
# The variables and attributes that hold TensorRT objects.
OBJECT_NAMES = {"trt", "builder", "network", "parser", "config", "profile", "cache", "engine", "_context", "_runtime"}
# Real builds exercise rtx.py. The others make no TensorRT calls, and their `network` is a bundle's.
EXCLUDED_FILES = {"rtx.py", "engines.py", "store.py"}
TENSORRT_10_ONLY_NAMES = {"FP16"}  # For weak typing.
CALLBACK_NAMES = {"log", "phase_start", "step_complete", "phase_finish"}


def is_tensorrt_object(node):
    if isinstance(node, ast.Attribute):
        return node.attr in OBJECT_NAMES or (node.attr[0].isupper() and is_tensorrt_object(node.value))
    return isinstance(node, ast.Name) and node.id in OBJECT_NAMES


def find_used_names():
    names = set(CALLBACK_NAMES)
    for path in Path(tclds_rt.backends.tensorrt.__file__).parent.glob("*.py"):
        if path.name not in EXCLUDED_FILES:
            nodes = ast.walk(ast.parse(path.read_text()))
            names |= {node.attr for node in nodes if isinstance(node, ast.Attribute) and is_tensorrt_object(node.value)}
    return names - {"__name__"}


@pytest.fixture(params=RELEASES)
def release(request):
    return request.param


@pytest.fixture
def is_exported(release, request):
    """A predicate for the names in the bindings of `release`."""
    wheel_directory = request.config.cache.mkdir(f"tensorrt-bindings-{release}")
    if not list(wheel_directory.glob("*.whl")):
        command = [sys.executable, "-m", "pip", "download", "--quiet", "--no-deps", "--only-binary=:all:"]
        command += [f"--platform=manylinux_2_{glibc}_x86_64" for glibc in (17, 28)]
        command += ["--python-version=3.10", "--dest", wheel_directory, f"tensorrt-cu12-bindings=={release}"]
        subprocess.run(command, check=True)
    with zipfile.ZipFile(next(wheel_directory.glob("*.whl"))) as wheel:
        extension_module = wheel.read("tensorrt_bindings/tensorrt.so")
        python_source = wheel.read("tensorrt_bindings/__init__.py").decode()
    # Keep only C strings that are one identifier, to exclude docstrings. Match suffixes, which the linker merges.
    identifiers = b"\0".join(re.findall(rb"(?<=\0)\w+(?=\0)", extension_module)) + b"\0"
    python_names = set(re.findall(r"^(?:def )?(\w+)[( ]", python_source, re.MULTILINE))
    return lambda name: name in python_names or f"{name}\0".encode() in identifiers


def test_used_names_exist_in_bindings(release, is_exported):
    used_names = find_used_names()
    if not release.startswith("10."):
        used_names -= TENSORRT_10_ONLY_NAMES
    assert {"execute_async_v3", "WORKSPACE", "deserialize_cuda_engine", "set_timing_cache"} <= used_names
    assert [name for name in sorted(used_names) if not is_exported(name)] == []
    assert not is_exported("execute_async_v2")  # A negative control: 10.0 removed it.
