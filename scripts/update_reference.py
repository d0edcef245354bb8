"""Writes docs/reference.md from the docstrings of the public API: python scripts/update_reference.py."""

import ast
import inspect
import itertools
import re
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import tclds_rt
from tclds_rt.gallery.store import AddedImages
from tclds_rt.images.boxes import Box
from tclds_rt.live.tracks import Crossing, Track, Tracks
from tclds_rt.quality.check import ClassCheck, Confusion, GalleryCheck, PhotoCheck
from tclds_rt.recognition.origin import Origin
from tclds_rt.recognition.task import Predictor
from tclds_rt.tasks.detection.result import Detections

REFERENCE_PATH = Path(__file__).parents[1] / "docs/reference.md"
INTRODUCTION = """# Library reference

This page lists the public API of `tclds_rt`. [The library guide](library.md) shows how to use it.
`python scripts/update_reference.py` generates the page from the docstrings, so edit those instead."""
EXPORTED = [getattr(tclds_rt, name) for name in sorted(tclds_rt.__all__, key=lambda name: name != "Classifier")]
RETURNED_TYPES = [
    *(AddedImages, Box, Detections, Origin, Predictor),
    *(Tracks, Track, Crossing),
    *(GalleryCheck, ClassCheck, PhotoCheck, Confusion),
]
TYPES_WITH_PUBLIC_CONSTRUCTOR = (tclds_rt.Classifier, tclds_rt.Camera)
TYPES_WITH_INTERNAL_METHODS = (Box,)
_TABLE_HEADINGS = {"Args:": "Argument", "Attributes:": "Attribute"}


def render_reference() -> str:
    """Return the Markdown of the reference. Raise if a public member or one of its parameters is undocumented."""
    blocks = [INTRODUCTION]
    for item in (*EXPORTED, *RETURNED_TYPES):
        blocks.append(f"## `{item.__name__}`")
        if inspect.isfunction(item) or item in TYPES_WITH_PUBLIC_CONSTRUCTOR:
            blocks += _render_callable(item)
        else:
            blocks += _render_docstring(item)
        if inspect.isclass(item) and (attributes := list(_iterate_attribute_docstrings(item))):
            blocks.append(_render_table("Attribute", attributes))
        if inspect.isclass(item) and item not in TYPES_WITH_INTERNAL_METHODS:
            blocks += _render_members(item)
    return "\n\n".join(blocks) + "\n"


def _iterate_attribute_docstrings(owner: type) -> Iterator[tuple[str, str]]:
    """Yield the name and the docstring of each public attribute of `owner` that a string literal follows."""
    for node in ast.walk(ast.parse(inspect.getsource(owner))):
        statements = node.body if isinstance(node, ast.ClassDef | ast.FunctionDef) else []
        for statement, following in itertools.pairwise(statements):
            match statement, following:
                case ast.AnnAssign(target=target) | ast.Assign(targets=[target]), ast.Expr(ast.Constant(str(text))):
                    if not (name := ast.unparse(target).removeprefix("self.")).startswith("_"):
                        yield name, text


def _render_members(owner: type) -> Iterator[str]:
    members = {name: member for name, member in vars(owner).items() if not name.startswith("_")}
    if properties := {name: member for name, member in members.items() if isinstance(member, property)}:
        yield _render_table("Property", [(name, _get_docstring(member)) for name, member in properties.items()])
    for name, member in members.items():
        if inspect.isfunction(member):
            yield f"### `{owner.__name__}.{name}`"
            yield from _render_callable(member)


def _render_callable(function: Callable[..., Any]) -> Iterator[str]:
    parameters = [
        parameter.replace(annotation=inspect.Parameter.empty)
        for parameter in inspect.signature(function).parameters.values()
        if parameter.name != "self"
    ]
    for parameter in parameters:
        if f"\n    {parameter.name}: " not in _get_docstring(function):
            raise ValueError(f"the docstring of {function.__qualname__} has no Args entry for {parameter.name}")
    yield f"`{function.__name__}{inspect.Signature(parameters)}`".replace("'", '"')
    yield from _render_docstring(function)


def _render_docstring(item: Any) -> Iterator[str]:
    """Yield the paragraphs of `item`'s Google-style docstring, with its Args and Attributes sections as tables."""
    for paragraph in _get_docstring(item).split("\n\n"):
        title, _, body = paragraph.partition("\n")
        if title in _TABLE_HEADINGS:
            entries = re.findall(r"^    (\w+): (.*(?:\n {8}.*)*)", body, re.MULTILINE)
            yield _render_table(_TABLE_HEADINGS[title], entries)
        elif title in ("Returns:", "Yields:", "Raises:"):
            yield f"**{title}** {' '.join(body.split())}"
        else:
            yield paragraph


def _render_table(heading: str, rows: list[tuple[str, str]]) -> str:
    lines = [f"| `{name}` | {' '.join(description.split())} |" for name, description in rows]
    return "\n".join([f"| {heading} | Description |", "|---|---|", *lines])


def _get_docstring(item: Any) -> str:
    if not item.__doc__:
        raise ValueError(f"{item!r} has no docstring")
    return inspect.cleandoc(item.__doc__)


if __name__ == "__main__":
    REFERENCE_PATH.write_text(render_reference(), encoding="utf-8")
