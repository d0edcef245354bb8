"""The page's edge cases, in headless Chromium at desktop and phone viewport sizes."""

import re
import threading
from contextlib import closing

import pytest
from playwright.sync_api import expect

from tclds_rt.gallery.store import Gallery, NewImage
from tests.runtime.web.browsers import TIMEOUT_SECONDS, VIEWPORTS
from tests.runtime.web.pages import (
    GET_CLIPPED_TEXTS_SCRIPT,
    click_undo,
    drop_files,
    find_message,
    has_no_horizontal_overflow,
    submit_dialog,
)

pytestmark = pytest.mark.slow

# Synthetic events, because on a busy machine a real click can last long enough to count as a hold.
SHORT_PRESS_SCRIPT = """(button) => ["keydown", "keyup"]
    .map((type) => new KeyboardEvent(type, { key: " " }))
    .forEach((event) => button.dispatchEvent(event))"""
desktop_only = pytest.mark.parametrize("page", ["desktop"], indirect=True)


def test_token_prompt_does_not_submit_other_dialog(page, start_server, enrolled_classifier):
    page.goto(f"{(url := str(start_server(token='the-first-runs-token').base_url))}#token=the-first-runs-token")
    for button, token in ((".remove", "the-second-runs-token"), (".rename", "the-third-runs-token")):
        page.click(f"[data-name=cat] {button}")
        start_server(token=token)
        expect(page.get_by_role("dialog").last).to_contain_text(re.compile("refused.*share/tclds/token", re.DOTALL))
        page.keyboard.type(f"{token}\n")
        expect(page.get_by_role("dialog")).to_have_text(re.compile("“cat”"))
        submit_dialog(page, "Cancel")
    assert page.url == url
    page.reload()
    expect(page.locator("#count")).to_have_text("2 classes")
    assert enrolled_classifier.classes == {"cat": 2, "cup": 2}


def test_dropped_directories_are_previewed_enrolled_and_undone(page, start_server, classifier, save_image, tmp_path):
    for number in range(10):
        save_image(f"parts/00{number}/a.JPG", "microaneurysms", number)
    save_image("parts/000/more/b.webp")
    save_image("parts/@eaDir/a.jpg")
    for name in (".DS_Store", "000/._a.jpg", "000/notes.txt"):
        (tmp_path / "parts" / name).write_text("not an image")
    page.goto(str(start_server().base_url))
    expect(page.locator("#count")).to_have_text("0 classes")
    page.fill("#name", "left over")
    drop_files(page, "#controls", tmp_path / "parts")
    expect(page.get_by_role("dialog")).to_contain_text("Teach 10 classes?")
    fields = page.get_by_role("dialog").get_by_role("textbox").all()
    assert [field.input_value() for field in fields] == [f"00{number}" for number in range(10)]
    assert classifier.classes == {} and has_no_horizontal_overflow(page)
    for field, name in zip(fields[1:], ["nut", *[""] * 8], strict=True):
        field.fill(name)
    submit_dialog(page, "Teach")
    expect(find_message(page, "Added 3 photos to 2 classes")).to_be_visible()
    assert classifier.classes == {"000": 2, "nut": 1}
    click_undo(page, "Added 3")
    assert classifier.classes == {}


def test_dropped_file_needs_name_except_on_background(page, start_server, classifier, save_image):
    image_path = save_image("a.JPG", "microaneurysms")
    page.goto(str(start_server().base_url))
    expect(page.locator("#count")).to_have_text("0 classes")
    page.fill("#name", "left over")
    drop_files(page, "#controls", image_path)  # a name is requested, since the drop may have been aimed at the view
    expect(page.get_by_role("dialog")).to_contain_text("What does a.JPG show?")
    submit_dialog(page, "Cancel")
    drop_files(page, "#background", image_path)
    page.click("#remove-background")
    assert len(classifier.background_ids) == 1
    submit_dialog(page, "Remove")
    expect(page.locator("#background .count")).to_have_text("0 photos")
    assert classifier.classes == {} and classifier.background_ids == []


