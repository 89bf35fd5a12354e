"""Builds a shared file or folder once, however many nodes want it at the same moment.

Builders take numbered turns, as in the ledger. A turn ends when its holder says so, dies, or stops touching it; the
next number is then free to claim, so a dead builder's lock never has to be broken.
"""

from __future__ import annotations

import os
import shutil
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from rollcall.cluster.host.processes import is_alive, this_process
from rollcall.cluster.host.records import create_record, names_in, read_record, replace_record
from rollcall.config.team import make_shared, share_tree
from rollcall.spec import partial_of

_HEARTBEAT_S = 5.0
SILENCE_S = 120.0  # well above NFS's attribute cache


class BuildFailed(Exception):
    """A build failed, with this output.

    Processes that waited for it get the same error, instead of each trying again.
    """


def build_once(target: Path, build: Callable[[Path], None], pause: Callable[[], None]) -> None:
    """Has `build` write a temporary path, and renames that to `target`.

    `pause` is called while another process builds.
    """
    turns = target.with_name(f".{target.name}.turns")
    while target.name not in names_in(target.parent):
        make_shared(turns)
        last = max(map(int, names_in(turns)), default=0)
        if last:
            _await_turn(turns / str(last), pause)
        turn = turns / str(last + 1)
        if target.name not in names_in(target.parent) and create_record(turn, {"holder": this_process()}):
            with _holding(turn):
                _build(target, build)


def remove(path: Path) -> None:
    if path.is_dir() and not path.is_symlink():
        shutil.rmtree(path, ignore_errors=True)
    else:
        path.unlink(missing_ok=True)


def _build(target: Path, build: Callable[[Path], None]) -> None:
    for leftover in target.parent.glob(f".{target.name}.*.partial"):
        remove(leftover)
    partial = partial_of(target)
    try:
        build(partial)
        if not target.exists():
            share_tree(partial)
            partial.rename(target)
    finally:
        remove(partial)


def _await_turn(turn: Path, pause: Callable[[], None]) -> None:
    touched, since = None, time.monotonic()
    while (record := read_record(turn)) and "holder" in record:
        # Only our own clock is used: the nodes' and the file server's may disagree.
        if (modified := turn.stat().st_mtime_ns) != touched:
            touched, since = modified, time.monotonic()
        if is_alive(record["holder"]) is False or time.monotonic() - since > SILENCE_S:
            return
        pause()
    if touched is not None and record and record["error"] is not None:
        raise BuildFailed(record["error"])


@contextmanager
def _holding(turn: Path) -> Iterator[None]:
    over = threading.Event()

    def beat() -> None:
        while not over.wait(_HEARTBEAT_S):
            with suppress(OSError):
                os.utime(turn)

    threading.Thread(target=beat, daemon=True).start()
    error = None
    try:
        yield
    except BuildFailed as failure:
        error = str(failure)
        raise
    finally:
        over.set()
        with suppress(OSError):  # on a full disk, silence ends the turn
            replace_record(turn, {"error": error})
