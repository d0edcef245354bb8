"""Drivers that simulate a mouse, a finger and a keyboard in Chromium and Firefox."""

import base64
import itertools
import json
import os
import re
import shutil
import subprocess
import tempfile
import time
from contextlib import closing, contextmanager

from playwright.sync_api import sync_playwright
from websockets.sync.client import connect

from tests.polling import wait_until

VIEWPORTS = {"desktop": {"width": 1280, "height": 800}, "phone": {"width": 360, "height": 740}}
TIMEOUT_SECONDS = 90  # the first detection compiles a network
_OFFLINE_FLAGS = [
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1, EXCLUDE 192.0.2.1",
    "--no-proxy-server",
    "--disable-gpu",
    "--disable-quic",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
]
_VISIBLE_TEXTS_SCRIPT = (
    "(selector) => [...document.querySelectorAll(selector)].filter((e) => e.checkVisibility()).map((e) => e.innerText)"
)
_UNCOVERED_BOX_SCRIPT = """(selector) => {
    const target = document.querySelector(selector);
    target?.scrollIntoView({ block: "center" });
    const { x, y, width, height } = target?.getBoundingClientRect() ?? {};
    return width && target.contains(document.elementFromPoint(x + width / 2, y + height / 2)) && [x, y, width, height];
}"""


class BrowserDriver:
    """The operations that both browsers share. The "phone" `device` uses touch input, and "desktop" a mouse."""

    def __init__(self, device):
        self.viewport = VIEWPORTS[device]
        self.uses_touch = device == "phone"

    def wait_for_text(self, selector, pattern=""):
        self._wait_for_value(
            _VISIBLE_TEXTS_SCRIPT, selector, lambda texts: any(re.search(pattern, text) for text in texts)
        )

    def wait_until_hidden(self, selector):
        self._wait_for_value(_VISIBLE_TEXTS_SCRIPT, selector, lambda texts: not texts)

    def click(self, selector, hold_seconds=0):
        self.drag(selector, (0.5, 0.5), hold_seconds=hold_seconds)

    def drag(self, selector, *normalized_points, hold_seconds=0):
        """Drag through `normalized_points`, which are relative to the element `selector`."""
        x, y, width, height = self._wait_for_value(_UNCOVERED_BOX_SCRIPT, selector, bool)
        self.press_pointer([(round(x + width * u), round(y + height * v)) for u, v in normalized_points], hold_seconds)

    def fill_text(self, selector, text):
        self.click(selector)
        self.evaluate("(selector) => document.querySelector(selector).select()", selector)
        self.type_text(text)

    def _wait_for_value(self, function, selector, is_expected):
        value = None

        def has_expected_value():
            nonlocal value
            value = self.evaluate(function, selector)
            return is_expected(value)

        def format_state():
            return f"{selector} is {value} in {self.evaluate(_VISIBLE_TEXTS_SCRIPT, 'body')}"

        wait_until(has_expected_value, TIMEOUT_SECONDS, interval_seconds=0.1, message=format_state)
        return value


@contextmanager
def launch_chromium():
    with (
        sync_playwright() as playwright,
        closing(playwright.chromium.launch(executable_path=shutil.which("chromium"), args=_OFFLINE_FLAGS)) as browser,
    ):
        yield browser


@contextmanager
def open_chromium_page(browser, device):
    page_errors = []
    with closing(
        browser.new_page(viewport=VIEWPORTS[device], has_touch=device == "phone", is_mobile=device == "phone")
    ) as page:
        page.on("pageerror", lambda error: page_errors.append(error))
        yield page
    assert page_errors == []


