"""Sends HTTP requests with time-outs, retries and a size limit, and follows redirects only to allowed hosts."""

from __future__ import annotations

import functools
import ipaddress
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass

import httpx

TIMEOUT_SECONDS = 5.0  # for connecting and for each read; a whole reply may take four times as long
RETRY_DELAYS = (0.2, 0.6)

_MAX_REPLY_BYTES = 16 * 2**20
_MAX_REDIRECTS = 5
_LONGEST_RETRY_AFTER = 3


class UnreachableError(Exception):
    """No usable answer came, which says nothing about what was asked for."""


class ForbiddenHostError(UnreachableError):
    def __init__(self, host: str) -> None:
        super().__init__(f"it points to {host}, which is not allowed")
        self.host = host


@dataclass(frozen=True)
class Reply:
    status: int
    headers: httpx.Headers
    body: bytes


def is_loopback(host: str) -> bool:
    name = host.rpartition(":")[0] or host
    try:
        return name == "localhost" or ipaddress.ip_address(name).is_loopback
    except ValueError:
        return False


def request(method: str, address: str, headers: Mapping[str, str], allowed: Callable[[str], bool]) -> Reply:
    """Sends a request and follows its redirects. `allowed` judges each `host` or `host:port` first."""
    try:
        url = httpx.URL(address)
        for _ in range(_MAX_REDIRECTS + 1):
            if not allowed(url.netloc.decode()):
                raise ForbiddenHostError(url.netloc.decode())
            reply = _with_retries(method, url, headers)
            if reply.status not in (301, 302, 303, 307, 308) or "location" not in reply.headers:
                return reply
            target = url.join(reply.headers["location"])
            if (target.scheme, target.netloc) != (url.scheme, url.netloc):
                headers = {name: value for name, value in headers.items() if name != "Authorization"}
            url = target
    except (httpx.InvalidURL, httpx.HTTPError, ValueError, OSError, ImportError) as error:  # the last: a SOCKS proxy
        raise UnreachableError(cause_of(error)) from error
    raise UnreachableError("it redirects in a circle")


def _with_retries(method: str, url: httpx.URL, headers: Mapping[str, str]) -> Reply:
    timed_out = False
    for delay in RETRY_DELAYS:
        try:
            reply = _once(method, url, headers)
        except httpx.TransportError as error:
            if timed_out:  # a firewall that drops packets should cost two time-outs, not three
                raise
            timed_out = isinstance(error, httpx.TimeoutException)
        else:
            wait = reply.headers.get("retry-after", "")
            if reply.status == 429 and wait.isdigit() and int(wait) <= _LONGEST_RETRY_AFTER:
                delay = max(delay, int(wait))
            elif reply.status < 500:
                return reply
        time.sleep(delay)
    return _once(method, url, headers)


def _once(method: str, url: httpx.URL, headers: Mapping[str, str]) -> Reply:
    deadline = time.monotonic() + 4 * TIMEOUT_SECONDS
    client = _client(direct=url.scheme == "http" and is_loopback(url.host))
    with client.stream(method, url, headers=headers, timeout=TIMEOUT_SECONDS) as response:
        body = bytearray()
        for chunk in response.iter_bytes():
            body += chunk
            if len(body) > _MAX_REPLY_BYTES or time.monotonic() > deadline:
                raise UnreachableError("its reply does not end")
        return Reply(response.status_code, response.headers, bytes(body))


@functools.cache
def _client(direct: bool) -> httpx.Client:
    # Plain HTTP on loopback goes through no proxy, and need not wait for certificates to load.
    return httpx.Client(trust_env=not direct, verify=not direct, headers={"User-Agent": "rollcall"})


def cause_of(error: Exception) -> str:
    if isinstance(error, httpx.TimeoutException):
        return f"no answer within {TIMEOUT_SECONDS:g} s"
    if isinstance(error, httpx.LocalProtocolError | UnicodeError):  # their text would repeat the header, token and all
        return "a header, such as the token, has characters that HTTP does not allow"
    return str(error) or type(error).__name__
