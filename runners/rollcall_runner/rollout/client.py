"""Sends an engine or a router one HTTP request for each completion, and retries until a whole reply has come."""

from __future__ import annotations

import asyncio
import gc
import random
import resource
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Protocol

import aiohttp
import msgspec

from rollcall_runner.rollout.engine import Completion, Request
from rollcall_runner.rollout.replies import BadReply
from rollcall_runner.rollout.router import SESSION_HEADER
from rollcall_runner.runtime.errors import JobError
from rollcall_runner.runtime.private_network import tcp_socket

IN_FLIGHT = 4096
_SPARE_FILES = 512
_OBJECTS_BETWEEN_COLLECTIONS = 200_000  # at Python's 700, walking the waiting requests took 40% of the client's time
_BAD_REPLIES = 3
_PAUSES_S = (0.1, 0.2, 0.5, 1, 2, 4, 8, 8, 8)  # long enough for a router to notice a dead worker
_CUT_BEFORE_A_TOKEN = "requested logprobs but generation returned none"  # vLLM's Rust front end calls this an error
_jitter = random.Random()  # a reward may have seeded the global generator


class Dialect(Protocol):
    route: str

    def body(self, request: Request) -> dict[str, Any]: ...

    def parse(self, body: bytes, request: Request) -> Completion:
        """Parses a reply into a completion, or raises `BadReply`."""


class RequestFailed(JobError):
    def __init__(self, message: str, may_pass: bool = False) -> None:
        super().__init__(message)
        self.may_pass = may_pass


class Client:
    """Requests completions inside `async with`. After each failure it calls `check`, which raises for a dead server."""

    def __init__(
        self, url: str, dialect: Dialect, *, socket: Path | None = None, check: Callable[[], None] = lambda: None
    ) -> None:
        self._url, self._dialect, self._socket, self._check = url, dialect, socket, check
        self.retries = 0

    async def __aenter__(self) -> Client:
        limit = _connections_allowed()
        # vLLM closes a connection that has been idle for 5 s, and a request sent just then would be lost.
        pool: dict[str, Any] = {"limit": limit, "keepalive_timeout": 2}
        connector = (
            aiohttp.UnixConnector(str(self._socket), **pool)
            if self._socket
            else aiohttp.TCPConnector(socket_factory=tcp_socket, **pool)
        )
        self._session = aiohttp.ClientSession(self._url, connector=connector, timeout=aiohttp.ClientTimeout())
        return self

    async def __aexit__(self, *_: object) -> None:
        await self._session.close()

    async def generate(self, request: Request) -> Completion:
        """Requests one completion, with retries.

        A failed try leaves nothing behind, so no sample is lost or doubled.
        """
        route, body = self._dialect.route, self._dialect.body(request)
        pauses, bad_replies = iter(_PAUSES_S), 0
        while True:
            try:
                return self._dialect.parse(await self.post(route, body, {SESSION_HEADER: request.session}), request)
            except BadReply as error:
                bad_replies += 1
                if bad_replies == _BAD_REPLIES:
                    raise RequestFailed(f"at each of {bad_replies} tries, the engine {error}.") from error
            except RequestFailed as error:
                if request.may_be_cut and _CUT_BEFORE_A_TOKEN in str(error):
                    return Completion([], [], truncated=True)
                self._check()
                if not error.may_pass or (pause := next(pauses, None)) is None:
                    raise
                await asyncio.sleep(pause * _jitter.uniform(0.5, 1.5))
            self.retries += 1

    def begin_sessions(self, count: int, seed: str) -> None:
        pass

    def end_session(self) -> None:
        pass

    async def post(self, route: str, body: object, headers: dict[str, str]) -> bytes:
        """Posts one request, without retrying, and returns the reply's body."""
        headers = {"Content-Type": "application/json", **headers}
        try:
            async with self._session.post(route, data=msgspec.json.encode(body), headers=headers) as response:
                content = await response.read()
        except (aiohttp.ClientError, OSError) as error:
            raise RequestFailed(f"the engine failed {route}: {error}.", may_pass=True) from error
        if not response.ok:
            cause = f"HTTP {response.status} {content[:500].decode(errors='replace')}"
            may_pass = response.status >= 500 or response.status in (408, 429)
            raise RequestFailed(f"the engine failed {route}: {cause}.", may_pass)
        return content


@contextmanager
def few_collections() -> Iterator[None]:
    """Holds the garbage collector back while many requests wait."""
    threshold = gc.get_threshold()
    gc.set_threshold(_OBJECTS_BETWEEN_COLLECTIONS)
    try:
        yield
    finally:
        gc.set_threshold(*threshold)


def _connections_allowed() -> int:
    """Returns how many connections may be open. Each takes a file descriptor, and the soft limit is often 1,024."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    wanted = min(hard, 2 * IN_FLIGHT)
    if soft < wanted:
        resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))
    return min(IN_FLIGHT, max(wanted - _SPARE_FILES, wanted // 2))
