"""Access control. The token is sent in a header, never in a cookie, so cross-site requests do not carry it."""

import ipaddress
import re
import secrets

from starlette.datastructures import Headers
from starlette.responses import JSONResponse
from starlette.types import ASGIApp, Message, Receive, Scope, Send

_HOST_PATTERN = re.compile(r"(?:\[(?P<ipv6>[^]]+)\]|(?P<name>[^:]+))(?::[0-9]+)?")
_PUBLIC_PATH_PATTERN = re.compile(r"/|/openapi\.json|/page/[a-z.]+")  # static content without user data
_SECURITY_HEADERS = {
    "Content-Security-Policy": (
        "default-src 'self'; img-src 'self' blob: data:; base-uri 'none'; form-action 'none'; frame-ancestors 'none'"
    ),
    "Cross-Origin-Opener-Policy": "same-origin",
    "Cross-Origin-Resource-Policy": "same-origin",
    "X-Content-Type-Options": "nosniff",
    "Referrer-Policy": "same-origin",
    "Cache-Control": "no-store",  # a removed image must not stay in a browser's cache
}
_RAW_SECURITY_HEADERS = Headers(_SECURITY_HEADERS).raw


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host.lower() == "localhost"


class AccessMiddleware:
    """Rejects an unauthorized request before its body is read, and adds the security headers to every response."""

    def __init__(self, app: ASGIApp, token: str | None) -> None:
        self._app = app
        self._token = token

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def send_with_security_headers(message: Message) -> None:
            if message["type"] == "http.response.start":
                message["headers"] = [*message["headers"], *_RAW_SECURITY_HEADERS]
            await send(message)

        rejection = self._check_request(scope["path"], Headers(scope=scope)) if scope["type"] == "http" else None
        await (rejection or self._app)(scope, receive, send_with_security_headers)

    def _check_request(self, path: str, headers: Headers) -> JSONResponse | None:
        """Return the response that rejects the request, or None if it is allowed."""
        # DNS rebinding makes another site same-origin. A token stops that; without one, the Host header must.
        if self._token is None and not _is_loopback_host_header(headers.get("host", "")):
            return JSONResponse({"detail": "open this server as localhost or 127.0.0.1, or omit --no-token"}, 403)
        if _PUBLIC_PATH_PATTERN.fullmatch(path):
            return None
        if _is_cross_origin(headers):
            return JSONResponse({"detail": "cross-origin requests are not allowed"}, 403)
        if self._token is not None and not _has_bearer_token(headers, self._token):
            detail = "this server requires its token in the header `Authorization: Bearer TOKEN`"
            return JSONResponse({"detail": detail}, 401, {"WWW-Authenticate": "Bearer"})
        return None


def _is_loopback_host_header(host_header: str) -> bool:
    match = _HOST_PATTERN.fullmatch(host_header)
    return match is not None and is_loopback(match["ipv6"] or match["name"])


def _is_cross_origin(headers: Headers) -> bool:
    # Browsers set these two headers, and scripts cannot change them. Other clients send neither.
    if headers.get("sec-fetch-site", "none") not in ("same-origin", "none"):
        return True
    return "origin" in headers and headers["origin"].partition("://")[2].lower() != headers.get("host", "").lower()


def _has_bearer_token(headers: Headers, token: str) -> bool:
    scheme, _, credentials = headers.get("authorization", "").partition(" ")
    return scheme.lower() == "bearer" and secrets.compare_digest(credentials.encode(), token.encode())
