"""Runs a node's ranks as child processes. The first to fail ends all others, and its cause is the job's."""

from __future__ import annotations

import math
import multiprocessing
import os
import re
import signal
import time
from collections.abc import Callable
from multiprocessing.connection import Connection, wait
from typing import Any

from rollcall.spec import JobResult
from rollcall_runner.runtime.interrupts import die_with_parent, exit_ending
from rollcall_runner.runtime.node import Node

Outcome = JobResult | None  # None: saved, and stopped for the time limit
_GRACE_S = 12
# A rank raises these when another has died. The real cause then follows, from this node or another.
_ECHO = re.compile(r"Connection (closed|reset) by peer|Connection was likely closed|Broken pipe|ncclRemoteError")
_ECHO_S = 8


def run_ranks(
    size: int, run_rank: Callable[[int], Outcome], warned: Callable[[], bool], node: Node | None = None
) -> Outcome:
    """Forks the ranks, and returns a failure or else the first rank's outcome. CUDA must be untouched so far."""
    context = multiprocessing.get_context("fork")
    first = node.ranks[0] if node else 0
    running: dict[Any, int] = {}
    processes: dict[int, Any] = {}
    outcomes: dict[int, Outcome] = {}
    failure, patience = None, math.inf
    try:
        for rank in range(first, first + size):
            reader, writer = context.Pipe(duplex=False)
            processes[rank] = context.Process(target=_report, args=(run_rank, rank, writer))
            processes[rank].start()
            writer.close()
            running[reader] = rank
        while (running or failure) and time.monotonic() < patience:
            if warned() and processes[first].is_alive():
                os.kill(processes[first].pid, signal.SIGUSR2)
            for ready in wait(list(running), timeout=0.5):
                rank = running.pop(ready)
                outcome = outcomes[rank] = _receive(ready, rank, processes[rank])
                if outcome and not outcome.succeeded:
                    if not _ECHO.search(outcome.error or "") or not (running or node):
                        failure = outcome
                        return node.blame(failure) if node else failure
                    failure, patience = failure or outcome, min(patience, time.monotonic() + _ECHO_S)
            if node and (elsewhere := node.failure_elsewhere()):
                return elsewhere
        return (node.blame(failure) if node else failure) if failure else outcomes[first]
    finally:
        _stop(list(processes.values()), at_once=bool(running or failure))


def _report(run_rank: Callable[[int], Outcome], rank: int, parent: Connection) -> None:
    die_with_parent(signal.SIGKILL)
    outcome = run_rank(rank)
    parent.send(outcome)
    if outcome and not outcome.succeeded:
        time.sleep(_GRACE_S)  # leaving first would make the others fail too, and blur the cause


def _receive(pipe: Any, rank: int, process: Any) -> Outcome:
    try:
        return pipe.recv()
    except EOFError:
        process.join()
        return JobResult("failed", f"trainer rank {rank} {exit_ending(process.exitcode)}.")


def _stop(processes: list[Any], at_once: bool) -> None:
    """Stops the ranks, and kills any that remain, since a rank inside a collective never sees SIGTERM."""
    for process in processes if at_once else ():
        process.terminate()
    deadline = time.monotonic() + _GRACE_S
    for process in processes:
        process.join(max(0, deadline - time.monotonic()))
        process.kill()
        process.join()