class ChromiumDriver(BrowserDriver):
    def __init__(self, page, device):
        super().__init__(device)
        self._page = page
        self.goto = page.goto
        self.evaluate = page.evaluate
        self.type_text = page.keyboard.type
        self._send_command = page.context.new_cdp_session(page).send

    def press_pointer(self, points, hold_seconds):
        for index, (x, y) in enumerate(points):
            if self.uses_touch:
                event_type = "touchMove" if index else "touchStart"
                self._send_command("Input.dispatchTouchEvent", {"type": event_type, "touchPoints": [{"x": x, "y": y}]})
            else:
                self._page.mouse.move(x, y)
                if not index:
                    self._page.mouse.down()
        time.sleep(hold_seconds)
        if self.uses_touch:
            self._send_command("Input.dispatchTouchEvent", {"type": "touchEnd", "touchPoints": []})
        else:
            self._page.mouse.up()

    def choose_files(self, button, *paths):
        with self._page.expect_file_chooser() as chooser:
            self.click(button)
        chooser.value.set_files(paths)

    def take_screenshot(self):
        return self._page.screenshot()


@contextmanager
def launch_firefox():
    """Yield a function that sends a WebDriver BiDi command. Playwright drives only its own build of Firefox.

    Firefox connects to Mozilla's servers at startup, so use this only in an isolated network namespace.
    """
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as home:
        command = ["firefox-esr", "--headless", "--no-remote", "--profile", home, "--remote-debugging-port=0"]
        with subprocess.Popen(command, stderr=subprocess.PIPE, text=True, env=os.environ | {"HOME": home}) as process:
            try:
                address = next(match[0] for text in process.stderr if (match := re.search(r"ws://\S+", text)))
                with connect(f"{address}/session", max_size=None, proxy=None) as socket:
                    yield _start_bidi_session(socket)
            finally:
                process.terminate()


def _start_bidi_session(socket):
    message_ids = itertools.count()

    def send_command(method, **parameters):
        socket.send(json.dumps({"id": (message_id := next(message_ids)), "method": method, "params": parameters}))
        while (message := json.loads(socket.recv(TIMEOUT_SECONDS))).get("id") != message_id:
            assert message["params"].get("type") != "javascript", message["params"]["text"]  # an uncaught error
        assert message["type"] == "success", message
        return message["result"]

    send_command("session.new", capabilities={"alwaysMatch": {"unhandledPromptBehavior": {"file": "dismiss"}}})
    send_command("session.subscribe", events=["log.entryAdded"])
    return send_command


class FirefoxDriver(BrowserDriver):
    def __init__(self, send_command, device):
        super().__init__(device)
        self._send_command = send_command
        self._context = {"context": send_command("browsingContext.getTree")["contexts"][0]["context"]}
        send_command("browsingContext.setViewport", **self._context, viewport=self.viewport)

    def goto(self, url):
        for target in ("about:blank", url):
            self._send_command("browsingContext.navigate", **self._context, url=target, wait="complete")

    def evaluate(self, function, argument=None):
        return json.loads(
            self._evaluate_expression(f"JSON.stringify(({function})({json.dumps(argument)}) ?? null)")["value"]
        )

    def press_pointer(self, points, hold_seconds):
        first, *rest = ({"type": "pointerMove", "x": x, "y": y} for x, y in points)
        down, up = ({"type": event_type, "button": 0} for event_type in ("pointerDown", "pointerUp"))
        pointer_type = "touch" if self.uses_touch else "mouse"
        actions = [first, down, *rest]
        actions += [{"type": "pause", "duration": round(1000 * hold_seconds)}, up]
        self._perform_actions(
            type="pointer", id=pointer_type, parameters={"pointerType": pointer_type}, actions=actions
        )

    def type_text(self, text):
        actions = [
            {"type": event_type, "value": character} for character in text for event_type in ("keyDown", "keyUp")
        ]
        self._perform_actions(type="key", id="keyboard", actions=actions)

    def choose_files(self, button, *paths):
        self.click(button)
        chooser = {"sharedId": self._evaluate_expression("document.querySelector('[type=file]')")["sharedId"]}
        self._send_command("input.setFiles", **self._context, element=chooser, files=list(map(str, paths)))

    def take_screenshot(self):
        return base64.b64decode(self._send_command("browsingContext.captureScreenshot", **self._context)["data"])

    def _perform_actions(self, **source):
        self._send_command("input.performActions", **self._context, actions=[source])

    def _evaluate_expression(self, expression):
        response = self._send_command(
            "script.evaluate", target=self._context, expression=expression, awaitPromise=False
        )
        return response["result"]
