"""Reserves TCP ports for the servers that a job starts."""

from __future__ import annotations

import random
import socket
from collections.abc import Iterator
from contextlib import contextmanager

from rollcall_runner.runtime.errors import JobError
from rollcall_runner.runtime.private_network import tcp_socket

LOOPBACK = "127.0.0.1"


@contextmanager
def reserved_port(among: range | None = None, server: str = "a server") -> Iterator[int]:
    """Yields a port that is bound but not listening, so that only a server that is told its number gets it.

    The kernel picks the port, unless it must be `among` certain ones. If none is free, the error names `server`.
    """
    with tcp_socket() as holder:
        if among is None:
            holder.bind((LOOPBACK, 0))
        elif not any(_binds(holder, port) for port in random.SystemRandom().sample(among, 100)):
            raise JobError(f"no port from {among[0]} to {among[-1]} is free for {server}.")
        holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)  # only now, so that no other holder shares it
        yield holder.getsockname()[1]


def _binds(holder: socket.socket, port: int) -> bool:
    try:
        holder.bind((LOOPBACK, port))
    except OSError:
        return False
    return True
