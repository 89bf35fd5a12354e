"""Handles the launcher's signals: SIGUSR2 asks for a checkpoint and a stop, and SIGTERM for a stop now."""

from __future__ import annotations

import ctypes
import os
import signal
import sys
import threading
from types import FrameType
from typing import NoReturn

from rollcall.spec.signals import keep_interrupts, signal_name

_EXIT_HOOKS_S = 15
_PR_SET_PDEATHSIG = 1
_prctl = ctypes.CDLL(None).prctl


class TimeWarning:
    """Remembers SIGUSR2 until the loop is between two steps.

    Some sites send it to every process of a job, and it would kill vLLM before the job has saved. So it is blocked and
    left pending: every child inherits that, even one that a library starts.
    """

    def __init__(self) -> None:
        self._handled = False
        signal.signal(signal.SIGUSR2, self._handle)  # a thread that is already running does not block it
        signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGUSR2])

    @property
    def received(self) -> bool:
        return self._handled or signal.SIGUSR2 in signal.sigpending()

    def _handle(self, number: int, frame: FrameType | None) -> None:
        self._handled = True


def exit_on_termination() -> None:
    """Turns termination into an exception, so that each `with` block stops the children that it started."""
    keep_interrupts()
    for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
        if (
            signal.getsignal(number) != signal.SIG_IGN or number == signal.SIGTERM
        ):  # a signal that nohup has ignored stays ignored
            signal.signal(number, _terminate)
    # Under pyxis the runner is a task of a Slurm step. Each gets SIGTERM as a preemption's grace time begins, and its
    # supervisor kills the step if it is to stop at once.
    if os.environ.get("SLURM_TASK_PID") == str(os.getpid()):
        signal.signal(signal.SIGTERM, lambda *_: os.kill(os.getpid(), signal.SIGUSR2))


def _terminate(number: int, frame: FrameType | None) -> NoReturn:
    sys.exit(128 + number)


def exit_soon(status: int) -> NoReturn:
    """Exits after giving exit hooks some seconds. One that hangs, as NCCL's can, must not keep the GPUs."""
    sys.stdout.flush()
    timer = threading.Timer(_EXIT_HOOKS_S, os._exit, [status])
    timer.daemon = True
    timer.start()
    signal.signal(signal.SIGALRM, signal.SIG_DFL)
    signal.alarm(2 * _EXIT_HOOKS_S)  # for a hook that holds the interpreter's lock, and so stops the timer
    sys.exit(status)


def die_with_parent(by: signal.Signals) -> None:
    """Has the kernel signal this child when its parent dies, as when the job is killed outright."""
    _prctl(_PR_SET_PDEATHSIG, by)


def exit_ending(status: int) -> str:
    if status >= 0:
        return f"died (exit status {status})"
    hint = " (most often the host ran out of memory)" if status == -signal.SIGKILL else ""
    return f"was killed by {signal_name(-status)}{hint}"
