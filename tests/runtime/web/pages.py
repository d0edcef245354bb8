"""Playwright helpers for the page's elements."""

from playwright.sync_api import expect

from tests.runtime.web.browsers import TIMEOUT_SECONDS

expect.set_options(timeout=1000 * TIMEOUT_SECONDS)
GET_CLIPPED_TEXTS_SCRIPT = """(elements) => elements
    .filter((element) => element.scrollWidth > element.clientWidth)
    .map((element) => element.textContent)"""


def drop_files(page, selector, *paths):
    """Drop `paths` on `selector` as a file manager does, so that directories arrive as directories."""
    page.locator(selector).evaluate("(target) => target.scrollIntoView({ block: 'center' })")
    box = page.locator(selector).bounding_box()
    session = page.context.new_cdp_session(page)
    data = {"items": [], "files": list(map(str, paths)), "dragOperationsMask": 1}
    for event_type in ("dragEnter", "dragOver", "drop"):
        session.send(
            "Input.dispatchDragEvent", {"type": event_type, "x": box["x"] + 20, "y": box["y"] + 8, "data": data}
        )


def submit_dialog(page, button, text=None):
    dialog = page.get_by_role("dialog").last
    if text is not None:
        dialog.get_by_role("textbox").fill(text)
    dialog.get_by_role("button", name=button).click()


def find_message(page, text, kind=""):
    return page.locator(f"#messages > div{kind}", has_text=text)


def click_undo(page, text):
    find_message(page, text).get_by_role("button", name="Undo").click()
    expect(find_message(page, "Undone", ".hint")).to_be_visible()


def has_no_horizontal_overflow(page):
    return page.locator("html, main").evaluate_all(GET_CLIPPED_TEXTS_SCRIPT) == []
