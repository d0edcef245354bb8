"""Validates and normalizes class names."""

import functools
import unicodedata
from collections.abc import Iterable

from tclds_rt.errors import TcldsError
from tclds_rt.limits import MAX_NAME_LENGTH

BACKGROUND = ""  # The class of background images. A user's class name cannot be blank.
_DELETE_INVISIBLE = dict.fromkeys(map(ord, "\u00ad\u200b\u200e\u200f\u2060\ufeff"))  # Common in pasted text.
_ABBREVIATED_NAME_LENGTH = 20


class InvalidClassNameError(TcldsError):
    """The class name `name`, abbreviated if it is too long, is rejected. `reason` is a predicate: "is not ..."."""

    def __init__(self, name: str, reason: str) -> None:
        super().__init__(f"the class name {name!r} {reason}")
        self.name = name
        self.reason = reason


def validate_class_name(name: str) -> str:
    """Return `name` unchanged. Raise `TcldsError` if it is blank, too long, or contains NUL or a surrogate."""
    if not isinstance(name, str) or not name.strip():
        raise TcldsError(f"a class name must be a string that is not blank, got {name!r}")
    if len(name) > MAX_NAME_LENGTH:
        abbreviated_name = f"{name[:_ABBREVIATED_NAME_LENGTH]}..."
        raise InvalidClassNameError(abbreviated_name, f"is longer than the limit of {MAX_NAME_LENGTH} characters")
    if any(character == "\0" or "\ud800" <= character <= "\udfff" for character in name):
        raise InvalidClassNameError(name, "is not valid text")
    return name


def normalize_class_name(name: str) -> str:
    """Return `name` in Unicode NFC, with whitespace collapsed and invisible characters removed."""
    return unicodedata.normalize("NFC", " ".join(name.translate(_DELETE_INVISIBLE).split()))


class ClassNameResolver:
    """Matches names to a gallery's `stored_names`. In an older gallery, several may have the same normalized form."""

    def __init__(self, stored_names: Iterable[str]) -> None:
        self._stored_names = set(stored_names)

    def resolve_name(self, name: str) -> str:
        """Return `name` if it is stored, else a stored name with the same normalized form, else that form."""
        if name == BACKGROUND or name in self._stored_names:
            return name
        normalized_name = validate_class_name(normalize_class_name(name))
        if normalized_name in self._stored_names:
            return normalized_name
        return self._stored_by_normalized_name.get(normalized_name, normalized_name)

    @functools.cached_property
    def _stored_by_normalized_name(self) -> dict[str, str]:
        return {normalize_class_name(name): name for name in sorted(self._stored_names, reverse=True)}
