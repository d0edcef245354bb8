"""How the page shows results, in headless Chromium at desktop and phone viewport sizes."""

import itertools
import re
from contextlib import closing

import numpy as np
import pytest
from PIL import Image
from playwright.sync_api import expect

from tclds_rt.gallery.store import Gallery, NewImage
from tests.polling import wait_until
from tests.runtime.web.browsers import TIMEOUT_SECONDS
from tests.runtime.web.pages import GET_CLIPPED_TEXTS_SCRIPT, drop_files, find_message, has_no_horizontal_overflow

pytestmark = pytest.mark.slow

LONG_NAME = "Arla-Natural-Mild-Low-Fat-Yoghurt"
NAMES = [LONG_NAME, "bolt", "Bravo-Apple-Juice", "cat", "cup", "Granny-Smith", "nut", "Red-Bell-Pepper", "washer"]
GRID_BOXES = [(x, y, x + 0.24, y + 0.22) for y in (0.1, 0.4, 0.7) for x in (0.06, 0.38, 0.7)]
ROW_BOXES = [(x, 0.0, x + 0.11, 0.4) for x in (0.5, 0.62, 0.74, 0.86)]
GET_RECTANGLES_SCRIPT = """(elements) => elements
    .map((element) => element.getBoundingClientRect())
    .map(({ left, top, right, bottom }) => [left, top, right, bottom])"""
GET_COLORS_SCRIPT = "(elements) => elements.map((element) => getComputedStyle(element).borderTopColor)"


@pytest.fixture
def add_classes(classifier, gallery_path, encode_image, enrolled_gallery_path):
    """A function that adds classes to the served gallery without running the model."""
    with closing(Gallery(enrolled_gallery_path)) as source:
        fingerprint = source.get_oldest_fingerprint()
        [descriptors] = source.get_descriptors([1], fingerprint).values()

    def add(*names):
        images = {name: [NewImage(name, "", encode_image("microaneurysms"), descriptors)] for name in names}
        with closing(Gallery(gallery_path)) as gallery:
            gallery.add_images(images, fingerprint)

    return add


def open_in_find(page, url, image_path):
    page.goto(url)
    expect(page.locator("#count")).to_have_text(re.compile(r"\d"))
    page.check("[value=find]")
    drop_files(page, "#view", image_path)
    expect(page.locator("#label")).to_contain_text("found")


def has_overlap(first, second):
    return (np.minimum(first[2:], second[2:]) - np.maximum(first[:2], second[:2])).min() > 0.5


@pytest.mark.parametrize("boxes", [GRID_BOXES, ROW_BOXES], ids=["grid", "row"])
def test_labels_cover_nothing_and_list_is_complete(
    page, start_server, detector, add_classes, compose_scene, tmp_path, boxes
):
    add_classes(*NAMES)
    detector.objects = [(name, 1.0, box) for name, box in zip(NAMES, boxes, strict=False)]
    objects = [("coffee", 1, np.multiply(box, (640, 480) * 2).astype(int)) for box in boxes]
    Image.fromarray(compose_scene(objects)).save(image_path := tmp_path / "scene.png")
    open_in_find(page, str(start_server().base_url), image_path)
    page.screenshot(path=tmp_path / "detections.png")
    labels, outlines, [frame] = (
        page.locator(selector).evaluate_all(GET_RECTANGLES_SCRIPT)
        for selector in ("#boxes span", "#boxes .detection", "#frame")
    )
    assert len(labels) == len(outlines) == len(boxes)
    pairs = [*itertools.combinations(labels, 2), *itertools.product(labels, outlines)]
    assert not any(itertools.starmap(has_overlap, pairs))
    assert (np.subtract(labels, frame) * (1, 1, -1, -1) > -0.5).all()
    assert page.locator("#boxes span, #counts .name").evaluate_all(GET_CLIPPED_TEXTS_SCRIPT) == []
    for name in NAMES[: len(boxes)]:
        expect(page.locator("#counts li", has_text=re.compile(f"{name}.*100%"))).to_be_in_viewport(ratio=0.99)
    assert has_no_horizontal_overflow(page)


