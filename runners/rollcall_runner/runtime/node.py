"""Handles this node's part in a job: its ranks, its rendezvous with the other nodes, and the first failure."""

from __future__ import annotations

import os
import socket
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from rollcall.fit.limits import rank_count
from rollcall.spec import JobResult, JobSpec, RunFolder
from rollcall.spec.masking import own_masker
from rollcall.spec.meeting import Meeting, Note
from rollcall_runner.runtime.errors import JobError


@dataclass(frozen=True)
class Rendezvous:
    host: str  # the first node's address
    store: Path  # a folder that all nodes see


class NotMet(Exception):
    """The job was warned, or failed elsewhere, before all of its nodes had arrived."""


class Node:
    def __init__(self, spec: JobSpec, number: int, meeting: Meeting | None) -> None:
        self.number, self._count, self.meeting = number, spec.nodes, meeting
        share = rank_count(spec) // spec.nodes
        self.ranks = range(number * share, (number + 1) * share)

    def meet(self, address: str, folder: RunFolder, warned: Callable[[], bool]) -> Rendezvous | None:
        """Waits for the other nodes, if there are any. `address` is the name or number by which they reach this one."""
        if self._count == 1 or not self.meeting:
            os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
            os.environ.setdefault("NCCL_SOCKET_IFNAME", "lo")
            return None
        self.meeting.post(f"address-{self.number}", address=address)
        peer = self._await(f"address-{0 if self.number else 1}", warned)["address"]
        own = _own_address(peer)
        if interface := _interface_of(own):
            os.environ.setdefault("GLOO_SOCKET_IFNAME", interface)
        # NCCL's monitor would ask the store every second, from a thread that must not wait for the interpreter.
        os.environ["TORCH_NCCL_DUMP_ON_TIMEOUT"] = "0"
        store = folder.logs / "attempts" / self.meeting.name / "store"
        if self.number:
            return Rendezvous(self._await("rendezvous", warned)["host"], store)
        for other in range(2, self._count):
            self._await(f"address-{other}", warned)
        self.meeting.post("rendezvous", host=own)
        return Rendezvous(own, store)

    def blame(self, failure: JobResult) -> JobResult:
        """Tells the other nodes of a failure here, and gives the job's first."""
        if self._count == 1 or not self.meeting:
            return failure
        try:
            error = own_masker().text(f"node {self.number} ({socket.gethostname()}): {failure.error}")
            note = self.meeting.post("cause", error=error)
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


def _own_address(peer: str) -> str:
    """Returns this node's address on the route to `peer`. Many systems resolve a node's own name to loopback."""
    try:
        family, kind, _, _, target = min(socket.getaddrinfo(peer, 9, type=socket.SOCK_DGRAM))  # IPv4 first
        with socket.socket(family, kind) as probe:
            probe.connect(target)  # this only looks the route up: nothing is sent
            return probe.getsockname()[0]
    except OSError as error:
        raise JobError(
            f"cannot reach the job's other node {peer} ({error.strerror}). Its NodeAddr in Slurm must resolve on "
            "every node, and inside the container."
        ) from error


def _interface_of(address: str) -> str | None:
    import psutil  # imported late, since a benchmark script may run in an image without it

    return next((name for name, own in psutil.net_if_addrs().items() if address in (a.address for a in own)), None)
