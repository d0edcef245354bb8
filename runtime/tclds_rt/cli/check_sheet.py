"""Draws the report of `tclds-rt check` as a contact sheet."""

import textwrap
from collections.abc import Callable

import numpy as np
from PIL import Image, ImageChops, ImageDraw, ImageOps

from tclds_rt.drawing import GRAY, RED, TEXT_COLOR, Color, prepare_text
from tclds_rt.images.frames import Pixels
from tclds_rt.quality.check import GalleryCheck

_MAX_ROWS = 100
_MAX_COLUMNS = 8
_MAX_CAPTION_LENGTH = 18
_ADVICE_LINE_LENGTH = 165
_ADVICE_LINE_COUNT = 2
_MIN_BRIGHTNESS = 70  # Of 255, where the selection map is 0.
# Sizes are in pixels.
_THUMBNAIL_SIZE = 112
_GAP = 12
_ADVICE_OFFSET = 24
_ADVICE_LINE_HEIGHT = 15
_THUMBNAIL_OFFSET = 60  # Below two lines of advice.
_CAPTION_OFFSET = _THUMBNAIL_SIZE + 3
_COLUMN_WIDTH = _THUMBNAIL_SIZE + _GAP
_ROW_HEIGHT = _THUMBNAIL_SIZE + 92
_TITLE_FONT_SIZE = 18
_CAPTION_FONT_SIZE = 12


def draw_check_sheet(
    report: GalleryCheck, load_image: Callable[[int], Pixels], compute_selection: Callable[[int], np.ndarray]
) -> Image.Image:
    """Return a sheet with a row for each class in `report`, least accurate first, and with outliers first, in red.

    `load_image` and `compute_selection` take an image id. Each image is dimmed where its selection map is low.
    """
    rows = sorted(report.classes, key=lambda row: (1 if row.accuracy is None else row.accuracy, not row.advice))
    rows = rows[:_MAX_ROWS]
    sheet = Image.new("RGB", (_MAX_COLUMNS * _COLUMN_WIDTH + _GAP, len(rows) * _ROW_HEIGHT + _GAP), "white")
    draw = ImageDraw.Draw(sheet)

    def draw_text(x: int, y: int, text: str, font_size: int, color: Color) -> None:
        text, font = prepare_text(text, font_size)
        draw.text((x, y), text, color, font)

    for row_index, row in enumerate(rows):
        top = _GAP + row_index * _ROW_HEIGHT
        score = "one image, so not tested" if row.accuracy is None else f"{row.accuracy:.0%} of {len(row.photos)}"
        draw_text(_GAP, top, f"{row.label}: {score}", _TITLE_FONT_SIZE, TEXT_COLOR)
        advice_lines = textwrap.wrap(row.advice, _ADVICE_LINE_LENGTH, max_lines=_ADVICE_LINE_COUNT, placeholder="...")
        for line_index, line in enumerate(advice_lines):
            draw_text(_GAP, top + _ADVICE_OFFSET + line_index * _ADVICE_LINE_HEIGHT, line, _CAPTION_FONT_SIZE, GRAY)
        for column, entry in enumerate(sorted(row.photos, key=lambda entry: not entry.odd)[:_MAX_COLUMNS]):
            x = _GAP + column * _COLUMN_WIDTH
            y = top + _THUMBNAIL_OFFSET
            sheet.paste(_draw_thumbnail(load_image(entry.id), compute_selection(entry.id)), (x, y))
            caption = f"#{entry.id}"
            if entry.odd:
                draw.rectangle((x, y, x + _THUMBNAIL_SIZE, y + _THUMBNAIL_SIZE), outline=RED, width=4)
                caption = f"{caption} {entry.looks_like or 'unknown'}"[:_MAX_CAPTION_LENGTH]
            draw_text(x, y + _CAPTION_OFFSET, caption, _CAPTION_FONT_SIZE, RED if entry.odd else GRAY)
    return sheet


def _draw_thumbnail(rgb: Pixels, selection: np.ndarray) -> Image.Image:
    image = Image.fromarray(rgb)
    brightness = _MIN_BRIGHTNESS + (255 - _MIN_BRIGHTNESS) * selection
    mask = Image.fromarray(brightness.astype(np.uint8)).resize(image.size).convert("RGB")
    return ImageOps.pad(ImageChops.multiply(image, mask), (_THUMBNAIL_SIZE, _THUMBNAIL_SIZE), color="white")
