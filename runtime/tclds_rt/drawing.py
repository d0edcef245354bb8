"""Draws a result over its frame. Also provides the colors and fonts of every drawn report."""

import functools
import io
import shutil
import subprocess
import zlib

import numpy as np
from PIL import Image, ImageDraw, ImageFont

from tclds_rt.errors import escape_unprintable
from tclds_rt.images.frames import Pixels, cv2
from tclds_rt.live.tracks import Tracks, format_totals
from tclds_rt.tasks.classification.result import Result
from tclds_rt.tasks.detection.result import Detections

Color = tuple[int, int, int]
GREEN = (30, 160, 80)
RED = (215, 50, 50)
GRAY = (110, 110, 110)
TEXT_COLOR = (25, 25, 25)

_MIN_FONT_SIZE = 12
_DETECTION_FONT_DIVISOR = 50  # The frame's longer side over the font size.
_CLASSIFICATION_FONT_DIVISOR = 24  # The frame's width over the font size.
# Heights are multiples of the font size.
_LINE_HEIGHT = 1.3
_BANNER_HEIGHT = 1.6
_MAX_TOTALS_LINES = 10
_HEAT_MAP_SIZE = 96
_MIN_BRIGHTNESS = 90  # Of 255, where the heat map is 0.


def draw_overlay(frame: Pixels, result: Result | Detections) -> Image.Image:
    """Return a copy of the RGB `frame` with `result` drawn on it."""
    return _draw_detections(frame, result) if isinstance(result, Detections) else _draw_classification(frame, result)


def _draw_detections(frame: Pixels, detections: Detections) -> Image.Image:
    image = Image.fromarray(frame)
    draw = ImageDraw.Draw(image)
    font_size = max(_MIN_FONT_SIZE, max(image.size) // _DETECTION_FONT_DIVISOR)
    for detection in reversed(detections):  # The most confident detection is drawn on top.
        hue = zlib.crc32(detection.label.encode()) % 360  # A class has the same color in every frame and process.
        color = f"hsl({hue}, 85%, 36%)"
        left, top, right, bottom = (np.array(detection.box) * ((image.width - 1, image.height - 1) * 2)).tolist()
        draw.rectangle((left, top, right, bottom), outline=color, width=font_size // 6)
        text, font = prepare_text(str(detection), font_size)
        label_width = draw.textlength(text, font) + font_size / 2
        label_height = _LINE_HEIGHT * font_size
        x = max(0, min(left, image.width - label_width))
        y = max(0, top - label_height)
        draw.rectangle((x, y, x + label_width, y + label_height), fill=color)
        draw.text((x + font_size / 4, y + label_height / 2), text, "white", font, anchor="lm")
    if isinstance(detections, Tracks) and detections.line:
        draw.line((np.array(detections.line) * (image.size * 2)).tolist(), RED, width=font_size // 5)
        for row, total in enumerate(format_totals(detections.totals)[:_MAX_TOTALS_LINES]):
            text, font = prepare_text(total, font_size)
            position = (font_size / 2, (0.5 + _LINE_HEIGHT * row) * font_size)
            draw.text(position, text, "white", font, stroke_width=2, stroke_fill=TEXT_COLOR)
    return image


def _draw_classification(frame: Pixels, result: Result) -> Image.Image:
    """Return `frame`, dimmed where the heat map of `result` is low, with the box and the label of `result`."""
    height, width = frame.shape[:2]
    brightness = _MIN_BRIGHTNESS + (255 - _MIN_BRIGHTNESS) * result.heat_map(_HEAT_MAP_SIZE, _HEAT_MAP_SIZE)
    mask = cv2.cvtColor(brightness.astype(np.uint8), cv2.COLOR_GRAY2RGB)
    image = Image.fromarray(cv2.multiply(frame, cv2.resize(mask, (width, height)), scale=1 / 255))
    draw = ImageDraw.Draw(image)
    color = GRAY if result.label is None else GREEN
    font_size = max(_MIN_FONT_SIZE, width // _CLASSIFICATION_FONT_DIVISOR)
    draw.rectangle((np.array(result.box) * ((width - 1, height - 1) * 2)).tolist(), outline=color, width=font_size // 6)
    text, font = prepare_text(str(result), font_size)
    banner_height = _BANNER_HEIGHT * font_size
    draw.rectangle((0, 0, draw.textlength(text, font) + font_size, banner_height), fill=color)
    draw.text((font_size / 2, banner_height / 2), text, "white", font, anchor="lm")
    return image


def encode_image(image: Image.Image, suffix: str) -> bytes:
    """Return `image` encoded in the format of the file name `suffix`, such as ".png"."""
    buffer = io.BytesIO()
    image.save(buffer, Image.registered_extensions()[suffix.lower()])
    return buffer.getvalue()


def prepare_text(text: str, font_size: int) -> tuple[str, ImageFont.FreeTypeFont | ImageFont.ImageFont]:
    """Return printable `text` and a font of `font_size` pixels. Non-ASCII text that no font covers is escaped."""
    text = escape_unprintable(text)
    if not text.isascii() and (font_path := _find_font("".join(sorted(set(text))))):
        return text, ImageFont.truetype(font_path, font_size)
    return text.encode("ascii", "backslashreplace").decode(), ImageFont.load_default(font_size)


@functools.lru_cache(256)
def _find_font(characters: str) -> str | None:
    """Return the path of an installed font that has all `characters`, preferably sans-serif, or None."""
    if not shutil.which("fc-list"):
        return None
    query = ":scalable=true:color=false:charset=" + " ".join(f"{ord(character):x}" for character in characters)
    output = subprocess.run(["fc-list", "--format=%{file}\\n", query], capture_output=True, text=True).stdout
    return min(output.splitlines(), key=lambda path: ("Sans" not in path, len(path)), default=None)