def test_still_image_result_follows_gallery_changes(page, start_server, enrolled_classifier, save_image):
    page.route("**/api/photos/*", lambda route: route.abort(), times=4)
    page.goto(str(start_server().base_url))
    expect(page.locator("#count")).to_have_text("2 classes")
    expect(page.locator("#record")).to_be_hidden()
    drop_files(page, "#view", save_image("query.tiff", "rocket"))
    expect(page.locator("#label")).to_have_text("Unknown")
    image_with_heat_map = page.evaluate("image.toDataURL()")
    page.uncheck("#heat")
    assert page.evaluate("image.toDataURL()") != image_with_heat_map
    page.fill("#name", "rocket")
    page.press("#name", "Enter")
    expect(page.locator("#label")).to_have_text("rocket")
    page.locator("#background").scroll_into_view_if_needed()
    expect(page.locator(".thumbnail.loaded")).to_have_count(5)

    page.click("[data-name=rocket] .rename")
    submit_dialog(page, "Rename", "cup")
    expect(page.get_by_role("alert")).to_contain_text("The gallery already has a class “cup”")
    expect(page.get_by_role("dialog").get_by_role("textbox")).to_have_value("cup")
    page.get_by_role("dialog").get_by_role("textbox").fill(name := "a/b" * 60)
    page.keyboard.press("Enter")
    expect(page.locator("#label")).to_have_text(name)
    expect(page.locator(".rename").first).to_be_focused()
    expect(page.locator("#name")).to_have_value(name)
    assert has_no_horizontal_overflow(page)

    page.locator(".remove").first.click()
    submit_dialog(page, "Remove")
    expect(page.locator("#label")).to_have_text("Unknown")
    click_undo(page, "Removed")
    expect(page.locator("#label")).to_have_text(name)


def test_overlapping_enrollments_report_own_outcomes(
    page, start_server, enrolled_classifier, save_image, tmp_path, monkeypatch
):
    started = threading.Event()
    may_finish = threading.Event()
    add_images = enrolled_classifier.add_images

    def add_images_when_allowed(*args, **kwargs):
        started.set()
        assert may_finish.wait(TIMEOUT_SECONDS)
        return add_images(*args, **kwargs)

    monkeypatch.setattr(enrolled_classifier, "add_images", add_images_when_allowed)
    (large_path := tmp_path / "large.jpg").write_bytes(bytes(1_100_000))
    image_path = save_image("cat.jpg")
    (truncated_path := tmp_path / "cut.jpg").write_bytes(image_path.read_bytes()[:3000])
    page.goto(str(start_server(max_upload_bytes=10**6).base_url))
    drop_files(page, "[data-name=cat]", image_path)
    expect(find_message(page, "Learning “cat”")).to_be_visible()
    assert started.wait(TIMEOUT_SECONDS)
    page.click("[data-name=cat] .rename")
    submit_dialog(page, "Rename", "kitten")
    expect(page.locator("[data-name=kitten]")).to_be_visible()
    drop_files(page, "#controls", image_path, truncated_path)
    submit_dialog(page, "Teach", "dog")
    may_finish.set()
    expect(find_message(page, "Added 1 photo to “kitten”, which now has 3")).to_be_visible()
    error_message = find_message(
        page, "Nothing was added to “dog”: cut.jpg: the image is damaged or cut short.", ".error"
    )
    expect(error_message).to_be_visible()
    expect(page.locator("#name")).to_have_value("dog")
    assert enrolled_classifier.classes == {"cup": 2, "kitten": 3}
    drop_files(page, "[data-name=cup]", large_path)
    expect(find_message(page, re.compile("Nothing was added.*over the limit of 1 MB"))).to_be_visible()
    error_message.get_by_role("button", name="Dismiss").click()
    expect(error_message).to_be_hidden()


def test_page_follows_camera_disconnects_and_server_restarts(page, start_server, camera, classifier, load_sample_image):
    camera.disconnected.set()
    url = str(start_server().base_url)
    requested_urls = []
    page.on("request", lambda request: requested_urls.append(request.url))
    page.goto(url)
    expect(page.locator("#notice")).to_contain_text("start the server with --camera")
    start_server(camera.url)
    expect(page.locator("#notice")).to_contain_text("Waiting for the camera. Check the address")
    camera.disconnected.clear()
    expect(page.locator("#detail")).to_contain_text("Nothing is taught")
    page.click("#decline-prompt")
    page.click("#record")
    expect(find_message(page, "Name the object first.")).to_be_visible()
    page.fill("#name", "cat")
    page.locator("#record").evaluate(SHORT_PRESS_SCRIPT)
    expect(find_message(page, "Nothing was added. Keep the button down")).to_be_visible()
    assert classifier.classes == {}

    page.press("#name", "Enter")
    with page.expect_response("**/api/recordings?"):
        page.keyboard.down("Space")
    page.wait_for_timeout(1000)
    camera.disconnected.set()
    expect(page.locator("#notice")).to_contain_text("disconnected")
    expect(page.locator("#image")).to_be_hidden()
    expect(page.locator("#label")).to_be_empty()
    page.keyboard.up("Space")
    expect(
        find_message(page, "The camera dropped out while you held. Added 1 photo to “cat”", ".error")
    ).to_be_visible()
    camera.set_image(load_sample_image("rocket"))
    camera.disconnected.clear()
    expect(page.locator("#label")).to_have_text("Unknown")
    assert camera.password not in page.content()
    start_server()
    expect(page.locator("#notice")).to_contain_text("start the server with --camera")
    expect(page.locator("#record")).to_be_hidden()
    assert all(requested_url.startswith((url, "data:")) for requested_url in requested_urls)


