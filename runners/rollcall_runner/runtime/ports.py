"""Reserves TCP ports for the servers that a job starts."""

from __future__ import annotations

import socket
from collections.abc import Iterator
from contextlib import contextmanager

from rollcall_runner.runtime.private_network import tcp_socket

LOOPBACK = "127.0.0.1"


@contextmanager
def reserved_port() -> Iterator[int]:
    """Yields a port that is bound but not listening, so that only a server that is told its number gets it."""
    with tcp_socket() as holder:
        holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        holder.bind((LOOPBACK, 0))
        yield holder.getsockname()[1]
