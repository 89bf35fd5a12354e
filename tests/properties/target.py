"""What the property tests and the fuzzer share: a parser's seeds, its mutation and the property that must hold."""

from __future__ import annotations

import contextlib
import importlib
import io
import os
from collections.abc import Iterator
from pathlib import Path
from random import Random
from typing import NamedTuple
from unittest import mock

from rollcall.cli.main import main

REPOSITORY = Path(__file__).parents[2]
TARGETS = {
    "master": "configs:Master",
    "project-files": "configs:ProjectFiles",
    "shell": "shell:Shell",
    "slurm": "slurm:SlurmOutput",
    "images": "images:Images",
    "tables": "tables:Tables",
    "queue-state": "stored:QueueState",
    "run-folders": "stored:RunFolders",
}


class Outcome(NamedTuple):
    status: int
    out: str
    err: str


class Target:
    """An input is a name, such as a file's, and a content. Only the content is mutated."""

    seeds: list[tuple[str, bytes]]

    def __init__(self, folder: Path) -> None:
        self.folder = folder

    def mutate(self, name: str, content: bytes, random: Random) -> bytes:
        raise NotImplementedError

    def check(self, name: str, content: bytes) -> None:
        """Raises unless the input gives a right result or a clear error."""
        raise NotImplementedError


@contextlib.contextmanager
def opened(name: str, folder: Path) -> Iterator[Target]:
    """Sets a target up in an empty folder. It finds no program and no setting of yours, so it cannot reach Slurm."""
    module, kind = TARGETS[name].split(":")
    environment = {"HOME": str(folder), "PATH": str(folder / "bin"), "HF_HUB_OFFLINE": "1", "ROLLCALL_DEBUG": "1"}
    with mock.patch.dict(os.environ, environment, clear=True):
        yield getattr(importlib.import_module(f"tests.properties.targets.{module}"), kind)(folder)


def write(path: Path, content: str | bytes) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content.encode() if isinstance(content, str) else content)


def rollcall(root: Path, *arguments: str) -> Outcome:
    """Runs a command in this process. Its streams encode as a terminal's do."""
    out, err = (io.TextIOWrapper(io.BytesIO(), "utf-8", write_through=True) for _ in range(2))
    with contextlib.redirect_stdout(out), contextlib.redirect_stderr(err):
        status = main(["-C", str(root), *arguments])
    outcome = Outcome(status, *(stream.buffer.getvalue().decode(errors="replace") for stream in (out, err)))
    assert status == 0 or (status == 1 and outcome.out + outcome.err), outcome
    return outcome
