"""What /proc says about this machine's processes."""

from __future__ import annotations

import os
import pwd
from collections.abc import Iterator
from pathlib import Path
from typing import TypedDict


class Process(TypedDict):
    host: str
    pid: int
    birth: str | None  # tells it from a later process with the same id


def host_name() -> str:
    return os.uname().nodename


def user_name() -> str:
    try:
        return pwd.getpwuid(os.getuid()).pw_name
    except KeyError:
        return f"user {os.getuid()}"


def this_process() -> Process:
    return {"host": host_name(), "pid": os.getpid(), "birth": _birth(os.getpid())}


def is_alive(process: Process) -> bool | None:
    """None for a process of another host."""
    return _birth(process["pid"]) == process["birth"] if process["host"] == host_name() else None


def descendants() -> list[int]:
    """The live processes below this one."""
    children: dict[int, list[int]] = {}
    for pid in _process_ids():
        if fields := _status(pid):
            children.setdefault(int(fields[1]), []).append(pid)
    found = list(children.get(os.getpid(), ()))
    for pid in found:
        found.extend(children.get(pid, ()))
    return found


def running_arguments() -> set[str]:
    """Every word of every command line."""
    return {word for pid in _process_ids() for word in _read(pid, "cmdline").split("\0")}


def _birth(pid: int) -> str | None:
    fields = _status(pid)
    return fields[19] if fields else None


def _status(pid: int) -> list[str]:
    """The fields of /proc/PID/stat after the name; none for a process that has ended."""
    fields = _read(pid, "stat").rpartition(")")[2].split()
    return fields if fields and fields[0] != "Z" else []


def _read(pid: int, name: str) -> str:
    try:
        return os.fsdecode(Path(f"/proc/{pid}/{name}").read_bytes())
    except OSError:
        return ""


def _process_ids() -> Iterator[int]:
    return (int(path.name) for path in Path("/proc").iterdir() if path.name.isdigit())
