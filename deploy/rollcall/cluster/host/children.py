"""Runs a command so that nothing it starts can outlive it."""

from __future__ import annotations

import ctypes
import signal
import subprocess
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import IO, NamedTuple

import psutil

from rollcall.cluster.host.masked_log import masked_log
from rollcall.cluster.host.processes import descendants
from rollcall.cluster.host.tails import tail
from rollcall.spec.masking import Masker

_PR_SET_PDEATHSIG = 1
_PR_SET_CHILD_SUBREAPER = 36
_GRACE_S = 8.0
_LEFTOVER_GRACE_S = 2.0


class Command(NamedTuple):
    arguments: list[str]
    environment: dict[str, str]


def run_to_the_end(
    command: Command, folder: Path, log: Path, watch: Callable[[subprocess.Popen[bytes]], None]
) -> tuple[int, str]:
    """Runs a command, and returns its exit status and the end of its output.

    `watch` is called twice a second, and may raise to stop the command.

    Every process that has come to be below this one meanwhile is ended afterwards, so call it on one thread at a time.
    """
    with masked_log(log, Masker(command.environment)) as output:
        start = log.stat().st_size
        status = _run(command, folder, output, watch)
    return status, tail(log, start=start)


def _run(command: Command, folder: Path, output: IO[bytes], watch: Callable[[subprocess.Popen[bytes]], None]) -> int:
    prctl, earlier = ctypes.CDLL(None).prctl, psutil.Process().children()
    prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)  # orphans become ours, even those that left the session
    process = subprocess.Popen(
        command.arguments,
        env=command.environment,
        cwd=folder,
        stdin=subprocess.DEVNULL,
        stdout=output,
        stderr=subprocess.STDOUT,
        start_new_session=True,  # signals are ours to pass on
        preexec_fn=lambda: prctl(_PR_SET_PDEATHSIG, signal.SIGTERM, 0, 0, 0),
    )
    try:
        while True:
            with suppress(subprocess.TimeoutExpired):
                return process.wait(0.5)
            watch(process)
    finally:
        process.terminate()
        with suppress(subprocess.TimeoutExpired):
            process.wait(_GRACE_S)
        _end_descendants(earlier)
        process.wait()


def _end_descendants(spared: list[psutil.Process]) -> None:
    # A process stuck in the GPU driver cannot be killed, so the second wait is bounded too.
    for number, patience in ((signal.SIGTERM, _LEFTOVER_GRACE_S), (signal.SIGKILL, _GRACE_S)):
        told: set[psutil.Process] = set()
        deadline = time.monotonic() + patience
        while (left := descendants(spared)) and time.monotonic() < deadline:
            for process in set(left) - told:
                with suppress(psutil.Error):
                    process.send_signal(number)
            told.update(left)
            time.sleep(0.02)
