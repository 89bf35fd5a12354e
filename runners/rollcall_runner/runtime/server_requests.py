"""Sends single HTTP requests to the job's own servers, inside its private network or over a Unix socket."""

from __future__ import annotations

import logging
from pathlib import Path
from typing import Any

import httpcore
import httpx
from httpcore._backends.sync import SyncStream

from rollcall_runner.runtime.private_network import tcp_socket

logging.getLogger("httpx").setLevel(logging.WARNING)  # it would log every poll


class _JobNetwork(httpcore.SyncBackend):
    def connect_tcp(self, host: str, port: int, timeout: float | None = None, *_: Any, **__: Any) -> SyncStream:
        connection = tcp_socket()
        try:
            connection.settimeout(timeout)
            connection.connect((host, port))
        except OSError:
            connection.close()
            raise
        return SyncStream(connection)


def request(
    method: str, url: str, timeout_s: float | None, unix_socket: Path | None = None, **options: Any
) -> httpx.Response:
    """Returns the server's reply, whatever its status, or raises OSError. Proxy variables are ignored."""
    # The servers speak plain HTTP, so no certificates need loading.
    transport = httpx.HTTPTransport(uds=str(unix_socket) if unix_socket else None, verify=False, trust_env=False)
    transport._pool._network_backend = _JobNetwork()  # httpx has no option for the source of its sockets
    try:
        with httpx.Client(transport=transport, timeout=timeout_s, trust_env=False) as client:
            return client.request(method, url, **options)
    except httpx.HTTPError as error:
        raise OSError(str(error) or type(error).__name__) from error


def get_text(url: str, timeout_s: float, unix_socket: Path | None = None) -> str:
    """Returns the page at `url`, or raises OSError unless its status is 200."""
    response = request("GET", url, timeout_s, unix_socket)
    if response.status_code != 200:
        raise OSError(f"HTTP {response.status_code}")
    return response.text
