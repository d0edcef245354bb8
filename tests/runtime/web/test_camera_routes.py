"""The live view and recordings, with a fake network camera and with video files."""

import base64
import io
import time

import cv2
import numpy as np
import pytest
from PIL import Image

from tclds_rt import Classifier
from tclds_rt.images.boxes import Box
from tclds_rt.tasks.classification.pipeline import ClassifierPipeline
from tclds_rt.web import live_view
from tests.polling import wait_until

pytestmark = pytest.mark.slow


def wait_for_view(client, is_expected):
    view = {"number": None}

    def has_expected_view():
        nonlocal view
        view = client.get("api/live", params={"after": view["number"] or 0}).json()
        return is_expected(view)

    wait_until(has_expected_view, interval_seconds=0, message=lambda: view | {"picture": None})
    return view


def is_live(view):
    return view["state"] == "live"


def test_live_view_follows_camera_and_gallery(start_server, camera, gallery_path, load_sample_image):
    client = start_server(camera.url)
    view = wait_for_view(client, is_live)
    assert view["result"] is view["error"] is None
    preview = Image.open(io.BytesIO(base64.b64decode(view["picture"]["jpeg"])))
    assert preview.size == (640, 480)
    assert np.abs(np.asarray(preview, int) - load_sample_image("chelsea", 9).resize(preview.size)).mean() < 6
    with Classifier(gallery_path, threads=1, warm_up=False) as other_classifier:
        other_classifier.enroll("猫", [load_sample_image("chelsea", 1), load_sample_image("chelsea", 2)])
        view = wait_for_view(client, lambda view: view["result"])
        assert view["result"]["label"] == "猫"
        assert max(base64.b64decode(view["picture"]["heat"])) == 255
        camera.set_image(load_sample_image("rocket"))
        wait_for_view(client, lambda view: is_live(view) and view["result"]["label"] is None)
        other_classifier.remove("猫")
    wait_for_view(client, lambda view: is_live(view) and view["result"] is None)


def test_inference_runs_only_on_request(start_server, enrolled_classifier, camera, monkeypatch):
    calls = []

    def record_calls(function):
        return lambda *args, **kwargs: calls.append(function.__name__) or function(*args, **kwargs)

    for owner, name in ((ClassifierPipeline, "predict"), (live_view, "create_preview")):
        monkeypatch.setattr(owner, name, record_calls(getattr(owner, name)))
    wait_for_view(start_server(camera.url), is_live)
    time.sleep(0.3)  # more frames arrive
    assert calls == ["predict", "create_preview"]


def test_disconnected_camera_gives_no_preview_or_enrollment(start_server, enrolled_classifier, camera):
    client = start_server(camera.url)
    wait_for_view(client, is_live)
    camera.disconnected.set()
    view = wait_for_view(client, lambda view: view["state"] == "disconnected")
    assert view["picture"] is view["result"] is None
    response = client.post(f"api/recordings/{client.post('api/recordings').json()['id']}/enroll?name=mug")
    assert "no frames" in response.json()["detail"]
    assert camera.password not in response.text + client.get("api/status").text
    assert "mug" not in enrolled_classifier.classes


def test_recording_of_enrolled_background_is_rejected(start_server, classifier, camera, load_sample_image):
    camera.set_image(load_sample_image("brick"))
    classifier.enroll_background(load_sample_image("brick"))
    client = start_server(camera.url)
    wait_for_view(client, is_live)
    response = client.post(f"api/recordings/{client.post('api/recordings').json()['id']}/enroll?name=mug")
    assert "only the background" in response.text
    assert classifier.classes == {}


def test_ended_recording_cannot_be_enrolled(start_server, camera):
    client = start_server(camera.url)
    replaced_id, discarded_id = (client.post("api/recordings").json()["id"] for _ in range(2))
    assert client.delete(f"api/recordings/{discarded_id}").status_code == 204
    for id in (replaced_id, discarded_id):
        assert "record again" in client.post(f"api/recordings/{id}/enroll?name=cat").json()["detail"]


def test_recording_and_results_use_roi(start_server, classifier, camera):
    client = start_server(camera.url, roi=Box(0, 0, 200, 300))
    assert wait_for_view(client, is_live)["roi"] == [0, 0, 0.25, 0.5]
    id = client.post("api/recordings").json()["id"]
    assert client.post(f"api/recordings/{id}/enroll?name=cat").json()["added"] == 1  # all frames are identical
    assert classifier.photo(classifier.photo_ids["cat"][0]).shape == (300, 200, 3)
    left, top, right, bottom = wait_for_view(client, lambda view: view["result"])["result"]["box"]
    assert 0 <= left < right <= 0.25 and 0 <= top < bottom <= 0.5


def test_inference_error_is_returned_with_preview(start_server, enrolled_classifier, camera):
    view = wait_for_view(start_server(camera.url, roi=Box(900, 0, 1000, 100)), is_live)
    assert "outside the frame" in view["error"]
    assert view["picture"]["jpeg"]


def test_video_end_is_reported(start_server, tmp_path, load_sample_image):
    video = cv2.VideoWriter(str(path := tmp_path / "clip.avi"), cv2.VideoWriter_fourcc(*"MJPG"), 30, (64, 48))
    for _ in range(3):
        video.write(np.asarray(load_sample_image("coffee").resize((64, 48))))
    video.release()
    client = start_server(path)
    views = [client.get("api/live", params={"after": after}).json() for after in range(-1, 3)]
    assert [(view["state"], view["number"]) for view in views] == [*(("live", n) for n in range(3)), ("ended", None)]


def test_truncated_video_is_reported(start_server, write_video, load_sample_image):
    path = write_video([np.asarray(load_sample_image("coffee").resize((64, 48)))] * 20)
    path.write_bytes(path.read_bytes()[: path.stat().st_size // 2])
    view = wait_for_view(start_server(path), lambda view: view["state"] == "ended")
    assert view["error"].startswith("the video is truncated after ")
