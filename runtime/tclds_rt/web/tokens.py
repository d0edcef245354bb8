"""Selects the server's access token, and stores the default one."""

import logging
import os
import re
import secrets
import stat
from pathlib import Path

from tclds_rt.errors import TcldsError
from tclds_rt.files import create_private_directory, get_data_directory, lock_for_writing, replace_atomically
from tclds_rt.web.access import is_loopback

_TOKEN_PATTERN = re.compile(r"[A-Za-z0-9._~+/=-]{16,}")
_TOKEN_BYTES = 16

log = logging.getLogger(__name__)


def get_token_path() -> Path:
    return get_data_directory() / "token"


def resolve_token(address: str, explicit_token: str | None, required: bool = True) -> str | None:
    """Return the token of a server that listens on `address`, or None if it is not `required`.

    Without an `explicit_token`, the user's stored token is used, so that bookmarks and scripts survive a restart.
    """
    if not required:
        if not is_loopback(address):
            raise TcldsError(f"{address} is not a loopback address, so it needs a token: omit --no-token or --host")
        return None
    if explicit_token is None:
        path = get_token_path()
        try:
            return _load_or_create_token(path)
        except OSError as error:
            log.warning("Cannot use %s (%s), so the token is valid only for this run", path, error.strerror)
            return secrets.token_urlsafe(_TOKEN_BYTES)
    if not _TOKEN_PATTERN.fullmatch(explicit_token):
        raise TcldsError(
            "the token must be 16 or more characters from A-Z a-z 0-9 . _ ~ + / = -: "
            "generate one with `openssl rand -hex 16`"
        )
    return explicit_token


def _load_or_create_token(path: Path) -> str:
    if token := _read_token(path):
        return token
    create_private_directory(path.parent)
    with lock_for_writing(path.with_suffix(".new")):  # servers that start concurrently must get the same token
        if not (token := _read_token(path)):
            token = secrets.token_urlsafe(_TOKEN_BYTES)
            with replace_atomically(path) as temporary_path:
                temporary_path.touch(0o600)
                temporary_path.write_text(f"{token}\n")
    return token


def _read_token(path: Path) -> str | None:
    """Return the token in `path`, or None if the file is missing or other users could have read or written it."""
    try:
        status = path.stat()
        token = path.read_text(errors="replace").strip()
    except FileNotFoundError:
        return None
    if token and not _TOKEN_PATTERN.fullmatch(token):
        raise TcldsError(f"{path} does not contain a valid token: delete it to generate a new one")
    if os.name == "posix" and (status.st_mode & (stat.S_IRWXG | stat.S_IRWXO) or status.st_uid != os.geteuid()):
        return None
    return token