def test_colors_are_distinct_and_survive_gallery_changes(
    page, start_server, classifier, detector, add_classes, save_image
):
    def get_colors():
        return page.locator("#boxes .detection").evaluate_all(GET_COLORS_SCRIPT)

    add_classes("Aa", *NAMES)
    detector.objects = [(name, 0.9, box) for name, box in zip(NAMES, GRID_BOXES, strict=True)]
    open_in_find(page, url := str(start_server().base_url), image_path := save_image("scene.png"))
    colors = get_colors()
    channels = np.array([re.findall(r"\d+", color) for color in colors], int)
    assert min(np.linalg.norm(first - second) for first, second in itertools.combinations(channels, 2)) > 60
    classifier.remove("Aa")
    add_classes("Ab", "Ac")
    detector.objects[1] = ("screw", 0.9, GRID_BOXES[1])
    classifier.rename("bolt", "screw")
    expect(page.locator("[data-name=screw]")).to_be_attached()
    open_in_find(page, url, image_path)
    assert get_colors() == colors


def test_long_class_name_is_not_truncated(page, start_server, enrolled_classifier, save_image, tmp_path):
    enrolled_classifier.rename("cat", LONG_NAME)
    page.goto(str(start_server().base_url))
    expect(page.locator("#count")).to_have_text("2 classes")
    drop_files(page, "#view", save_image("cat.png"))
    expect(page.locator("#label")).to_have_text(LONG_NAME)
    page.screenshot(path=tmp_path / "long-name.png")
    assert page.locator("#result .name").evaluate_all(GET_CLIPPED_TEXTS_SCRIPT) == []
    assert page.locator("#result").evaluate("(result) => result.scrollHeight <= result.clientHeight")


@pytest.fixture
def lagging_client(page, start_server, enrolled_classifier, detector, camera):
    """The API client of a page that shows a live result for a cat, while the next detection is blocked."""
    detector.objects = [("cat", 0.9, (0.2, 0.2, 0.8, 0.8))]
    client = start_server(camera.url)
    page.clock.install()
    page.goto(str(client.base_url))
    page.check("[value=find]")
    expect(page.locator("#label")).to_have_text("1 found")
    detector.may_finish.clear()
    assert detector.is_blocked.wait(TIMEOUT_SECONDS)
    return client


@pytest.mark.parametrize("is_frame_retained", [True, False])
def test_freeze_uses_shown_frame(page, lagging_client, enrolled_classifier, camera, is_frame_retained):
    old_frame = lagging_client.get("api/frame").content
    camera.set_image(Image.new("RGB", (8, 6)))
    wait_until(lambda: lagging_client.get("api/frame").content != old_frame)
    if not is_frame_retained:
        page.route(re.compile("api/frame.*number"), lambda route: route.fulfill(status=400, json={"detail": "gone"}))
    page.click("#freeze")
    expect(page.locator("#badge")).to_have_text("Frozen")
    assert page.evaluate("image.width") == (800 if is_frame_retained else 640)
    page.fill("#name", "frozen")
    page.click("#enroll-still")
    expect(find_message(page, "Added 1")).to_be_visible()
    assert enrolled_classifier.photo(enrolled_classifier.photo_ids["frozen"][0]).mean() > 50


def test_slow_result_stays_with_its_age(page, lagging_client, detector, tmp_path):
    page.wait_for_timeout(500)  # the last response arrives
    page.clock.fast_forward(20_000)
    expect(page.locator("#badge")).to_have_text(re.compile(r"^[2-9]\d s ago$"))
    expect(page.locator("#boxes .detection")).to_be_visible()
    expect(page.locator("#label")).to_have_text("1 found")
    page.screenshot(path=tmp_path / "stale.png")
    detector.may_finish.set()
    expect(page.locator("#badge")).to_have_text("Live")
