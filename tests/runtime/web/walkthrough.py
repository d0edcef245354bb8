"""A walkthrough of the page's main features, for any browser driver.

Run as a program with a directory of scene images, it serves on every interface and uses a non-loopback address.
"""

import io
import subprocess
import sys
from pathlib import Path

import httpx
import numpy as np
from PIL import Image

from tests.polling import wait_until
from tests.runtime.web.browsers import (
    TIMEOUT_SECONDS,
    ChromiumDriver,
    FirefoxDriver,
    launch_chromium,
    launch_firefox,
    open_chromium_page,
)
from tests.runtime.web.fake_camera import run_fake_camera

NON_LOOPBACK_ADDRESS = "192.0.2.1"  # reserved for documentation; it exists only in the test's network namespace
CUP_BOX = (360, 120, 520, 240)
SCENES = {
    "empty": [],
    "cat": [("chelsea", 1, (80, 60, 560, 420))],
    "cup": [("coffee", 1, CUP_BOX)],
    "cups": [("coffee", 2, (60, 60, 220, 180)), ("coffee", 3, (380, 280, 540, 400))],
}
# The cup is brown, and the background is gray.
_IS_CUP_SHOWN_SCRIPT = """() => document.getElementById("image").getContext("2d").getImageData(400, 140, 80, 80).data
    .some((red, index, data) => index % 4 === 0 && red > data[index + 2] + 80 && red > data[index + 1] + 50)"""


def run_walkthrough(driver, link, client, camera, directory, title):
    """Use each feature of the page at `link`, whose gallery must be empty.

    `directory` contains an image for each of `SCENES`, and receives screenshots whose names start with `title`.
    """

    def show_scene(name):
        camera.set_image(image := Image.open(directory / f"{name}.png"))
        wait_until(lambda: _matches_image(client.get("api/frame"), image, 2))

    def capture_step(step):
        assert driver.evaluate("() => document.documentElement.scrollWidth") <= driver.viewport["width"]
        (directory / f"{title}-{step}.png").write_bytes(driver.take_screenshot())

    def get_classes():
        return {entry["name"]: entry["photos"] for entry in client.get("api/classes").json()}

    show_scene("empty")
    driver.goto(link)
    driver.wait_for_text("#badge", "Live")
    driver.wait_for_text("#background-prompt", "take the empty view")
    capture_step("1-prompt")
    driver.click("#accept-prompt")
    driver.wait_for_text("#background .thumbnail.loaded")
    driver.wait_until_hidden("#background-prompt")

    show_scene("cat")
    driver.fill_text("#name", "<b>猫")
    driver.click("#record", hold_seconds=1)
    driver.wait_for_text("#label", "^<b>猫$")
    capture_step("2-recorded")
    show_scene("empty")
    driver.wait_for_text("#label", "Empty")

    show_scene("cup")
    driver.fill_text("#name", "cup")
    wait_until(lambda: driver.evaluate(_IS_CUP_SHOWN_SCRIPT), TIMEOUT_SECONDS)  # the page lags behind the camera
    driver.click("#freeze")
    driver.wait_for_text("#badge", "Frozen")
    show_scene("cups")
    corners = np.divide(CUP_BOX, (640, 480) * 2).tolist()
    # Pause before the release: after a fling gesture, the browser ignores the next tap.
    driver.drag("#frame", corners[2:], (0.7, 0.4), corners[:2], hold_seconds=0.3)
    driver.wait_for_text("#enroll-still", "Teach the box")
    capture_step("3-box")
    driver.click("#enroll-still")
    driver.wait_for_text("#messages", "Added 1 box to “cup”")
    assert _matches_image(
        client.get(f"api/photos/{get_classes()['cup'][0]}"), Image.open(directory / "cup.png").crop(CUP_BOX), 10
    )

    driver.click("#back")
    driver.wait_for_text("#counts", r"^cup \u00d72 \d+%, \d+%$")
    driver.wait_for_text("#boxes span", r"cup \d+%")
    capture_step("4-detections")
    driver.choose_files("#open-image", directory / "cup.png")
    driver.wait_for_text("#badge", "Photo: cup.png")
    driver.wait_for_text("#counts", r"^cup \u00d71 \d+%$")

    driver.click("#check")
    driver.wait_for_text("[data-name=cup] .advice", "Add 4 more")
    driver.click("#show-selection")
    driver.wait_for_text("[data-name=cup] .thumbnail.loaded")
    capture_step("5-advice")
    driver.click("[data-name=cup] .thumbnail")
    driver.wait_for_text("dialog figure.loaded")
    driver.wait_for_text("dialog", "removes the class too")
    capture_step("6-selection")
    driver.click("dialog .danger")
    driver.wait_for_text("#messages", "Removed “cup” with its only photo")
    driver.wait_until_hidden("#counts li")
    assert list(get_classes()) == ["<b>猫"]
    capture_step("7-removed")
    driver.click("#messages > :last-child .undo")
    driver.wait_for_text("#counts", r"^cup \u00d71 \d+%$")
    driver.wait_until_hidden("#messages .error")


def _matches_image(response, image, max_difference):
    actual = Image.open(io.BytesIO(response.content)) if response.is_success else None
    return actual and np.abs(np.asarray(actual.resize((8, 6)), int) - image.resize((8, 6))).mean() < max_difference


def main(directory):
    with run_fake_camera(Image.open(directory / "empty.png")) as camera:
        command = [sys.executable, "-m", "tclds_rt", "serve", "--host", "0.0.0.0", "--threads", "1"]
        command += ["--camera", camera.url, "--gallery", directory / "gallery"]
        with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as server:
            try:
                link = next(line.strip() for line in server.stdout if NON_LOOPBACK_ADDRESS in line)
                _run_in_browsers(link, camera, directory)
            finally:
                server.terminate()


def _run_in_browsers(link, camera, directory):
    url, token = link.split("#token=")
    with httpx.Client(
        base_url=url, headers={"Authorization": f"Bearer {token}"}, timeout=60, trust_env=False
    ) as client:

        def run_with_driver(driver, title):
            run_walkthrough(driver, link, client, camera, directory, title)
            assert driver.evaluate("() => [location.hostname, isSecureContext]") == [NON_LOOPBACK_ADDRESS, False]
            driver.evaluate("() => sessionStorage.removeItem('task')")  # Firefox reuses its tab
            (directory / "gallery").unlink()

        with launch_chromium() as browser, open_chromium_page(browser, "phone") as page:
            run_with_driver(ChromiumDriver(page, "phone"), "chromium-phone")
        with launch_firefox() as send_command:
            for device in ("desktop", "phone"):
                run_with_driver(FirefoxDriver(send_command, device), f"firefox-{device}")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
