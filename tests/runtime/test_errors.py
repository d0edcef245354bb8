import signal
import sys

import pytest

from tclds_rt.errors import TcldsError, require_module

# Like an extension module, it swallows the exception that a signal handler raises during its import.
INTERRUPTED_MODULE = """
import signal
try:
    signal.raise_signal({signal_number})
except BaseException:
    pass
{last_statement}
"""


@pytest.mark.parametrize("last_statement", ["raise ImportError('initialization failed')", ""])
@pytest.mark.parametrize(
    ("signal_number", "exception_type"), [(signal.SIGINT, KeyboardInterrupt), (signal.SIGTERM, SystemExit)]
)
def test_signal_during_import_is_reraised(tmp_path, monkeypatch, signal_number, exception_type, last_statement):
    def raise_exception(*_):
        raise exception_type

    source = INTERRUPTED_MODULE.format(signal_number=int(signal_number), last_statement=last_statement)
    (tmp_path / "compiled.py").write_text(source)
    monkeypatch.syspath_prepend(tmp_path)
    previous_handler = signal.signal(signal_number, raise_exception)
    try:
        with pytest.raises(exception_type):
            require_module("compiled")
    finally:
        sys.modules.pop("compiled", None)
        assert signal.signal(signal_number, previous_handler) is raise_exception


def test_missing_module_error_lists_extras():
    with pytest.raises(TcldsError, match=r"\.\[cpu\]"):
        require_module("no_such_package")


def test_message_omits_proxy_password():
    assert str(TcldsError("socks5://me:secret@proxy:1080 failed")) == "socks5://proxy:1080 failed"


@pytest.mark.parametrize(
    ("message", "expected"),
    [
        ("admin:secret@cam/live: no such file", "cam/live: no such file"),
        ("cannot read 'admin:a@secret@cam:554/live'", "cannot read 'cam:554/live'"),
        ("cannot read rtsp:/admin:secret@cam/live", "cannot read cam/live"),
        ("cam/video.cgi?user=admin&pwd=secret: no such file", "cam/video.cgi?user=admin&pwd=...: no such file"),
        ("images/icon@2x.png: no such file", "images/icon@2x.png: no such file"),
        ("images/12:30/icon@2x.png: no such file", "images/12:30/icon@2x.png: no such file"),
    ],
)
def test_message_omits_password_of_address_without_scheme(message, expected):
    assert str(TcldsError(message)) == expected
