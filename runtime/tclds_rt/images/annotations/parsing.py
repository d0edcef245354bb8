"""Decodes annotation files, and reports their invalid content."""

import json
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import yaml

from tclds_rt.errors import TcldsError
from tclds_rt.images.annotations.masks import Size

_XML_ENCODING_PATTERN = re.compile(rb"""\s*<\?xml[^>]*encoding\s*=\s*["']([\w.:-]+)""")
_SUPERSET_ENCODINGS = {"gb2312": "gb18030", "gbk": "gb18030", "shift_jis": "cp932", "euc-kr": "cp949"}
_UNDECODED_PATTERN = re.compile("[\ufffd\ud800-\udfff]")


@contextmanager
def report_parse_errors(file: Path) -> Iterator[None]:
    """Translate an exception that invalid content raises in the block into a `TcldsError` that names `file`."""
    try:
        yield
    except KeyError as error:
        raise TcldsError(f"{file}: cannot be read as annotations ({error} is missing)") from error
    except (ValueError, TypeError, AttributeError, IndexError, OverflowError, SyntaxError, yaml.YAMLError) as error:
        raise TcldsError(f"{file}: cannot be read as annotations ({' '.join(str(error).split())})") from error


def read_text(file: Path, errors: str = "surrogateescape") -> str:
    """Return the text of `file`, in the encoding of its byte order mark or XML declaration, or else in UTF-8.

    Invalid bytes go to the codec error handler `errors`, since they are often in fields that are never used.
    """
    try:
        content = file.read_bytes()
    except OSError as error:
        raise TcldsError(f"{file}: cannot be read ({error.strerror})") from error
    declared_encoding = _find_declared_encoding(content)
    # A declaration that matched as ASCII is not in UTF-16, whatever it states.
    if declared_encoding and not declared_encoding.lower().startswith("utf"):
        with suppress(LookupError, UnicodeError):
            return content.decode(_SUPERSET_ENCODINGS.get(declared_encoding.lower(), declared_encoding))
    encoding = json.detect_encoding(content)
    return content.decode(encoding, errors if encoding.startswith("utf-8") else "replace")


def parse_label(value: object, file: Path) -> str:
    """Return `value`, from `file`, as a class name. Raise `TcldsError` if it is null, blank or not decodable."""
    if isinstance(value, bool) or not isinstance(value, str | int | float) or not str(value).strip():
        raise TcldsError(f"{file}: an annotated class has no name (got {json.dumps(value)})")
    if _UNDECODED_PATTERN.search(label := str(value)):
        declared_encoding = _find_declared_encoding(file.read_bytes())
        encoding = f"its declared encoding {declared_encoding!r}" if declared_encoding else "UTF-8"
        raise TcldsError(f"{file}: a class name cannot be decoded as {encoding}: save the file as UTF-8")
    return label


def parse_size(width: str | float | None, height: str | float | None) -> Size:
    """Return an image size whose dimensions may be text. A missing dimension is 0."""
    return round(float(width or 0)), round(float(height or 0))


def _find_declared_encoding(content: bytes) -> str | None:
    match = _XML_ENCODING_PATTERN.match(content)
    return match[1].decode() if match else None
