"""What is checked before a request reaches an endpoint: its host, origin, key and size, and the room for it."""

import asyncio
import hmac
import ipaddress
import re

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from stoker.serving.protocol import ApiError

MOST_BYTES = 2 * 2**20
_SECONDS_FOR_A_BODY = 30
_HOST = re.compile(r"(?:\[([0-9a-f:.]+)\]|([\w.-]+))(?::\d+)?")


class Guard:
    """ASGI middleware.

    Args:
        app: What it guards.
        key: The bearer token that all but /health need. Empty for none.
        loopback_name: The name of the loopback address that the server listens on, or None if it listens on another.
        most_requests: How many requests with a body may be open at once.
    """

    def __init__(self, app: ASGIApp, key: str, loopback_name: str | None, most_requests: int) -> None:
        self._app, self._key, self._loopback_name = app, key, loopback_name
        self._room = most_requests

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        headers = Headers(scope=scope)
        try:
            self._check_sender(headers, scope["path"])
            if scope["method"] == "POST":
                await self._admit(scope, headers, receive, send)
            else:
                await self._app(scope, receive, send)
        except ApiError as error:
            await error.response()(scope, receive, send)

    def _check_sender(self, headers: Headers, path: str) -> None:
        host = headers.get("host", "").lower()
        # A web page can point its own name at this machine. Off loopback the key keeps it out, whatever the name.
        if self._loopback_name and not _is_loopback(host, self._loopback_name):
            raise ApiError(403, "The Host header must name this machine, as localhost or 127.0.0.1.", "invalid_host")
        if headers.get("origin", f"http://{host}").lower() not in (f"http://{host}", f"https://{host}"):
            raise ApiError(403, "Pages of other origins may not call this server.", "invalid_origin")
        scheme, _, token = headers.get("authorization", "").partition(" ")
        has_key = scheme.lower() == "bearer" and hmac.compare_digest(
            token.strip().encode("latin-1"), self._key.encode()
        )
        if self._key and not has_key and path != "/health":
            raise ApiError(401, "Send the server's STOKER_API_KEY as `Authorization: Bearer KEY`.", "invalid_api_key")

    async def _admit(self, scope: Scope, headers: Headers, receive: Receive, send: Send) -> None:
        _check_size(int(headers.get("content-length", 0)))
        if not self._room:
            raise ApiError(429, "The server's queue is full. Try again shortly.", "queue_full")
        self._room -= 1
        try:
            if (body := await _read_body(receive)) is None:
                return
            unread: list[Message] = [{"type": "http.request", "body": body}]

            async def receive_again() -> Message:
                return unread.pop() if unread else await receive()

            await self._app(scope, receive_again, send)
        finally:
            self._room += 1


async def _read_body(receive: Receive) -> bytes | None:
    """None if the client hangs up. A body in chunks states no length, so it is counted as it comes."""
    body = bytearray()
    try:
        async with asyncio.timeout(_SECONDS_FOR_A_BODY):
            while (message := await receive())["type"] == "http.request":
                body += message.get("body", b"")
                _check_size(len(body))
                if not message.get("more_body"):
                    return bytes(body)
    except TimeoutError as error:
        raise ApiError(408, f"The body did not arrive within {_SECONDS_FOR_A_BODY} seconds.") from error
    return None


def _check_size(size: int) -> None:
    if size > MOST_BYTES:
        raise ApiError(
            413, f"The body is larger than {MOST_BYTES // 2**20} MB. Send less at once.", "request_too_large"
        )


def _is_loopback(host: str, own_name: str) -> bool:
    name = (found[1] or found[2]) if (found := _HOST.fullmatch(host)) else ""
    try:
        return ipaddress.ip_address(name).is_loopback
    except ValueError:
        return name in ("localhost", own_name.lower())
