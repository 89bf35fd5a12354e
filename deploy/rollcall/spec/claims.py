"""Decides who may write to a run folder: each attempt takes the next number there, and only the newest counts.

A process may freeze between checking its claim and writing. So it first makes a hidden path, then checks, and then
renames from or into that path. A newer attempt removes all such paths, and the late rename fails.

Standard library only, because this file is imported inside the image too.
"""

from __future__ import annotations

import contextlib
import os
import shutil
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NoReturn

from rollcall.spec import RunFolder, partial_of, rename_guard

CLAIM_VARIABLE = "ROLLCALL_CLAIM"  # the name of the attempt's claim, which the supervisor gives to the runner
EXIT_SUPERSEDED = 76


class Superseded(SystemExit):
    """A newer attempt owns the run folder. This is no Exception, so nothing records it as the job's failure."""


def claims_folder(folder: RunFolder) -> Path:
    return folder.logs / "attempts" / "claims"


def claim_numbers(folder: RunFolder) -> list[int]:
    """Lists a run's claims, oldest first. It lists the folder, since NFS caches a missing name for up to a minute."""
    try:
        return sorted(int(name) for name in os.listdir(claims_folder(folder)) if name.isdecimal())  # noqa: PTH208
    except FileNotFoundError:
        return []


def holds_claim(folder: RunFolder, name: str) -> bool:
    """Says whether the claim `name`, of the form NUMBER.TOKEN, is the folder's newest.

    The token tells a folder that was removed and made again from the one that was claimed. Only names are compared, so
    damage to a claim's content stops no job.
    """
    number = int(name.partition(".")[0])
    return claim_numbers(folder)[-1:] == [number] and (claims_folder(folder) / name).exists()


def require_claim(folder: RunFolder) -> None:
    """Stops a runner that has lost its claim, before it writes. One that was started by hand has no claim to lose."""
    if (name := os.environ.get(CLAIM_VARIABLE)) and not holds_claim(folder, name):
        give_way(folder)


@contextlib.contextmanager
def claimed(folder: RunFolder, require: Callable[[], None] | None = None) -> Iterator[None]:
    """Lets `staged` and `discard` change the run folder only under its newest claim, or as long as `require` allows."""
    check = require or (lambda: require_claim(folder))
    check()
    token = rename_guard.set(lambda target: check() if target.is_relative_to(folder.root) else None)
    try:
        yield
    finally:
        rename_guard.reset(token)


def fence_off_predecessors(folder: RunFolder, require: Callable[[], None]) -> None:
    """Removes the hidden paths of earlier attempts, so that one that wakes can finish no write."""
    patterns = (".*.partial", "samples/.*.partial", "checkpoints/.????????.partial")
    found = [path for pattern in patterns for path in folder.root.glob(pattern)]
    require()  # only while this attempt is the newest are they all its predecessors'
    for path in found:
        with contextlib.suppress(FileNotFoundError):
            if path.is_dir():  # renamed first, so that no half of it is published
                shutil.rmtree(path.rename(partial_of(path)), ignore_errors=True)
            else:
                path.unlink()


def give_way(folder: RunFolder) -> NoReturn:
    with contextlib.suppress(OSError):  # whoever read the output may be dead
        print(f"{folder.root} has moved, or a newer attempt has claimed it. This one stops.", file=sys.stderr)
    raise Superseded(EXIT_SUPERSEDED)
