"""Gives servers that can only listen on TCP a network namespace, which has its own loopback and nothing else.

The job itself stays on the node's network, which a reward may need. It reaches the servers through sockets that a
helper process makes inside the namespace and passes out, so no request goes through a proxy.
"""

from __future__ import annotations

import contextlib
import ctypes
import fcntl
import os
import resource
import signal
import socket
import struct
import subprocess
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from rollcall_runner.runtime.errors import JobError

_CLONE_NEWUSER, _CLONE_NEWNET = 0x10000000, 0x40000000
_SIOCSIFFLAGS, _IFF_UP = 0x8914, 1
_BUFFER_BYTES = 8192  # about 20 sockets wait in it, and they count towards the user's limit of open files
_libc = ctypes.CDLL(None, use_errno=True)


@dataclass(frozen=True)
class _Network:
    sockets: socket.socket  # each message holds a new one; forked ranks share the supply
    namespaces: list[int]


_network: _Network | None = None


@contextlib.contextmanager
def private_network(servers: str) -> Iterator[None]:
    """Opens a namespace in which each `ChildProcess` and `tcp_socket` then lives. `servers` is for the error."""
    global _network
    ours, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
    with theirs:
        helper = subprocess.Popen([sys.executable, "-m", __name__], stdin=theirs.fileno(), start_new_session=True)
    with helper, ours:
        cause, namespaces, _, _ = socket.recv_fds(ours, 1024, 2)
        if not namespaces:
            raise JobError(
                f"{servers} need a network namespace to keep the node's other users out, but this system refuses one "
                f"({cause.decode() or 'no cause given'}). Allow unprivileged user namespaces, or give the runner "
                "`private-network: false`: under Slurm, such a job then shares its nodes with no other user."
            )
        _network = _Network(ours, namespaces)
        try:
            yield
        finally:
            _network = None
            ours.shutdown(socket.SHUT_RDWR)  # this ends the helper, even if a reward's process has inherited `ours`
            for namespace in namespaces:
                os.close(namespace)


def is_private() -> bool:
    return _network is not None


def enter() -> None:
    """Moves this process into the private network. A child calls it between fork and exec."""
    for namespace in _network.namespaces if _network else ():
        _check(_libc.setns(namespace, 0))


def tcp_socket(*_: object) -> socket.socket:
    """Returns an IPv4 socket on the network of the job's servers. It also serves as aiohttp's `socket_factory`."""
    if not _network:
        return socket.socket()
    message, descriptors, _flags, _sender = socket.recv_fds(_network.sockets, 1, 1)
    if not descriptors:
        raise OSError("too many open files" if message else "the helper of the job's private network has ended")
    os.set_inheritable(descriptors[0], False)
    return socket.socket(fileno=descriptors[0])


def _check(status: int) -> None:
    if status:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))


def _unshare() -> list[str]:
    """Makes new namespaces, and returns their kinds in the order in which to enter them."""
    if _libc.unshare(_CLONE_NEWNET) == 0:  # root needs no user namespace, and would lose its rights to files in one
        return ["net"]
    user, group = os.geteuid(), os.getegid()
    _check(_libc.unshare(_CLONE_NEWUSER | _CLONE_NEWNET))
    for name, text in (("setgroups", "deny"), ("uid_map", f"{user} {user} 1"), ("gid_map", f"{group} {group} 1")):
        Path("/proc/self", name).write_text(text)
    return ["user", "net"]


def _supply(job: socket.socket) -> None:
    for number in (signal.SIGTERM, signal.SIGUSR2):  # some sites signal every process, and the job has yet to save
        signal.signal(number, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
    job.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, _BUFFER_BYTES)
    try:
        namespaces = [os.open(f"/proc/self/ns/{kind}", os.O_RDONLY) for kind in _unshare()]
        with socket.socket() as control:
            fcntl.ioctl(control, _SIOCSIFFLAGS, struct.pack("16sH22x", b"lo", _IFF_UP))
    except OSError as error:
        job.send(str(error.strerror).encode())
        return
    with contextlib.suppress(ConnectionError):
        socket.send_fds(job, [b"."], namespaces)
        while True:
            with socket.socket() as new:
                socket.send_fds(job, [b"."], [new.fileno()])


if __name__ == "__main__":
    _supply(socket.socket(fileno=0))
