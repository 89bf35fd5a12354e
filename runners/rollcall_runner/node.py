"""This node's part in a job: which ranks it runs, how it finds the other nodes, and which failure was first."""

from __future__ import annotations

import os
import socket
import time
from collections.abc import Callable
from dataclasses import dataclass

from rollcall.spec import JobResult, JobSpec
from rollcall.spec.limits import rank_count
from rollcall.spec.meeting import Meeting, Note
from rollcall_runner.errors import JobError


@dataclass(frozen=True)
class Rendezvous:
    """Where torch's store listens. The first node holds its socket from the start, so no other job takes the port."""

    host: str
    port: int
    listener: socket.socket | None


class NotMet(Exception):
    """The job was warned, or failed elsewhere, before all of its nodes had arrived."""


class Node:
    def __init__(self, spec: JobSpec, number: int, meeting: Meeting | None) -> None:
        self.number, self._count, self.meeting = number, spec.nodes, meeting
        share = rank_count(spec) // spec.nodes
        self.ranks = range(number * share, (number + 1) * share)

    def meet(self, address: str, warned: Callable[[], bool]) -> Rendezvous | None:
        """Waits for the other nodes, if there are any. `address` is the name or number by which they reach this one."""
        if self._count == 1 or not self.meeting:
            os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
            return None
        self.meeting.post(f"address-{self.number}", address=address)
        peer = self._await(f"address-{0 if self.number else 1}", warned)["address"]
        family, own = _own_address(peer)
        if interface := _interface_of(own):
            os.environ.setdefault("GLOO_SOCKET_IFNAME", interface)
        if self.number:
            note = self._await("rendezvous", warned)
            return Rendezvous(note["host"], note["port"], None)
        for other in range(2, self._count):
            self._await(f"address-{other}", warned)
        listener = socket.create_server((own, 0), family=family, backlog=socket.SOMAXCONN)
        self.meeting.post("rendezvous", host=own, port=listener.getsockname()[1])
        return Rendezvous(own, listener.getsockname()[1], listener)

    def blame(self, failure: JobResult) -> JobResult:
        """Tells the other nodes of a failure here, and gives the job's first."""
        if self._count == 1 or not self.meeting:
            return failure
        try:
            note = self.meeting.post("cause", error=f"node {self.number} ({socket.gethostname()}): {failure.error}")
        except OSError:  # a full disk, which is then the likely cause too
            return failure
        return JobResult("failed", note["error"])

    def failure_elsewhere(self) -> JobResult | None:
        note = self.meeting.read("cause") if self.meeting and self._count > 1 else None
        return JobResult("failed", note["error"]) if note else None

    def _await(self, subject: str, warned: Callable[[], bool]) -> Note:
        assert self.meeting
        while not (note := self.meeting.read(subject)):
            if warned() or self.failure_elsewhere():
                raise NotMet
            time.sleep(0.2)
        return note


def _own_address(peer: str) -> tuple[socket.AddressFamily, str]:
    """The one that leads to `peer`. A node's own name will not do: many systems resolve it to loopback."""
    try:
        family, kind, _, _, target = min(socket.getaddrinfo(peer, 9, type=socket.SOCK_DGRAM))  # IPv4 first
        with socket.socket(family, kind) as probe:
            probe.connect(target)  # this only looks the route up: nothing is sent
            return family, probe.getsockname()[0]
    except OSError as error:
        raise JobError(
            f"cannot reach the job's other node {peer} ({error.strerror}). Its NodeAddr in Slurm must resolve on "
            "every node, and inside the container."
        ) from error


def _interface_of(address: str) -> str | None:
    import psutil  # not on top: a job without the `train` extra is to fail with a result

    return next((name for name, own in psutil.net_if_addrs().items() if address in (a.address for a in own)), None)
