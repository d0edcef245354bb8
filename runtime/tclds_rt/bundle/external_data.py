"""Detects ONNX external data: tensors stored in other files, which ONNX Runtime, onnx and TensorRT would read."""

from collections.abc import Iterator
from typing import Any

_LOCATION_KEY = b"location"


def has_external_data(graph: bytes) -> bool:
    """Return whether any tensor of the serialized ONNX model `graph` refers to another file.

    Raises:
        ValueError: `graph` had to be parsed, and is not an ONNX model.
    """
    # Every reader finds the file name under this key, and protobuf stores text verbatim. One substring search
    # therefore clears nearly every graph, without parsing it or importing onnx.
    if _LOCATION_KEY not in graph:
        return False
    import onnx
    from google.protobuf.message import DecodeError

    try:
        model = onnx.load_from_string(graph)
    except DecodeError as error:
        raise ValueError("not an ONNX model") from error
    return any(
        isinstance(message, onnx.TensorProto) and len(message.external_data) for message in _walk_messages(model)
    )


def _walk_messages(message: Any) -> Iterator[Any]:
    """Yield `message` and its descendants. Subgraphs, functions, attributes and sparse tensors contain tensors too."""
    yield message
    for field, value in message.ListFields():
        if field.message_type:
            for child in [value] if hasattr(value, "ListFields") else value:
                yield from _walk_messages(child)
