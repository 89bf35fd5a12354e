"""Runs a job's ranks as child processes. The first to fail ends the others, and its cause is the job's."""

from __future__ import annotations

import multiprocessing
import os
import signal
import time
from collections.abc import Callable
from multiprocessing.connection import Connection, wait
from typing import Any

from rollcall.spec import JobResult
from rollcall_runner.interrupts import die_with_parent, exit_ending

Outcome = JobResult | None  # None: saved, and stopped for the time limit
_GRACE_S = 12


def run_ranks(size: int, run_rank: Callable[[int], Outcome], warned: Callable[[], bool]) -> Outcome:
    """The first rank's outcome, unless another failed. Ranks are forked, so CUDA must be untouched."""
    context = multiprocessing.get_context("fork")
    running: dict[Any, int] = {}
    processes = []
    outcomes: dict[int, Outcome] = {}
    try:
        for rank in range(size):
            reader, writer = context.Pipe(duplex=False)
            processes.append(context.Process(target=_report, args=(run_rank, rank, writer)))
            processes[-1].start()
            writer.close()
            running[reader] = rank
        while running:
            if warned() and processes[0].is_alive():
                os.kill(processes[0].pid or 0, signal.SIGUSR2)
            for ready in wait(list(running), timeout=0.2):
                rank = running.pop(ready)
                outcome = outcomes[rank] = _receive(ready, rank, processes[rank])
                if outcome and not outcome.succeeded:
                    return outcome
        return outcomes[0]
    finally:
        _stop(processes, at_once=bool(running))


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
        return JobResult("failed", f"trainer rank {rank} {exit_ending(process.exitcode)}. See logs/job.log.")


def _stop(processes: list[Any], at_once: bool) -> None:
    """A rank that waits inside a collective never sees SIGTERM, hence the kill."""
    for process in processes if at_once else ():
        process.terminate()
    deadline = time.monotonic() + _GRACE_S
    for process in processes:
        process.join(max(0, deadline - time.monotonic()))
        process.kill()
        process.join()