@desktop_only
def test_controls_fit_in_landscape_and_with_large_font(page, start_server, camera, tmp_path):
    page.set_viewport_size({"width": 932, "height": 350})
    page.goto(str(start_server(camera.url).base_url))
    for selector in ("#image", "#name", "#record", "#freeze", "#accept-prompt"):
        expect(page.locator(selector)).to_be_in_viewport(ratio=0.99)
    page.screenshot(path=tmp_path / "landscape.png")
    page.evaluate("document.documentElement.style.fontSize = '200%'")
    for size in (*VIEWPORTS.values(), page.viewport_size):
        page.set_viewport_size(size)
        page.locator("#record").scroll_into_view_if_needed()
        expect(page.locator("#record")).to_be_in_viewport(ratio=0.99)
        page.screenshot(path=tmp_path / f"large-{size['width']}.png")
        assert page.locator("button").evaluate_all(GET_CLIPPED_TEXTS_SCRIPT) == [] and has_no_horizontal_overflow(page)


@desktop_only
def test_box_is_drawn_with_keyboard(page, start_server, classifier, save_image, load_sample_image):
    page.goto(str(start_server().base_url))
    expect(page.locator("#count")).to_have_text("0 classes")
    drop_files(page, "#view", save_image("cat.png"))
    expect(page.locator("#badge")).to_have_text("Photo: cat.png")
    for key in ("ArrowLeft", "ArrowLeft", *["Shift+ArrowRight"] * 5):
        page.press("#stage", key)
    page.fill("#name", "nose")
    page.press("#name", "Enter")
    expect(page.locator("#count")).to_have_text("1 class")
    height, width, _ = classifier.photo(classifier.photo_ids["nose"][0]).shape
    assert (width / 0.5, height / 0.4) == pytest.approx(load_sample_image("chelsea").size, abs=4)


def test_large_class_list_is_paginated(page, start_server, gallery_path, encode_image):
    page.goto(str(start_server().base_url))
    expect(page.locator("#count")).to_have_text("0 classes")
    images = [NewImage("digest", "", encode_image("microaneurysms"), b"")]
    with closing(Gallery(gallery_path)) as gallery:
        gallery.add_images({f"part {number:03}": images for number in range(1000)}, "another model")
    expect(page.locator("#count")).to_have_text("1,000 classes")
    expect(page.locator("#classes h3")).to_have_count(30)
    page.click("#more")
    expect(page.locator("#classes h3")).to_have_count(60)
    page.fill("#filter", "PART 987")
    expect(page.locator("#classes h3")).to_have_text(["part 987"])
    page.click(".rename")
    submit_dialog(page, "Rename", "washer")
    expect(page.locator("#classes h3").first).to_have_text("washer")
    expect(page.locator("#filter")).to_have_value("")


@desktop_only
def test_other_origin_cannot_enroll_read_or_embed(
    page, start_server, enrolled_classifier, other_origin_url, encode_image
):
    url = str(start_server().base_url)
    page.goto(other_origin_url)
    script = """async ([url, bytes]) => {
        const body = new FormData();
        body.append("photos", new Blob([new Uint8Array(bytes)]), "a.jpg");
        await fetch(`${url}api/enroll?name=planted`, { method: "POST", mode: "no-cors", body }).catch(() => {});
        await fetch(`${url}api/classes?name=cat`, { method: "DELETE" }).catch(() => {});
        return Object.assign(new Image(), { src: `${url}api/photos/1` }).decode().then(() => "seen", () => "refused");
    }"""
    assert page.evaluate(script, [url, list(encode_image("microaneurysms"))]) == "refused"
    assert enrolled_classifier.classes == {"cat": 2, "cup": 2}
    with page.expect_console_message(lambda entry: re.search("frame-ancestors", entry.text)):
        page.set_content(f'<iframe src="{url}"></iframe>')
    assert page.frames[1].locator("#controls").count() == 0
