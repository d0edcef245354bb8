"""Server startup, gallery updates and shutdown."""

import shutil
import threading
from concurrent.futures import Future, ThreadPoolExecutor
from typing import NamedTuple

import pytest
from tritonclient.utils import InferenceServerException

from tclds_rt import Classifier
from tests.polling import wait_until
from tests.runtime.triton.json_results import to_json_object
from tests.runtime.triton.replica import TIMEOUT_SECONDS, Replica, read_encoded_tensor

pytestmark = pytest.mark.slow


class ClientThread(NamedTuple):
    replica: Replica
    future: Future
    observed_versions: list[int]


def set_parameter(repository, key, value):
    config = repository / "classify/config.pbtxt"
    lines = [line for line in config.read_text().splitlines() if f'key: "{key}"' not in line]
    config.write_text("\n".join([*lines, f'parameters {{ key: "{key}", value {{ string_value: "{value}" }} }}']))


def test_replicas_reload_replaced_gallery_while_one_is_killed(
    repositories_directory, served_gallery, image_directory, tmp_path
):
    repository = repositories_directory / "default"
    image_paths = {"classify": image_directory / "cat.jpg", "find": image_directory / "scene.png"}
    gallery = shutil.copy(served_gallery, tmp_path / "gallery")
    expected_results = {model: [] for model in image_paths}  # Indexed by gallery version.
    with Classifier(shutil.copy(gallery, tmp_path / "next"), repository / "classify/1/bundle") as classifier:
        for version, (old_name, new_name) in enumerate([("cat", "cat"), ("cat", "kitten"), ("kitten", "tabby")]):
            if old_name != new_name:
                classifier.rename(old_name, new_name)
            for model, path in image_paths.items():
                expected_results[model].append(to_json_object(getattr(classifier, model)(path), "encoded"))
            shutil.copy(tmp_path / "next", tmp_path / f"version {version}")
    assert [result["label"] for result in expected_results["classify"]] == ["cat", "kitten", "tabby"]
    stopped = threading.Event()
    threads = []

    def send_requests(replica, protocol, model, observed_versions):
        with replica.create_client(protocol) as client:
            while not stopped.is_set():
                (result,) = client.run_inference(model, encoded=read_encoded_tensor(image_paths[model]))
                # `index` raises unless the result equals the library's for one complete gallery version.
                observed_versions.append(expected_results[model].index(result))

    def wait_for_version(version, *replicas):
        def has_version():
            selected = [thread for thread in threads if thread.replica in replicas]
            assert [thread.future.result() for thread in selected if thread.future.done()] == []
            return all(thread.observed_versions[-1:] == [version] for thread in selected)

        wait_until(has_version, TIMEOUT_SECONDS)

    with ThreadPoolExecutor(4) as pool, Replica(repository, gallery) as first, Replica(repository, gallery) as second:
        try:
            first.wait_until_ready()
            second.wait_until_ready()
            for replica, protocols in ((first, ("http", "grpc")), (second, ("grpc", "http"))):
                for protocol, model in zip(protocols, image_paths, strict=True):
                    observed_versions = []
                    future = pool.submit(send_requests, replica, protocol, model, observed_versions)
                    threads.append(ClientThread(replica, future, observed_versions))
            wait_for_version(0, first, second)
            (tmp_path / "version 1").replace(gallery)  # Atomic, like mv.
            wait_for_version(1, first, second)
            shutil.copyfile(tmp_path / "version 2", gallery)  # Not atomic, like cp.
            first.kill()
            wait_for_version(2, second)
        finally:
            stopped.set()
        assert [thread.future.exception(TIMEOUT_SECONDS) is None for thread in threads] == [False, False, True, True]
    assert all(thread.observed_versions == sorted(thread.observed_versions) for thread in threads)


def test_trained_model_serves_after_enrollment_and_exits_cleanly(trained_repository, image_directory, tmp_path):
    gallery = tmp_path / "configured path.gallery"
    query_paths = {name: image_directory / f"{name}.jpg" for name in ("cat", "rocket")}
    set_parameter(trained_repository, "gallery", gallery)
    set_parameter(trained_repository, "threshold", 0)
    with (
        Replica(trained_repository, tmp_path / "unused") as replica,
        replica.wait_until_ready().create_client() as client,
    ):
        assert [model.name for model in client.triton.get_model_repository_index().models] == ["classify"]
        with pytest.raises(InferenceServerException, match=r"UNAVAILABLE.*is empty"):
            client.run_inference("classify", encoded=read_encoded_tensor(query_paths["cat"]))
        with Classifier(tmp_path / "next", trained_repository / "classify/1/bundle", threshold=0) as classifier:
            classifier.enroll_classes({name: image_directory / f"{name}.jpg" for name in ("cat", "cup")})
            expected = [to_json_object(classifier.classify(path), name) for name, path in query_paths.items()]
        (tmp_path / "next").replace(gallery)

        def request_results():
            try:
                return [
                    client.run_inference("classify", name, encoded=read_encoded_tensor(path))[0]
                    for name, path in query_paths.items()
                ]
            except InferenceServerException:
                return None

        wait_until(request_results)
        assert request_results() == expected
        assert expected[0]["label"] == "cat" and expected[1]["label"]
        replica.process.terminate()
        assert replica.process.wait(TIMEOUT_SECONDS) == 0
        assert "Running on" in replica.log and "Traceback" not in replica.log


@pytest.mark.parametrize(("key", "reason"), [("treshold", "parameter treshold"), ("gallery", "not a tclds gallery")])
def test_invalid_parameter_stops_server_with_reason(trained_repository, image_directory, tmp_path, key, reason):
    set_parameter(trained_repository, key, image_directory / "cat.jpg")
    with Replica(trained_repository, tmp_path / "gallery") as replica:
        assert replica.process.wait(TIMEOUT_SECONDS) == 1
        assert reason in replica.log
