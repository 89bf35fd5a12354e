"""Runs a server for this job: it has a log, it is watched, and nothing of it outlives the job."""

from __future__ import annotations

import contextlib
import os
import re
import signal
import subprocess
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path

from rollcall_runner.runtime import private_network
from rollcall_runner.runtime.errors import ChildDied, JobError
from rollcall_runner.runtime.interrupts import die_with_parent, exit_ending
from rollcall_runner.runtime.masked_output import DRAIN_S, start_filter

_GRACE_S = 10
_RAISED = re.compile(r"\b\w*(Error|Exception|Exit)\b: \S|\berror: |: No module named |died unexpectedly")
_watched: list[ChildProcess] = []
_interrupts = True


@contextlib.contextmanager
def deaths_interrupt(interrupts: bool) -> Iterator[None]:
    """Sets whether a watched child's death raises in the main thread. An unnoticed death then raises at once."""
    global _interrupts
    earlier, _interrupts = _interrupts, interrupts
    try:
        _check_watched()
        yield
    finally:
        _interrupts = earlier


def _check_watched(*_: object) -> None:
    for child in list(_watched) if _interrupts else ():
        child.check()


def _prepare_child() -> None:
    private_network.enter()
    die_with_parent(signal.SIGTERM)


class ChildProcess:
    def __init__(self, name: str, argv: Sequence[str], environment: Mapping[str, str], log: Path) -> None:
        self._name = name
        self._log = log
        self._stopped = False
        with log.open("ab") as file, contextlib.ExitStack() as opened:
            self._log_start = file.tell()  # a resumed job appends
            self._filter = start_filter(file)
            output = opened.enter_context(self._filter.stdin) if self._filter and self._filter.stdin else file
            self._process = subprocess.Popen(
                argv,
                env=environment,
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=subprocess.STDOUT,
                start_new_session=True,
                preexec_fn=_prepare_child,
            )

    def wait(self) -> int:
        """Waits for a program that is meant to end, and returns its exit status."""
        return self._process.wait()

    @property
    def is_running(self) -> bool:
        return self._process.poll() is None

    def wait_until(self, is_ready: Callable[[], bool], limit_s: float) -> None:
        deadline = time.monotonic() + limit_s
        while not is_ready():
            self.check(wait_s=0.25)
            if time.monotonic() > deadline:
                raise JobError(f"{self._name} was not ready after {limit_s} s. {self.log_excerpt()}")

    def interrupt_on_death(self) -> None:
        """Makes the child's death raise in the main thread, so that a long training step does not hide it."""
        _watched.append(self)
        signal.signal(signal.SIGCHLD, _check_watched)
        self.check()

    def stop_watching(self) -> None:
        if self in _watched:
            _watched.remove(self)
            if not _watched:
                signal.signal(signal.SIGCHLD, signal.SIG_DFL)

    def check(self, wait_s: float = 0) -> None:
        """Raises, with the cause from its log, if the child has ended or does so within `wait_s`."""
        if wait_s:
            with contextlib.suppress(subprocess.TimeoutExpired):
                self._process.wait(wait_s)
        status = self._process.poll()
        if status is None:
            return
        for child in list(_watched) if self in _watched else []:  # a second death must not cut the clean-up short
            child.stop_watching()
        raise ChildDied(f"{self._name} {exit_ending(status)}. {self.log_excerpt()}")

    def has_logged(self, pattern: re.Pattern[str]) -> bool:
        return bool(pattern.search(self._output()))

    def _output(self) -> str:
        self._drain()
        with self._log.open("rb") as file:
            file.seek(self._log_start)
            return file.read().decode(errors="replace")

    def log_excerpt(self) -> str:
        """Returns the log's first errors, which name the cause where later ones echo it, or else the log's end."""
        lines = [line for line in self._output().splitlines() if line.strip()]
        raised = [line for line in lines if _RAISED.search(line) and not re.search(r"\b(WARNING|INFO)\b", line)]
        shown = list(dict.fromkeys(raised))[:4] or lines[-8:]
        return f"From {self._log}:" + "".join(f"\n  {line[:600]}" for line in shown)

    def stop(self) -> None:
        self.stop_watching()
        if self._stopped:  # its group's id may be another's by now
            return
        self._stopped = True
        try:
            self._process.terminate()
            with contextlib.suppress(subprocess.TimeoutExpired):
                self._process.wait(_GRACE_S)
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(self._process.pid, signal.SIGKILL)  # a crash leaves its own children behind
            self._process.wait()
            self._drain()

    def wait_until_gone(self) -> None:
        """Waits after `stop` until the child's own children have ended and freed their GPU memory."""
        import psutil  # imported late, since a benchmark script may run in an image without it

        def is_its(process: psutil.Process) -> bool:
            with contextlib.suppress(OSError, psutil.Error):
                has_ended = process.status() == psutil.STATUS_ZOMBIE and process.num_threads() == 1
                return os.getpgid(process.pid) == self._process.pid and not has_ended
            return False

        deadline = time.monotonic() + 3 * _GRACE_S
        while any(map(is_its, psutil.process_iter())) and time.monotonic() < deadline:
            time.sleep(0.2)

    def _drain(self) -> None:
        if self._filter and not self.is_running:
            with contextlib.suppress(subprocess.TimeoutExpired):
                self._filter.wait(DRAIN_S)
