"""Input above a limit is rejected before it is processed, so the tests pass with capped memory and CPU time."""

import io
import struct
import subprocess
import sys
import zlib

import pytest
from PIL import Image

from tclds_rt import TcldsError
from tclds_rt.gallery.copying import merge_galleries
from tclds_rt.gallery.store import BACKGROUND, Gallery, NewImage
from tclds_rt.limits import MAX_CLASSES, MAX_IMAGES_PER_CLASS, MAX_NAME_LENGTH

pytestmark = pytest.mark.slow

RESOURCE_LIMITED_PROGRAM = """
import itertools, resource, sys
import numpy as np, psutil
from PIL.PngImagePlugin import PngImageFile  # Image.open would apply Pillow's own limit first.
from tclds_rt import Classifier, TcldsError
classifier = Classifier("gallery", sys.argv[1], backend="cpu", threads=1)
resource.setrlimit(resource.RLIMIT_AS, (psutil.Process().memory_info().vms + (300 << 20),) * 2)
resource.setrlimit(resource.RLIMIT_CPU, (60, 60))
for expression in sys.argv[2:]:
    try:
        print(eval(expression))
    except TcldsError as error:
        print(error)
"""


def create_png_with_declared_size(width, height):
    """Return a one-pixel PNG whose header declares `width` x `height` pixels."""
    buffer = io.BytesIO()
    Image.new("RGB", (1, 1)).save(buffer, "PNG")
    content = buffer.getvalue()
    header = b"IHDR" + struct.pack(">II", width, height) + content[24:29]
    return content[:12] + header + struct.pack(">I", zlib.crc32(header)) + content[33:]


def create_images(digests):
    return [NewImage(str(digest), "", b"", b"") for digest in digests]


def test_limits_are_enforced_with_capped_memory(tmp_path, conv4_bundle):
    (tmp_path / "billions.png").write_bytes(create_png_with_declared_size(100_000, 100_000))
    (tmp_path / "just-over.png").write_bytes(create_png_with_declared_size(20_000, 15_001))
    Image.new("L", (16_320, 12_240), 99).save(tmp_path / "200-megapixels.jpg")
    expected_outputs = {
        "classifier.classify('billions.png')": "limit of 300,000,000 pixels",
        "classifier.enroll('a', 'just-over.png')": "limit of 300,000,000 pixels",
        "classifier.classify(PngImageFile('just-over.png'))": "limit of 300,000,000 pixels",
        "classifier.classify(np.broadcast_to(0.5, (10**5, 10**5, 3)))": "limit of 300,000,000 pixels",
        "classifier.enroll('a' * 10**7, 'billions.png')": "limit of 200 characters",
        "classifier.enroll_classes({str(n): 'billions.png' for n in range(20_000)})": "limit of 16,384",
        "classifier.enroll('a', (np.random.rand(8, 8) for _ in itertools.count()))": "limit of 2,000",
        "classifier.classes": "{}",
        "classifier.enroll('a' * 200, '200-megapixels.jpg') == 1": "True",
    }
    command = [sys.executable, "-c", RESOURCE_LIMITED_PROGRAM, conv4_bundle.directory, *expected_outputs]
    lines = subprocess.check_output(command, cwd=tmp_path, text=True).splitlines()
    for line, expected in zip(lines, expected_outputs.values(), strict=True):
        assert expected in line


@pytest.mark.parametrize("limit", ["images", "classes", "background"])
def test_full_gallery_rejects_additions(tmp_path, limit):
    full_gallery = Gallery(tmp_path / "full")
    if limit == "images":
        full_gallery.add_images({"0": create_images(range(MAX_IMAGES_PER_CLASS))}, "model")
    else:
        classes = {str(index).zfill(MAX_NAME_LENGTH): create_images([0]) for index in range(MAX_CLASSES)}
        full_gallery.add_images(classes, "model")
    addition = {BACKGROUND if limit == "background" else "0": create_images(["extra"])}
    source_gallery = Gallery(tmp_path / "source")
    source_gallery.add_images(addition, "model")
    initial_counts = full_gallery.count_images()
    with pytest.raises(TcldsError, match="limit of"):
        full_gallery.add_images(addition, "model")
    with pytest.raises(TcldsError, match="limit of"):
        merge_galleries(full_gallery, [source_gallery])
    assert full_gallery.count_images() == initial_counts
