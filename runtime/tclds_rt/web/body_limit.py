"""Limits the size of request bodies."""

from starlette.datastructures import Headers
from starlette.exceptions import HTTPException
from starlette.types import ASGIApp, Message, Receive, Scope, Send

_MAX_JSON_BYTES = 64_000  # JSON is parsed in memory, and contains only names


class BodyLimitMiddleware:
    """Counts the received bytes, because a chunked request has no Content-Length."""

    def __init__(self, app: ASGIApp, max_upload_bytes: int) -> None:
        self._app = app
        self._max_upload_bytes = max_upload_bytes

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        headers = Headers(raw=scope.get("headers", []))
        declared_bytes = int(headers.get("content-length", 0))
        received_bytes = 0
        if headers.get("content-type", "").lower().startswith("multipart/form-data"):
            max_bytes = self._max_upload_bytes
            advice = "send fewer photos at a time, or raise --max-upload"
        else:
            max_bytes = _MAX_JSON_BYTES
            advice = "send images as multipart/form-data"

        async def receive_within_limit() -> Message:
            nonlocal received_bytes
            if declared_bytes <= max_bytes:
                message = await receive()
                received_bytes += len(message.get("body", b""))
                if received_bytes <= max_bytes:
                    return message
            raise HTTPException(413, f"the request body exceeds the limit of {max_bytes / 1e6:g} MB: {advice}")

        await self._app(scope, receive_within_limit, send)
