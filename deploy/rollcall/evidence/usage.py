"""Measures what a job has really used: the time of each of its attempts, and its disk.

It needs only the run folder, and no accounting in Slurm.
"""

from __future__ import annotations

import contextlib
import itertools
import json
import os
import re
import stat
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from rollcall.config.users import user_name
from rollcall.spec import RunFolder
from rollcall.spec.claims import claim_numbers, claims_folder

_DAY_S = 86_400
_STAMP = re.compile(rb"([01]\d|2[0-3]):([0-5]\d):([0-5]\d) (rollcall: (starting on )?)?")


class Spent(NamedTuple):
    """Says how long one attempt has held its GPUs. A running or killed one is at most a heartbeat, 10 s, behind."""

    seconds: float
    user: str


class File(NamedTuple):
    identity: tuple[int, int]  # equal for hard links to one file
    size: int  # in bytes, on the disk
    uid: int
    links: int


def gpu_hours_used(folder: RunFolder, gpus: int) -> float:
    """Adds up all attempts: requeued, failed, killed and running ones too. A parent's are the parent's."""
    return gpus * sum(attempt.seconds for attempt in attempts_of(folder)) / 3600


def attempts_of(folder: RunFolder) -> list[Spent]:
    """Lists the attempts, oldest first."""
    claims = claims_folder(folder)
    names = _names(claims)
    claimed = [_claimed(claims, number, names) for number in claim_numbers(folder)]
    # Every attempt has a folder beside the claims, and those of release 0.1 have no claim.
    if len(set(_names(claims.parent)) - {claims.name}) <= len(claimed):
        return claimed
    logged = _logged(folder.logs / "job.log")
    return logged[: max(len(logged) - len(claimed), 0)] + claimed


def files_below(root: Path) -> Iterator[File]:
    """Yields a file, or a folder and all that it holds. It follows no link, and passes over what it cannot read."""
    try:
        status = root.lstat()
    except OSError:
        return
    is_folder = stat.S_ISDIR(status.st_mode)
    yield File(
        (status.st_dev, status.st_ino), status.st_blocks * 512, status.st_uid, 1 if is_folder else status.st_nlink
    )
    for name in _names(root) if is_folder else ():
        yield from files_below(root / name)


def _claimed(claims: Path, number: int, names: list[str]) -> Spent:
    claim, beats = claims / str(number), [claims / name for name in names if name.startswith(f"{number}.")]
    user = _field(claim, "user")
    written = [each for beat in beats if isinstance(each := _field(beat, "seconds"), int | float) and 0 <= each < 1e9]
    if not written:  # the disk was full, or the attempt has only begun
        with contextlib.suppress(OSError):
            written = [max(beat.stat().st_mtime - claim.stat().st_mtime, 0.0) for beat in beats]
    return Spent(max(written, default=0.0), user if isinstance(user, str) else _owner(claim))


def _logged(log: Path) -> list[Spent]:
    """Reads the attempts' times from the stamps of a log, which lack the date.

    The supervisor's stamps span an attempt. The runner's, which may be in another time zone, add the whole days, and
    are all there is of an attempt that was killed.
    """
    attempts: list[tuple[list[int], list[int]]] = []
    with contextlib.suppress(OSError), log.open("rb") as lines:
        for found in filter(None, map(_STAMP.match, lines)):
            if found[5]:
                attempts.append(([], []))
            if attempts:
                attempts[-1][not found[4]].append(int(found[1]) * 3600 + int(found[2]) * 60 + int(found[3]))
    spans = [(_span(supervisor), _span(runner)) for supervisor, runner in attempts]
    days = [round((inner - outer) / _DAY_S) if inner > outer else 0 for outer, inner in spans]
    return [
        Spent(max(outer + more * _DAY_S, inner), _owner(log)) for (outer, inner), more in zip(spans, days, strict=True)
    ]


def _span(stamps: list[int]) -> float:
    """Adds up the gaps, across midnights. Ranks write out of order, so an hour back is no day ahead."""
    return max(sum((b - a + 3600) % _DAY_S - 3600 for a, b in itertools.pairwise(stamps)), 0.0)


def _field(path: Path, name: str) -> Any:
    with contextlib.suppress(OSError, ValueError, LookupError, TypeError, RecursionError):
        return json.loads(path.read_bytes())[name]
    return None


def _owner(path: Path) -> str:
    try:
        return user_name(path.stat().st_uid)
    except OSError:
        return "unknown"


def _names(folder: Path) -> list[str]:
    try:
        return os.listdir(folder)  # noqa: PTH208
    except OSError:
        return []
