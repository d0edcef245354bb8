"""End-to-end tests, and all that run detection.

This file sorts last, because enrollment on the shared classifier is slower after its first detection.
"""

import base64
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from PIL import Image

from tests.runtime.web.browsers import ChromiumDriver, open_chromium_page
from tests.runtime.web.walkthrough import NON_LOOPBACK_ADDRESS, SCENES, run_walkthrough

pytestmark = pytest.mark.slow

# The PID namespace ensures that no child process outlives the walkthrough.
UNSHARE_COMMAND = ["unshare", "--map-root-user", "--net", "--pid", "--mount-proc", "--kill-child"]


@pytest.fixture
def scene_directory(compose_scene, tmp_path):
    for name, objects in SCENES.items():
        Image.fromarray(compose_scene(objects)).save(tmp_path / f"{name}.png")
    return tmp_path


def test_box_and_background_enrollment_apply_to_find_and_classify(
    start_server, classifier, compose_scene, encode_image
):
    def create_upload(*objects):
        return {"photos": ("scene.png", encode_image(Image.fromarray(compose_scene(objects)), format="PNG"))}

    client = start_server()
    cup_upload = create_upload(("coffee", 1, (360, 120, 520, 240)))
    assert client.post("api/find", files=cup_upload).json()["detail"] == "the gallery is empty: teach a class first"
    for box in ("1,2,3", "a,b,c,d", "50,50,50,50", "700,0,800,90", "nan,0,1,1"):
        assert "box" in client.post("api/enroll", params={"name": "cup", "box": box}, files=cup_upload).json()["detail"]
    assert client.post("api/enroll?name=cup&box=360,120,520,240", files=cup_upload).json()["added"] == 1
    assert client.post("api/background", files=create_upload()).json()["added"] == 1
    assert client.get("api/background").json() == classifier.background_ids != []
    status = client.get("api/status").json()
    origin = {key: status[key] for key in ("model", "gallery")}
    assert origin == classifier.origin.as_dict()

    files = [*create_upload(("coffee", 2, (64, 48, 224, 168))).items(), ("photos", ("notes", b"words"))]
    find_response, error_response = client.post("api/find", files=files).json()
    assert [(detection["label"], detection["box"]) for detection in find_response["result"]["detections"]] == [
        ("cup", pytest.approx([0.1, 0.1, 0.35, 0.35], abs=0.05))
    ]
    assert error_response["error"].startswith("notes: not an image")
    [empty_response] = client.post("api/classify", files=create_upload()).json()
    assert (empty_response["result"]["label"], empty_response["result"]["empty"]) == (None, True)
    assert origin.items() <= empty_response["result"].items() & find_response["result"].items()

    image_ids = [*classifier.photo_ids["cup"], *classifier.background_ids]
    object_heat, background_heat = (client.get(f"api/photos/{id}/selection").json()["heat"] for id in image_ids)
    assert len(set(base64.b64decode(object_heat))) > 1 and background_heat is None
    assert client.delete("api/background").status_code == 204
    assert client.get("api/status").json()["gallery"] != origin["gallery"]


def test_walkthrough_in_chromium_on_loopback(start_server, camera, browser, scene_directory):
    client = start_server(camera.url)
    with open_chromium_page(browser, "desktop") as page:
        run_walkthrough(
            ChromiumDriver(page, "desktop"), str(client.base_url), client, camera, scene_directory, "chromium-desktop"
        )


def test_walkthrough_on_phone_and_firefox_through_non_loopback_address(scene_directory, default_bundle):
    if not all(map(shutil.which, ["chromium", "firefox-esr", "ip", "unshare"])):
        pytest.skip("requires chromium, firefox-esr, ip and unshare on PATH")
    if subprocess.run([*UNSHARE_COMMAND, "true"]).returncode:
        pytest.skip("requires permission to create namespaces")
    setup_script = f'ip link set lo up && ip address add {NON_LOOPBACK_ADDRESS}/32 dev lo && exec "$@"'
    command = [sys.executable, "-m", "tests.runtime.web.walkthrough", scene_directory]
    subprocess.run(
        [*UNSHARE_COMMAND, "sh", "-c", setup_script, "sh", *command],
        cwd=Path(__file__).parents[3],
        check=True,
        timeout=600,
    )
    assert len(list(scene_directory.glob("*-7-removed.png"))) == 3
