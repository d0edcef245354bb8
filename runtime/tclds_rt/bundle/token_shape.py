"""Sets the static shape of a detector backbone by editing its serialized protobuf.

Importing `onnx` for this would hold the GIL for most of a second, and so would stall the host program's threads.
"""

import itertools
from collections.abc import Callable, Iterator, Sequence

# Field numbers from onnx.proto.
_MODEL_GRAPH = 7
_GRAPH_INPUT = 11
_GRAPH_OUTPUT = 12
_GRAPH_VALUE_INFO = 13
_PATH_TO_SHAPE = (2, 1, 2)  # ValueInfoProto.type, TypeProto.tensor_type, Tensor.shape.
_SHAPE_DIM = 1
_DIM_VALUE = 1
# Protobuf wire types.
_VARINT = 0
_LENGTH_DELIMITED = 2
_FIXED_BYTE_COUNTS = {1: 8, 5: 4}

_Bytes = bytes | memoryview
_FieldEditor = Callable[[int, memoryview], _Bytes | None]
"""Takes a length-delimited field's number and payload, and returns the new payload, or None to delete the field."""


def set_token_shape(model: bytes, window_count: int, patch_count: int) -> bytes:
    """Return `model` with the leading axes (1, `window_count`, `patch_count`) on its first input and its outputs."""
    input_indices = itertools.count()

    def edit_graph_field(number: int, payload: memoryview) -> _Bytes | None:
        if number == _GRAPH_OUTPUT or (number == _GRAPH_INPUT and next(input_indices) == 0):
            return _edit_nested(payload, _PATH_TO_SHAPE, lambda shape: _set_axes(shape, (1, window_count, patch_count)))
        return None if number == _GRAPH_VALUE_INFO else payload

    return _edit_nested(memoryview(model), [_MODEL_GRAPH], lambda graph: _edit_fields(graph, edit_graph_field))


def _set_axes(shape: memoryview, lengths: Sequence[int]) -> bytes:
    dims = (_encode_varint(_DIM_VALUE << 3 | _VARINT) + _encode_varint(length) for length in lengths)
    return _edit_fields(shape, lambda number, dim: next(dims, dim) if number == _SHAPE_DIM else dim)


def _edit_nested(message: memoryview, path: Sequence[int], edit: Callable[[memoryview], bytes]) -> bytes:
    """Return `message` with `edit` applied to the submessage at `path`, a sequence of field numbers."""
    if not path:
        return edit(message)
    return _edit_fields(
        message, lambda number, payload: _edit_nested(payload, path[1:], edit) if number == path[0] else payload
    )


def _edit_fields(message: memoryview, edit: _FieldEditor) -> bytes:
    return b"".join(_iterate_edited_fields(message, edit))


def _iterate_edited_fields(message: memoryview, edit: _FieldEditor) -> Iterator[_Bytes]:
    offset = 0
    while offset < len(message):
        start = offset
        tag, offset = _decode_varint(message, offset)
        number, wire_type = divmod(tag, 8)
        if wire_type == _LENGTH_DELIMITED:
            length, payload_start = _decode_varint(message, offset)
            offset = payload_start + length
            if (payload := edit(number, message[payload_start:offset])) is not None:
                yield _encode_varint(tag) + _encode_varint(len(payload))
                yield payload
        else:
            is_varint = wire_type == _VARINT
            offset = _decode_varint(message, offset)[1] if is_varint else offset + _FIXED_BYTE_COUNTS[wire_type]
            yield message[start:offset]


def _decode_varint(message: memoryview, offset: int) -> tuple[int, int]:
    """Return the varint at `offset` in `message`, and the offset after it."""
    value = 0
    for index in itertools.count():
        value |= (message[offset + index] & 0x7F) << 7 * index
        if message[offset + index] < 0x80:
            break
    return value, offset + index + 1


def _encode_varint(value: int) -> bytes:
    return bytes([value]) if value < 0x80 else bytes([value & 0x7F | 0x80]) + _encode_varint(value >> 7)
