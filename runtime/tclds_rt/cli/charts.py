"""Draws the charts of `tclds-rt evaluate --save`."""

import math
from collections import Counter

import numpy as np
from PIL import Image, ImageDraw, ImageOps

from tclds_rt.drawing import GRAY, GREEN, RED, TEXT_COLOR, Color, prepare_text
from tclds_rt.errors import TcldsError
from tclds_rt.images.reading import load_downscaled_image
from tclds_rt.quality.predictions import Outcome
from tclds_rt.quality.report import CurvePoint, Evaluation

# Sizes are in pixels.
_GRID_COLOR = (225, 225, 225)
_GAP = 12
_MAX_ELIDED_HALF_LENGTH = 40  # The characters on each side of an ellipsis.

_MAX_MATRIX_CLASSES = 40
_CELL_SIZE = 36
_HEADER_SIZE = 190
_HEADER_PADDING = 8
_MIN_CELL_OPACITY = 0.15  # Keeps a rare confusion visible.

_PLOT_SIZE = 480
_PLOT_MARGIN = 70
_MARKER_RADIUS = 6

_MAX_TILES = 40
_TILE_COLUMNS = 5
_TILE_SIZE = 220
_TILE_ROW_HEIGHT = _TILE_SIZE + 70
_SHEET_TITLE_HEIGHT = 44
_CAPTION_LINE_HEIGHT = 18
_SCENE_LOAD_SIZE = 6 * _TILE_SIZE  # The tile is a crop of the scene.
_MIN_CONTEXT_MARGIN = 32
_LINE_WIDTH = 2


def draw_confusion_matrix(report: Evaluation) -> Image.Image:
    """Return the confusion matrix of `report`. Of many classes, only those with the most mistakes get a row."""
    localization_errors = Counter(mistake.truth for mistake in report.mistakes if mistake.truth and mistake.truth_box)
    mistake_counts = localization_errors.copy()
    for (truth, label), count in report.confusion.items():
        mistake_counts.update({name: count * (truth != label) for name in (truth, label) if name})
    names = sorted(name for name, _ in mistake_counts.most_common(_MAX_MATRIX_CLASSES))
    titles = [*names, *["(other classes)"] * (len(mistake_counts) > len(names)), "(unknown)"]
    indices = {None: len(titles) - 1} | {name: index for index, name in enumerate(names)}
    cell_counts = Counter[tuple[int, int]]()
    row_totals = Counter[int]()
    for (truth, label), count in report.confusion.items():
        row, column = (indices.get(name, len(names)) for name in (truth, label))
        row_totals[row] += count
        cell_counts[row, column] += count
    column_titles = [*titles, *["(localization error)"] * bool(localization_errors)]
    for name, count in localization_errors.items():
        row = indices.get(name, len(names))
        row_totals[row] += count
        cell_counts[row, len(titles)] += count

    width, height = (_HEADER_SIZE + len(labels) * _CELL_SIZE + _GAP for labels in (column_titles, titles))
    image = Image.new("RGB", (width, height), "white")
    column_header = Image.new("RGB", (_HEADER_SIZE, width - _HEADER_SIZE), "white")  # Rotated after it is drawn.
    draw = ImageDraw.Draw(image)
    header_draw = ImageDraw.Draw(column_header)
    title_width = _HEADER_SIZE - 2 * _HEADER_PADDING
    for column, title in enumerate(column_titles):
        _draw_text(header_draw, _HEADER_PADDING, (column + 0.5) * _CELL_SIZE, title, max_width=title_width)
    for row, title in enumerate(titles):
        top = _HEADER_SIZE + row * _CELL_SIZE
        center_y = top + _CELL_SIZE / 2
        _draw_text(draw, _HEADER_SIZE - _HEADER_PADDING, center_y, title, anchor="rm", max_width=title_width)
        for column in range(len(column_titles)):
            left = _HEADER_SIZE + column * _CELL_SIZE
            count = cell_counts[row, column]
            opacity = _MIN_CELL_OPACITY + (1 - _MIN_CELL_OPACITY) * count / row_totals[row] if count else 0
            fill = tuple(round(255 + opacity * (channel - 255)) for channel in (GREEN if row == column else RED))
            draw.rectangle((left, top, left + _CELL_SIZE, top + _CELL_SIZE), fill, _GRID_COLOR)
            if count:
                font_size = 13 if len(str(count)) <= 4 else 10
                _draw_text(draw, left + _CELL_SIZE / 2, center_y, str(count), font_size=font_size, anchor="mm")
    image.paste(column_header.rotate(90, expand=True), (_HEADER_SIZE, 0))
    for line, text in enumerate(("Rows: true class", "Columns: prediction", f"Threshold {report.threshold:g}")):
        _draw_text(draw, _GAP, 24 + 20 * line, text, GRAY)
    return image


