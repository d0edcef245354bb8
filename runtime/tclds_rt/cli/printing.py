"""Prints results on standard output, as text or as JSON."""

import json
from collections.abc import Iterable, Mapping, Sequence

from tclds_rt.errors import escape_unprintable


def print_json(fields: Mapping[str, object]) -> None:
    """Print `fields` as one line of JSON."""
    print(json.dumps(fields), flush=True)


def print_result(as_json: bool, fields: Mapping[str, object], text: str) -> None:
    """Print one result: `fields` if `as_json` is true, and otherwise `text` with control characters escaped."""
    if as_json:
        print_json(fields)
    else:
        print(escape_unprintable(text), flush=True)


def print_class_table(
    rows: Iterable[Sequence[str]], numeric_titles: Sequence[str], text_titles: Sequence[str] = ()
) -> None:
    """Print `rows` under the columns "class", `numeric_titles` (right-aligned) and `text_titles`."""
    from rich.console import Console
    from rich.table import Column, Table

    numeric_columns = (Column(title, justify="right") for title in numeric_titles)
    table = Table(Column("class", overflow="fold"), *numeric_columns, *text_titles, box=None, pad_edge=False)
    for row in rows:
        table.add_row(*map(escape_unprintable, row))
    Console(markup=False, emoji=False, highlight=False).print(table)


def format_count(count: int, noun: str) -> str:
    """Return `count` followed by the singular or the plural of `noun`."""
    return f"{count} {noun}{'' if count == 1 else 's'}"
