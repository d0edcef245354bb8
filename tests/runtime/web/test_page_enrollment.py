"""Naming, box drawing and messages on the page, in headless Chromium at desktop and phone viewport sizes."""

import io
import re

import numpy as np
import pytest
from PIL import Image
from playwright.sync_api import expect

from tclds_rt.images.boxes import Box
from tests.runtime.web.browsers import ChromiumDriver
from tests.runtime.web.pages import click_undo, drop_files, find_message, submit_dialog

pytestmark = pytest.mark.slow

BOX_CORNERS = [(0.2, 0.2), (0.6, 0.7)]
GET_COVERED_CONTROLS_SCRIPT = """(controls) => {
    const area = document.querySelector("main").getBoundingClientRect();
    return controls.filter((control) => {
        const { left, right, top, bottom } = control.getBoundingClientRect();
        return [...document.querySelectorAll("#messages > div")].some((message) => {
            const other = message.getBoundingClientRect();
            const height = Math.min(bottom, area.bottom, other.bottom) - Math.max(top, area.top, other.top);
            return height > 0 && Math.min(right, other.right) > Math.max(left, other.left);
        });
    }).map((control) => control.id || control.textContent);
}"""


@pytest.fixture
def driver(page):
    return ChromiumDriver(page, "phone" if page.evaluate("navigator.maxTouchPoints") else "desktop")


@pytest.fixture
def open_still(page, start_server, detector, save_image):
    """A function that opens the page with a still image, and returns the API client."""

    def open_page():
        client = start_server()
        page.goto(str(client.base_url))
        expect(page.locator("#count")).to_have_text(re.compile(r"\d"))
        drop_files(page, "#view", save_image("scene.png"))
        expect(page.locator("#badge")).to_have_text("Photo: scene.png")
        return client

    return open_page


def draw_box(driver, corners=BOX_CORNERS):
    driver.drag("#frame", *corners, hold_seconds=0.3)  # after a fling gesture, the browser ignores the next tap


def enroll_box(page, driver, name):
    page.fill("#name", name)
    draw_box(driver)
    page.click("#enroll-still")


def test_name_from_dialog_is_not_reused(page, driver, start_server, classifier, save_image):
    page.goto(str(start_server().base_url))
    expect(page.locator("#count")).to_have_text("0 classes")
    (invalid_path := save_image("cut.jpg")).write_bytes(b"not an image")
    for path, name, message in [
        (save_image("a.jpg"), "cat", "Added 1 photo to “cat”"),
        (invalid_path, "dog", "Nothing was added to “dog”"),
        (save_image("b.jpg", "coffee"), "cup", "Added 1 photo to “cup”"),
    ]:
        driver.choose_files("#add", path)
        submit_dialog(page, "Teach", name)
        expect(find_message(page, message)).to_be_visible()
    expect(page.locator("#name")).to_have_value("")
    assert classifier.classes == {"cat": 1, "cup": 1}


def test_name_field_follows_rename_and_its_undo(page, start_server, enrolled_classifier):
    page.goto(str(start_server().base_url))
    page.click("[data-name=cat] .name")
    page.click("[data-name=cat] .rename")
    submit_dialog(page, "Rename", "kitten")
    expect(page.locator("#name")).to_have_value("kitten")
    click_undo(page, "Renamed")
    expect(page.locator("#name")).to_have_value("cat")


def test_repeated_taps_enroll_one_box(page, driver, open_still, classifier):
    open_still()
    enrollment_urls = []
    page.on("request", lambda request: "api/enroll" in request.url and enrollment_urls.append(request.url))
    page.fill("#name", "cat")
    draw_box(driver)
    page.dblclick("#enroll-still")
    expect(page.locator("#messages p")).to_have_text(["Added 1 box to “cat”, which now has 1 photo."])
    page.click("#enroll-still")
    expect(find_message(page, "Draw a box")).to_be_visible()
    assert len(enrollment_urls) == 1 and classifier.classes == {"cat": 1}


def test_tiny_box_is_explained_and_thin_box_is_drawn(page, driver, open_still, classifier):
    open_still()
    page.fill("#name", "cat")
    width, height = (page.locator("#frame").bounding_box()[key] for key in ("width", "height"))
    draw_box(driver, [(0.5, 0.5), (0.7, 0.7), (0.5 + 5 / width, 0.5 + 5 / height)])
    expect(find_message(page, "too small")).to_be_visible()
    page.click("#enroll-still")
    expect(find_message(page, "Draw a box")).to_be_visible()
    assert classifier.classes == {}
    draw_box(driver, [(0.5, 0.2), (0.5 + 6 / width, 0.8)])
    expect(page.locator("#drawn-box")).to_be_visible()


