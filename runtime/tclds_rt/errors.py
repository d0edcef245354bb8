"""The library's base exception, safe formatting of messages, and imports of optional dependencies."""

import importlib
import re
import signal
import sys
import threading
from typing import Any

INSTALL_GPU_COMMAND = 'pip install ".[gpu]" (".[gpu-cuda12]" with a driver below 580)'
REINSTALL_GPU_COMMAND = f"pip uninstall -y onnxruntime onnxruntime-gpu, then {INSTALL_GPU_COMMAND}"
_SCHEME = r"[a-z][a-z0-9]*://"
_URL_PATTERN = re.compile(rf"(?<![a-z]){_SCHEME}\S*[^\s:,.)'\"]", re.IGNORECASE)
# `user:password@` at the start of a word, after at most a mistyped scheme. A drive letter is not a user name.
_USER_INFO_PATTERN = re.compile(r"(?<![^\s('\"])(?![a-z]:[/\\])(?:\w*//)?[^\s/:('\"]+:(?!//)\S*@", re.IGNORECASE)
_PASSWORD_VALUE_PATTERN = re.compile(r"(?<=[?&/_])(pwd|pass|passwd|password|token)=\S*[^\s:,.)'\"]", re.IGNORECASE)


class TcldsError(Exception):
    """The base class of every error that a user can cause and fix.

    The message names the file or value and, where known, the fix. Credentials are removed from the URLs in it.
    """

    def __str__(self) -> str:
        return redact_urls(super().__str__())

    def __reduce__(self) -> tuple[Any, ...]:
        # The default passes `args` to the constructor, but a subclass's constructor takes its fields.
        return _restore_error, (type(self), self.args), self.__dict__


def _restore_error(error_type: type[TcldsError], args: tuple[Any, ...]) -> TcldsError:
    return error_type.__new__(error_type, *args)


def redact_urls(text: str) -> str:
    """Return `text` with the credentials removed from every URL in it, including a URL that lacks its scheme."""
    text = _URL_PATTERN.sub(lambda match: redact_url(match[0]), text)
    return _USER_INFO_PATTERN.sub("", _PASSWORD_VALUE_PATTERN.sub(r"\1=...", text))


def redact_address(address: str) -> str:
    """Return `address`, which may be a path or a mistyped URL or pipeline, without any part that may be a password."""
    if re.match(_SCHEME, address, re.IGNORECASE):
        return redact_url(address)
    user_info, _, location = address.rpartition("@")
    if ":" in user_info:
        address = "..." if "=" in user_info else location  # After an =, the @ may be part of a parameter's value.
    return re.sub(r"=.*", "=...", address, flags=re.DOTALL)


def redact_url(url: str) -> str:
    """Return `url` without the parts where cameras accept passwords: user info, query, and `key=value` in the path."""
    scheme, _, remainder = url.partition("://")
    user_info, _, location = remainder.rpartition("@")
    if re.search(r"[/?].*=", user_info):  # The @ and the text after it may be part of a parameter's value.
        return f"{scheme}://..."
    return f"{scheme}://" + re.sub(r"[?#].*|/[^/?]*=.*", "", location, flags=re.DOTALL)


def require_module(module: str) -> Any:
    """Import and return the optional dependency `module`, or raise a `TcldsError` that names the extras."""
    try:
        return import_native_module(module)
    except ImportError as error:
        raise TcldsError(
            f'{module} cannot be imported ({error}): install tclds with an extra, as in pip install ".[cpu]", '
            '".[gpu]" or ".[jetson]"'
        ) from error


def import_native_module(module: str) -> Any:
    """Import and return `module`, and re-raise any exception that a SIGINT or SIGTERM handler raised meanwhile.

    Extension modules swallow such an exception during initialization, or convert it to an `ImportError`.
    """
    if module in sys.modules or threading.current_thread() is not threading.main_thread():
        return importlib.import_module(module)
    handlers: dict[int, Any] = {number: signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)}
    interruptions: list[BaseException] = []

    def record_interruption(signal_number: int, frame: object) -> None:
        try:
            handlers[signal_number](signal_number, frame)
        except BaseException as interruption:
            interruptions.append(interruption)
            raise

    try:
        for signal_number, handler in handlers.items():
            if callable(handler):
                signal.signal(signal_number, record_interruption)
        return importlib.import_module(module)
    finally:
        for signal_number, handler in handlers.items():
            if signal.getsignal(signal_number) is record_interruption:
                signal.signal(signal_number, handler)
        if interruptions:
            raise interruptions[0] from None


def escape_unprintable(text: object) -> str:
    """Return `text` with control characters escaped, so that a terminal does not interpret user-supplied names."""
    return "".join(char if char.isprintable() else char.encode("unicode_escape").decode() for char in str(text))
