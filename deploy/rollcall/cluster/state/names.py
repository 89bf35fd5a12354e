"""Keeps the names that users give to sweeps, as one file for each user and name.

A name that is given again moves to the new sweep. Your own wins over a teammate's.
"""

from __future__ import annotations

import contextlib
import os
import re
from collections.abc import Collection
from typing import NamedTuple, get_args

from rollcall.cluster.host.records import Damaged, names_in, read_record, replace_record
from rollcall.cluster.state.store import Store
from rollcall.config.team import make_shared
from rollcall.fit.symptoms import SYMPTOMS
from rollcall.spec import State, UserError

_NAME = re.compile(r"[A-Za-z0-9][A-Za-z0-9_.-]{0,63}")
_TAKEN = {r"sweep-\d+|recovered": "a sweep's number", r"[0-9a-f]{12}": "a job id", "|".join(get_args(State)): "a state"}
_TAKEN |= {"|".join(["sick", *SYMPTOMS]): "a symptom", "winner": "a halving's best arm"}


class Naming(NamedTuple):
    name: str
    uid: int
    sweep: str
    created: float  # as the sweep's entry has it, since the number of an entry that was removed is given out again


def check_name(name: str, keys: Collection[str]) -> None:
    """Refuses a name that a command would take for something else. `keys` are the entry keys."""
    if not _NAME.fullmatch(name):
        raise UserError(
            f"{name!r} cannot name a sweep. Use at most 64 letters, digits, `-`, `_` and `.`, and begin with a letter "
            "or a digit, as in lr-search."
        )
    kinds = [kind for pattern, kind in _TAKEN.items() if re.fullmatch(pattern, name)]
    kinds += ["an entry key"] if name in keys else []
    if kinds:
        raise UserError(f"{name!r} cannot name a sweep, since commands take it for {kinds[0]}. Choose another name.")


def give_name(store: Store, name: str, sweep: str, created: float) -> None:
    make_shared(store.names)
    replace_record(store.names / f"{os.getuid()}-{name}.json", {"sweep": sweep, "created": created})


def namings(store: Store, name: str | None = None) -> list[Naming]:
    """Reads the uses of one name, or of all. Of one name, the one that counts comes first."""
    found = []
    for file in names_in(store.names) if name is None or _NAME.fullmatch(name) else ():
        uid, _, its = file.removesuffix(".json").partition("-")
        if uid.isdecimal() and name in (None, its):
            with contextlib.suppress(Damaged):  # the sweep still has its number
                if record := read_record(store.names / file, {"sweep": str, "created": int | float}):
                    found.append(Naming(its, int(uid), record["sweep"], record["created"]))
    return sorted(found, key=lambda each: (each.uid != os.getuid(), -each.created))
