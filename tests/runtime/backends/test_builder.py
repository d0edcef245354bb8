"""The engine builder: signals during a real TensorRT-RTX build, which needs no GPU, and weak typing on a mock."""

import logging
import os
import signal
import threading
from unittest.mock import MagicMock

import pytest

from tclds_rt.backends.tensorrt.builder import build_engine
from tclds_rt.backends.tensorrt.library import Library
from tclds_rt.bundle.reading import SCORE_FILE

WORKSPACE_BYTES = 1 << 28


@pytest.mark.slow
@pytest.mark.parametrize(
    ("signal_number", "exception_type"), [(signal.SIGINT, KeyboardInterrupt), (signal.SIGTERM, SystemExit)]
)
def test_signal_cancels_build(default_bundle, monkeypatch, signal_number, exception_type):
    import tensorrt_rtx

    library = Library(tensorrt_rtx)
    signal_sent = threading.Event()
    signal_handled = threading.Event()

    def handle_signal(*_):
        signal_handled.set()
        raise exception_type

    def send_signal_once(template, message):
        if not signal_sent.is_set():  # This runs inside a TensorRT callback, which would discard the exception.
            signal_sent.set()
            os.kill(os.getpid(), signal_number)
            signal_handled.wait(timeout=60)

    monkeypatch.setattr(logging.getLogger("tclds_rt.backends.tensorrt.library"), "debug", send_signal_once)
    monkeypatch.setattr(library, "create_error", create_error := MagicMock(wraps=library.create_error))
    previous_handler = signal.signal(signal_number, handle_signal)
    try:
        with pytest.raises(exception_type):
            build_engine(library, default_bundle.read(SCORE_FILE), 1, WORKSPACE_BYTES, architecture="SM86")
    finally:
        signal.signal(signal_number, previous_handler)
    assert create_error.call_args.args[0] == "build the engine"  # The build did not complete.


@pytest.mark.slow
@pytest.mark.parametrize(("weak_fp16", "expected_network_flags"), [(False, 2), (True, 0)])
def test_weak_fp16_replaces_strong_typing_with_fp16_flag(default_bundle, weak_fp16, expected_network_flags):
    trt = MagicMock(__name__="tensorrt", __version__="10.3.0", ILogger=object, IProgressMonitor=object)
    trt.NetworkDefinitionCreationFlag.STRONGLY_TYPED = 1
    builder = trt.Builder.return_value
    builder.build_serialized_network.return_value = b"plan"
    plan = build_engine(Library(trt), default_bundle.read(SCORE_FILE), 1, WORKSPACE_BYTES, weak_fp16=weak_fp16)
    assert plan == b"plan"
    builder.create_network.assert_called_once_with(expected_network_flags)
    set_flag = builder.create_builder_config.return_value.set_flag
    assert [call.args for call in set_flag.call_args_list] == ([(trt.BuilderFlag.FP16,)] if weak_fp16 else [])


@pytest.mark.parametrize(
    ("module_name", "version", "expected"),
    [("tensorrt", "10.3.0", True), ("tensorrt", "11.4.0", False), ("tensorrt_rtx", "10.0", False)],
)
def test_weak_typing_requires_tensorrt_10(module_name, version, expected):
    assert Library(MagicMock(__name__=module_name, __version__=version, ILogger=object)).has_weak_typing == expected
