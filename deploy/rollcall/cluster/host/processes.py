"""Identifies and lists this machine's processes."""

from __future__ import annotations

import os
import time
from collections.abc import Collection
from contextlib import suppress
from pathlib import Path
from typing import TypedDict

import psutil


class Process(TypedDict):
    host: str
    pid: int
    birth: str | None  # tells it from a later process with the same id


def host_name() -> str:
    return os.uname().nodename


def this_process() -> Process:
    return {"host": host_name(), "pid": os.getpid(), "birth": _birth(os.getpid())}


def is_alive(process: Process) -> bool | None:
    """Returns whether the process still runs, or None if it is on another host or /proc hides it."""
    if process["host"] != host_name():
        return None
    birth = _birth(process["pid"])
    return None if birth is None and _is_hidden(process["pid"]) else birth == process["birth"]


def terminate(process: Process) -> None:
    with suppress(psutil.Error):
        if is_alive(process):
            psutil.Process(process["pid"]).terminate()


def terminate_servers_of(batch: Path) -> None:
    """Ends the local queue of a batch, which runs as `python -m rollcall.MODULE BATCH`."""
    for process in psutil.process_iter(["cmdline"]):
        words = process.info["cmdline"] or []
        if words[1:2] == ["-m"] and words[3:] == [str(batch)] and words[2].startswith("rollcall."):
            with suppress(psutil.Error):
                process.terminate()


def descendants(spared: Collection[psutil.Process] = ()) -> list[psutil.Process]:
    """Returns the live processes below this one, but for the children in `spared` and those below them."""
    found = [child for child in psutil.Process().children() if child not in spared]
    for child in list(found):
        with suppress(psutil.Error):
            found += child.children(recursive=True)
    return list(filter(_is_live, found))


def running_arguments() -> set[str]:
    """Returns every word of every command line on this machine."""
    return {word for process in psutil.process_iter() for word in _command_line(process)}


def _command_line(process: psutil.Process) -> list[str]:
    """Returns a process's command line, which is empty for a kernel thread.

    It waits for a process in `exec`, which has memory but no command line yet.
    """
    with suppress(psutil.Error):
        for _ in range(200):
            if (words := process.cmdline()) or not process.memory_info().vms:
                return words
            time.sleep(0.01)
    return []


def _is_live(process: psutil.Process) -> bool:
    try:  # a process whose main thread has ended is listed as a zombie, though its other threads run on
        return process.status() != psutil.STATUS_ZOMBIE or process.num_threads() > 1
    except psutil.Error:
        return False


def _is_hidden(pid: int) -> bool:
    """Says whether a process exists but /proc hides it, as `hidepid` on a login node hides other users'."""
    return pid > 0 and not os.access(f"/proc/{pid}/stat", os.R_OK) and psutil.pid_exists(pid)


def _birth(pid: int) -> str | None:
    """Returns a live process's start in ticks since boot. psutil's `create_time` moves when the clock is set."""
    try:
        fields = Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].split()
    except OSError:
        return None
    return fields[19].decode() if fields and fields[0] != b"Z" else None