def test_box_enrollment_selects_find_and_choice_survives_reload(page, driver, open_still, detector, save_image):
    detector.objects = [("cat", 0.9, (0.2, 0.2, 0.6, 0.7))]
    open_still()
    enroll_box(page, driver, "cat")
    expect(find_message(page, "Added 1")).to_be_visible()
    drop_files(page, "#view", save_image("other.png", "coffee"))
    expect(page.locator("#label")).to_have_text("1 found")
    for script in ("", "sessionStorage.clear()"):  # the latter is a new tab, where the gallery determines the task
        page.evaluate(script)
        page.reload()
        expect(page.locator("[value=find]")).to_be_checked()
    page.check("[value=classify]")
    page.reload()
    expect(page.locator("#count")).to_have_text("1 class")
    expect(page.locator("[value=classify]")).to_be_checked()


def test_image_stays_visible_around_drawn_box(page, driver, open_still, enrolled_classifier, load_sample_image):
    open_still()
    expect(page.locator("#label")).to_have_text("cat")
    draw_box(driver, [(0.4, 0.4), (0.6, 0.6)])
    screenshot = Image.open(io.BytesIO(page.locator("#frame").screenshot())).convert("L")
    contrast_ratio = np.std(screenshot) / np.std(load_sample_image("chelsea").convert("L"))
    assert np.mean(screenshot) > 0.75 * np.mean(load_sample_image("chelsea").convert("L")) and contrast_ratio > 0.75


def test_message_covers_no_control(page, driver, open_still, enrolled_classifier, tmp_path):
    page.set_viewport_size(page.viewport_size | {"height": 600})
    open_still()
    enroll_box(page, driver, "Arla-Natural-Mild-Low-Fat-Yoghurt")
    expect(find_message(page, "Added 1")).to_be_in_viewport(ratio=0.99)
    page.screenshot(path=tmp_path / "message.png")
    for selector in ("#stage", "#add", "[data-name=cup]", "#background"):
        page.locator(selector).evaluate("(target) => target.scrollIntoView({ block: 'end' })")
        assert page.locator("main :is(button, input, #stage)").evaluate_all(GET_COVERED_CONTROLS_SCRIPT) == []
        expect(find_message(page, "Added 1")).to_be_in_viewport(ratio=0.99)


def test_undo_is_offered_again_only_if_it_can_work(page, start_server, enrolled_classifier):
    page.goto(str(start_server().base_url))
    page.click("[data-name=cat] .rename")
    submit_dialog(page, "Rename", "kitten")
    expect(find_message(page, "Renamed")).to_be_visible()
    enrolled_classifier.rename("cup", "cat")
    page.click("#messages .undo")
    expect(find_message(page, "already has", ".error")).to_be_visible()
    start_server()
    page.click("#messages .undo")
    expect(page.locator("#messages .error")).to_be_visible()
    expect(page.locator("#messages .undo")).to_be_hidden()
    expect(page.locator("#messages .error")).to_contain_text("restarted")


def test_similar_class_name_is_pointed_out(page, driver, start_server, enrolled_classifier, save_image):
    page.goto(str(start_server().base_url))
    expect(page.locator("#count")).to_have_text("2 classes")
    page.fill("#name", "Cat")
    driver.choose_files("#add", save_image("a.jpg"))
    expect(find_message(page, "Added 1 photo to “Cat”")).to_contain_text("“cat” is a separate class")
    page.click("[data-name=Cat] .rename")
    submit_dialog(page, "Rename", "CUP")
    expect(find_message(page, "Renamed")).to_contain_text("“cup” is a separate class")


def test_note_mentions_enrolled_background(page, open_still, classifier, load_sample_image):
    classifier.enroll_background(load_sample_image("grass"))
    open_still()
    expect(page.locator("#detail")).to_contain_text("Only the empty view is taught")


def test_context_and_other_label_are_shown(page, driver, open_still, classifier, tmp_path):
    open_still()
    enroll_box(page, driver, "cat")
    expect(find_message(page, "Added 1")).to_be_visible()
    enroll_box(page, driver, "dog")
    expect(find_message(page, "to “dog”")).to_contain_text("also in “cat”")
    page.click("[data-name=cat] .thumbnail")
    expect(page.locator("dialog .context canvas")).to_be_visible()
    height, width, _ = classifier.photo_context(classifier.photo_ids["cat"][0]).shape
    assert page.locator("dialog .context canvas").evaluate("(canvas) => [canvas.width, canvas.height]") == [
        width,
        height,
    ]
    page.screenshot(path=tmp_path / "context.png")


def test_added_context_is_reported_and_undone(page, open_still, classifier, tmp_path):
    open_still()
    page.press("#stage", "ArrowLeft")  # the initial box
    image = np.asarray(Image.open(tmp_path / "scene.png"))
    classifier.enroll("cat", image[Box(0.3, 0.3, 0.7, 0.7).to_slices(*image.shape[:2])], "rgb")
    page.fill("#name", "cat")
    page.click("#enroll-still")
    expect(find_message(page, "“cat” had that box as a close-up")).to_be_visible()
    [image_id] = classifier.photo_ids["cat"]
    assert classifier.photo_context(image_id) is not None
    click_undo(page, "close-up")
    assert classifier.photo_context(image_id) is None
