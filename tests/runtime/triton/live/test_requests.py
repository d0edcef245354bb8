"""Requests to one server with the default model."""

import json
import re
import subprocess
import sys
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import cv2
import numpy as np
import psutil
import pytest
from tritonclient.utils import InferenceServerException

from tests.runtime.triton.json_results import to_json_object
from tests.runtime.triton.replica import HOST, PROTOCOLS, read_encoded_tensor

pytestmark = pytest.mark.slow


@pytest.fixture(params=PROTOCOLS)
def client(request, replica):
    with replica.create_client(request.param) as client:
        yield client


def test_server_listens_only_on_loopback(replica):
    server = psutil.Process(replica.process.pid)
    sockets = [socket for process in (server, *server.children(True)) for socket in process.net_connections()]
    listening = {(socket.laddr.ip.removeprefix("::ffff:"), socket.laddr.port) for socket in sockets if not socket.raddr}
    assert listening == {(HOST, port) for port in replica.ports.values()}


@pytest.mark.parametrize(("model", "name"), [("classify", "cat.jpg"), ("find", "scene.png")])
def test_results_match_library(client, reference_classifier, image_directory, model, name):
    predict = getattr(reference_classifier, model)
    path = image_directory / name
    assert client.run_inference(model, name, encoded=read_encoded_tensor(path)) == [to_json_object(predict(path), name)]
    assert '"label": "cat"' in json.dumps(predict(path).as_dict())
    pixels = cv2.imread(str(path))
    box = np.float32([[0, 0.25, 0.75, 1]])
    assert client.run_inference(model, bgr=pixels[None]) == [to_json_object(predict(pixels), "bgr")]
    assert client.run_inference(model, rgb=pixels[None, ..., ::-1], box=box) == [
        to_json_object(predict(pixels, box=box[0]), "rgb")
    ]


def test_request_accepts_multiple_images(client, image_directory):
    paths = [image_directory / f"{name}.jpg" for name in ("cup", "rocket", "cat")]
    frames = np.stack([cv2.resize(cv2.imread(str(path)), (320, 240)) for path in paths])
    assert [result["label"] for result in client.run_inference("classify", bgr=frames)] == ["cup", None, "cat"]


@pytest.mark.parametrize("model", ["classify", "find"])
def test_invalid_input_is_client_error_and_paths_are_not_opened(client, image_directory, model):
    path = image_directory / "cat.jpg"
    blank = np.zeros((1, 8, 8, 3), np.uint8)
    for tensors, reason in [
        ({"encoded": np.frombuffer(bytes(path), np.uint8)[None]}, "not an image"),
        ({"encoded": read_encoded_tensor(path)[:, :5000]}, "truncated"),
        ({"encoded": read_encoded_tensor(path)[:, :0]}, "empty"),
        ({"rgb": blank[..., :2]}, "not an image"),
        ({"rgb": blank[:, :0]}, "not an image"),
        ({"rgb": blank, "bgr": blank}, "exactly one"),
        ({"box": np.float32([[0, 0, 1, 1]])}, "exactly one"),
        ({"rgb": blank, "box": np.float32([[0, 0, np.nan, 1]])}, "not a box"),
    ]:
        with pytest.raises(InferenceServerException, match=reason) as raised:
            client.run_inference(model, str(path), **tensors)
        assert raised.value.status() in ("400", "StatusCode.INVALID_ARGUMENT")


def test_non_utf8_request_id_is_accepted(replica):
    tensor = {"name": "rgb", "datatype": "UINT8", "shape": [1, 1, 1, 3], "data": [1, 2, 3]}
    body = b'{"id": "a\xff", "inputs": [%b]}' % json.dumps(tensor).encode()
    with urllib.request.urlopen(f"http://{HOST}:{replica.ports['http']}/v2/models/classify/infer", body) as response:
        (output,) = json.loads(response.read().decode(errors="replace"))["outputs"]
    assert json.loads(output["data"][0])["source"] == "a\N{REPLACEMENT CHARACTER}"


def test_requests_are_batched_and_fail_independently(replica, reference_classifier, image_directory):
    def read_counters():
        with urllib.request.urlopen(f"http://{HOST}:{replica.ports['metrics']}/metrics") as response:
            text = response.read().decode()
        patterns = [rf'nv_inference_{name}{{model="classify".*}} (\d+)' for name in ("request_success", "exec_count")]
        return np.array([int(re.search(pattern, text)[1]) for pattern in patterns])

    def classify_file(name):
        with replica.create_client() as client:
            try:
                return client.run_inference("classify", name, encoded=files[name])
            except InferenceServerException as error:
                return error.message().partition(": ")[0]

    files = {name: read_encoded_tensor(image_directory / name) for name in ("cat.jpg", "cup.jpg", "rocket.jpg")}
    expected = {
        name: [to_json_object(reference_classifier.classify(image_directory / name), name)] for name in files
    } | {"truncated": "truncated"}
    files["truncated"] = files["cat.jpg"][:, :999]
    initial_counters = read_counters()
    with ThreadPoolExecutor(16) as pool:
        assert list(pool.map(classify_file, [*files] * 12)) == [*expected.values()] * 12
    success_count, batch_count = read_counters() - initial_counters
    assert batch_count < success_count / 2


def test_documented_clients_work(replica, image_directory, tmp_path):
    (tmp_path / "x.jpg").write_bytes((image_directory / "cat.jpg").read_bytes())
    page = (Path(__file__).parents[4] / "docs/triton.md").read_text(encoding="utf-8")
    page = page.replace(":8000", f":{replica.ports['http']}").replace(":8001", f":{replica.ports['grpc']}")
    for language, program in {"py": sys.executable, "bash": "bash"}.items():
        (code,) = re.findall(rf"^```{language}\n(.*?)^```", page, re.DOTALL | re.MULTILINE)
        output = subprocess.check_output([program, "-c", code], cwd=tmp_path, text=True)
        assert re.search(r"label\W+cat", output), output
