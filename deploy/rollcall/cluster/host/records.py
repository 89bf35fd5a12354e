"""Reads and writes the versioned JSON files that hold all state. Each appears atomically, so none needs a lock."""

from __future__ import annotations

import json
import os
import stat
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any

from rollcall.config.team import current_umask, team_of, under_umask
from rollcall.spec import UserError, create_atomically, write_atomically
from rollcall.spec.shapes import Shape, check_shape, newer_format, parse_stored

VERSION = 1
Record = dict[str, Any]


class Damaged(UserError):
    """A file is not as Rollcall wrote it. The caller decides what that means for which job."""


def read_record(path: Path | str, shape: Shape = dict) -> Record | None:
    try:
        with open(path, "rb", buffering=0) as file:  # noqa: PTH123 - making a Path costs more than this read
            record = parse_stored(file.read())
        if not (newer := record.pop("version") > VERSION):
            check_shape(record, shape)
    except FileNotFoundError:
        return None
    except (OSError, ValueError, KeyError, TypeError, AttributeError) as error:
        raise Damaged(f"{path}: cannot be read ({type(error).__name__}: {error}).") from error
    if newer:
        raise UserError(newer_format(path))
    return record


def replace_record(path: Path, record: Record) -> None:
    with _readable_by_team(path.parent):
        write_atomically(path, _text(record))


def create_record(path: Path, record: Record) -> bool:
    """Creates the file unless it exists. Of all processes that try, exactly one gets True."""
    with _readable_by_team(path.parent):
        return create_atomically(path, _text(record))


def names_in(folder: Path) -> list[str]:
    """Lists a folder's visible names. That also makes an NFS client drop what it had cached about the folder."""
    try:
        return [name for name in os.listdir(folder) if not name.startswith(".")]  # noqa: PTH208
    except FileNotFoundError:
        return []


def numbered(folder: Path, number: int) -> Path:
    """Returns the path of one in a series of records, each of which only one process can create."""
    return folder / f"{number:08}.json"


def numbers_in(folder: Path) -> list[int]:
    """Lists the numbers of a folder's series of records, oldest first."""
    stems = (name.removesuffix(".json") for name in names_in(folder) if name.endswith(".json"))
    return sorted(int(stem) for stem in stems if stem.isdecimal())


def _readable_by_team(folder: Path) -> AbstractContextManager[None]:
    """Lets the team's group read new records, since a teammate would take an unreadable record for a damaged one."""
    mask = current_umask()
    return under_umask(mask & ~stat.S_IRGRP if mask & stat.S_IRGRP and team_of(folder) is not None else mask)


def _text(record: Record) -> str:
    return json.dumps({"version": VERSION, **record}, separators=(",", ":")) + "\n"