def draw_recall_curve(report: Evaluation) -> Image.Image:
    """Return a plot of recall against false accepts, or against the threshold if `report` has only one of them."""
    image = Image.new("RGB", (_PLOT_SIZE + 2 * _PLOT_MARGIN,) * 2, "white")
    draw = ImageDraw.Draw(image)
    metrics = [name for name in ("false_accepts", "recall") if getattr(report, name) is not None]
    x_field, y_field = ("threshold", *metrics)[-2:]

    def to_pixels(x_percent: float, y_percent: float) -> tuple[float, float]:
        return _PLOT_MARGIN + _PLOT_SIZE * x_percent / 100, _PLOT_MARGIN + _PLOT_SIZE * (1 - y_percent / 100)

    def locate_point(point: CurvePoint | Evaluation) -> tuple[float, float]:
        return to_pixels(getattr(point, x_field) * (100 if x_field == "threshold" else 1), getattr(point, y_field))

    for tick in range(0, 101, 10):
        draw.line((to_pixels(tick, 0), to_pixels(tick, 100)), _GRID_COLOR)
        draw.line((to_pixels(0, tick), to_pixels(100, tick)), _GRID_COLOR)
        _draw_text(draw, *to_pixels(tick, -3), f"{tick}%", GRAY, font_size=12, anchor="mm")
        _draw_text(draw, *to_pixels(-2, tick), f"{tick}%", GRAY, font_size=12, anchor="rm")
    _draw_text(draw, *to_pixels(50, -9), x_field.replace("_", " "), anchor="mm")
    _draw_text(draw, *to_pixels(-10, 105), y_field.replace("_", " "))
    draw.line([locate_point(point) for point in report.curve], GREEN, width=3, joint="curve")
    x, y = locate_point(report)
    draw.ellipse((x - _MARKER_RADIUS, y - _MARKER_RADIUS, x + _MARKER_RADIUS, y + _MARKER_RADIUS), RED)
    summary = ", ".join(f"{name.replace('_', ' ')} {getattr(report, name):.1f}%" for name in metrics)
    _draw_text(draw, *to_pixels(50, 110), f"At the threshold {report.threshold:g}: {summary}", RED, anchor="mm")
    return image


def draw_mistakes_sheet(report: Evaluation) -> Image.Image:
    """Return a contact sheet of the worst mistakes in `report`."""
    mistakes = report.mistakes[:_MAX_TILES]
    column_width = _TILE_SIZE + _GAP
    row_count = math.ceil(len(mistakes) / _TILE_COLUMNS)
    size = (_TILE_COLUMNS * column_width + _GAP, _SHEET_TITLE_HEIGHT + row_count * _TILE_ROW_HEIGHT)
    sheet = Image.new("RGB", size, "white")
    draw = ImageDraw.Draw(sheet)
    title = f"The worst {len(mistakes)} of {len(report.mistakes):,} mistakes" if mistakes else "No mistakes"
    _draw_text(draw, _GAP, _SHEET_TITLE_HEIGHT / 2, f"{title}, at the threshold {report.threshold:g}", font_size=18)
    if any(mistake.box for mistake in mistakes):
        _draw_text(
            draw, size[0] - _GAP, _SHEET_TITLE_HEIGHT / 2, "Green: ground truth. Red: detection.", GRAY, anchor="rm"
        )
    for index, mistake in enumerate(mistakes):
        row, column = divmod(index, _TILE_COLUMNS)
        x = _GAP + column * column_width
        y = _SHEET_TITLE_HEIGHT + row * _TILE_ROW_HEIGHT
        sheet.paste(_draw_tile(mistake), (x, y))
        captions = zip((*mistake.format_captions(), mistake.source.name), (TEXT_COLOR, RED, GRAY), strict=True)
        for line, (text, color) in enumerate(captions):
            _draw_text(draw, x, y + _TILE_SIZE + _GAP + _CAPTION_LINE_HEIGHT * line, text, color, max_width=_TILE_SIZE)
    return sheet


def _draw_tile(mistake: Outcome) -> Image.Image:
    """Return the image of `mistake` as a square tile. Its boxes have a margin of their own size on each side."""
    try:
        image = Image.fromarray(load_downscaled_image(mistake.source, _SCENE_LOAD_SIZE if mistake.box else _TILE_SIZE))
    except TcldsError:  # The file was removed after it was scored.
        return Image.new("RGB", (_TILE_SIZE, _TILE_SIZE), _GRID_COLOR)
    outlines = [(mistake.truth_box, GREEN), (mistake.box, RED if mistake.label else GREEN)]
    pixel_boxes = {color: np.multiply(box, image.size * 2).reshape(2, 2) for box, color in outlines if box}
    origin = np.zeros(2)
    if pixel_boxes:
        points = np.concatenate(list(pixel_boxes.values()))
        margin = max(np.ptp(points, 0).max(), _MIN_CONTEXT_MARGIN)
        origin = np.maximum(points.min(0) - margin, 0).round()
        image = image.crop((*origin, *np.minimum(points.max(0) + margin, image.size)))
    scale = _TILE_SIZE / max(image.size)
    image = image.resize((max(1, round(scale * image.width)), max(1, round(scale * image.height))))
    for color, corners in pixel_boxes.items():
        ImageDraw.Draw(image).rectangle(((corners - origin) * scale).ravel().tolist(), outline=color, width=_LINE_WIDTH)
    return ImageOps.pad(image, (_TILE_SIZE, _TILE_SIZE), color="white")


def _draw_text(
    draw: ImageDraw.ImageDraw,
    x: float,
    y: float,
    text: str,
    color: Color = TEXT_COLOR,
    font_size: int = 14,
    anchor: str = "lm",
    max_width: float = math.inf,
) -> None:
    """Draw `text`. Beyond `max_width` pixels its middle is elided, because long names tend to differ at their ends."""
    text, font = prepare_text(text, font_size)
    elided_text = text
    half_length = min(len(text) // 2, _MAX_ELIDED_HALF_LENGTH)
    while half_length and draw.textlength(elided_text, font) > max_width:
        elided_text = f"{text[:half_length]}...{text[-half_length:]}"
        half_length -= 1
    draw.text((x, y), elided_text, color, font, anchor)
