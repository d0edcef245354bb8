import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import numpy as np
import pytest

from tclds_rt import Classifier
from tclds_rt.gallery.copying import back_up_gallery
from tclds_rt.gallery.store import Gallery, NewImage
from tests.polling import wait_until

WRITER_NAMES = [str(index) for index in range(8)]
ENROLL_PROGRAM = """
import sys
import numpy as np
from tclds_rt import Classifier
gallery, model, name = sys.argv[1:]
with Classifier(gallery, model, backend="cpu", threads=1, warm_up=False) as classifier:
    print(flush=True)
    sys.stdin.read()
    for pair in np.random.default_rng(int(name)).integers(0, 256, (3, 2, 40, 40, 3), np.uint8):
        assert classifier.enroll_classes({"shared": pair[0], name: pair[1]}) == {"shared": 1, name: 1}
"""


@pytest.mark.slow
def test_processes_enroll_atomically_during_inference_and_backup(tmp_path, gallery_path, conv4_bundle):
    frame = np.zeros((40, 40, 3), np.uint8)
    command = [sys.executable, "-c", ENROLL_PROGRAM, gallery_path, conv4_bundle.directory]
    with (
        Classifier(gallery_path, conv4_bundle.directory, backend="cpu", threads=1) as classifier,
        closing(Gallery(gallery_path)) as gallery,
    ):
        classifier.enroll("first", frame)
        writers = [
            subprocess.Popen([*command, name], stdin=subprocess.PIPE, stdout=subprocess.PIPE) for name in WRITER_NAMES
        ]
        for writer in writers:
            writer.stdout.readline()
        for writer in writers:  # Closing stdin starts them simultaneously.
            writer.stdin.close()

        def check_consistency_and_poll_writers():
            assert classifier.classify(frame).candidates
            back_up_gallery(gallery, tmp_path / "backup", replace=True)
            with closing(Gallery(tmp_path / "backup")) as backup:
                counts = backup.count_images()
            assert counts.get("shared", 0) == sum(counts.get(name, 0) for name in WRITER_NAMES)
            return all(writer.poll() is not None for writer in writers)

        wait_until(check_consistency_and_poll_writers)
        assert [writer.returncode for writer in writers] == [0] * len(writers)
        assert classifier.classes == {"first": 1, "shared": 24} | dict.fromkeys(WRITER_NAMES, 3)


def test_threads_create_gallery_concurrently(gallery_path):
    def add_image(index):
        Gallery(gallery_path).add_images({"a": [NewImage(str(index), "", b"jpeg", b"descriptors")]}, "model")

    with ThreadPoolExecutor(6) as pool:
        list(pool.map(add_image, range(6)))
    assert Gallery(gallery_path).count_images() == {"a": 6}
