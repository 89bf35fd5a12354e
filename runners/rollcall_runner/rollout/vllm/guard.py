"""Runs inside `vllm serve` on TCP, and keeps its control routes from the router. `--api-key` leaves them open.

A router passes on any route, and any header to any worker that it is told of. So the token never goes through one,
and the routes that it needs are open.
"""

from __future__ import annotations

import hmac
import json
import os
from collections.abc import Awaitable, Callable
from typing import Any

TOKEN_VARIABLE = "ROLLCALL_VLLM_TOKEN"
FOLDER_VARIABLE = "ROLLCALL_VLLM_FOLDER"  # where one engine's workers meet
WORKER_HEADER = "x-rollcall-worker"  # on each reply, so that a router's client learns who answered
TOKEN_ROUTE = "/inference/v1/generate"
WRAPPED_ROUTE, WRAPPER = "/generate", "rollcall"
OPEN_ROUTES = frozenset(
    {"/health", "/metrics", "/version", "/v1/models", "/tokenize", "/detokenize"}
    | {TOKEN_ROUTE, "/v1/completions", "/v1/chat/completions"}
)
Message = dict[str, Any]
Receive = Callable[[], Awaitable[Message]]
Send = Callable[[Message], Awaitable[None]]


class Guard:
    def __init__(self, app: Callable[[Message, Receive, Send], Awaitable[None]]) -> None:
        self._app = app
        self._expected = f"Bearer {os.environ[TOKEN_VARIABLE]}".encode()

    async def __call__(self, scope: Message, receive: Receive, send: Send) -> None:
        async def send_signed(message: Message) -> None:
            if message["type"] == "http.response.start":
                worker = "http://{}:{}".format(*scope["server"]).encode()
                message = message | {"headers": [*message.get("headers", []), (WORKER_HEADER.encode(), worker)]}
            await send(message)

        if scope["type"] == "http" and scope["path"] == WRAPPED_ROUTE:
            scope, receive = await _unwrapped(scope, receive)
        if scope["type"] == "lifespan" or scope["path"] in OPEN_ROUTES or self._has_token(scope):
            await self._app(scope, receive, send_signed)
        elif scope["type"] == "websocket":
            await send({"type": "websocket.close"})
        else:
            await send({"type": "http.response.start", "status": 401, "headers": [(b"www-authenticate", b"Bearer")]})
            await send({"type": "http.response.body", "body": b"This route needs the job's token."})

    def _has_token(self, scope: Message) -> bool:
        return hmac.compare_digest(dict(scope["headers"]).get(b"authorization", b""), self._expected)


async def _unwrapped(scope: Message, receive: Receive) -> tuple[Message, Receive]:
    """Unwraps a request for the token route that came through SMG."""
    parts = [await receive()]
    while parts[-1].get("more_body"):
        parts.append(await receive())
    try:
        body = json.dumps(json.loads(b"".join(part.get("body", b"") for part in parts))[WRAPPER]).encode()
    except (ValueError, KeyError, TypeError):
        body = b"{}"  # vLLM refuses an empty request
    unread = [{"type": "http.request", "body": body}]

    async def receive_unwrapped() -> Message:
        return unread.pop() if unread else await receive()

    headers = [pair for pair in scope["headers"] if pair[0] != b"content-length"]
    return scope | {"path": TOKEN_ROUTE, "raw_path": TOKEN_ROUTE.encode(), "headers": headers}, receive_unwrapped
