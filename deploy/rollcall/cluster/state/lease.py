"""Takes, renews and releases an attempt's claim on its run folder.

Beside the claim `N` lie `N.TOKEN`, which its holder keeps touching, and in the end `N.over`. `N.TOKEN` holds the
seconds that the attempt has had its GPUs, so that `usage` knows them even after a kill.
"""

from __future__ import annotations

import json
import os
import threading
import time
from collections.abc import Callable
from contextlib import suppress

from rollcall.cluster.host.once import SILENCE_S
from rollcall.cluster.host.processes import is_alive, this_process
from rollcall.cluster.host.records import VERSION, Damaged, create_record, names_in, read_record
from rollcall.config.users import user_name
from rollcall.spec import RunFolder
from rollcall.spec.claims import claim_numbers, claims_folder, holds_claim

HEARTBEAT_S = 10.0


class Lease:
    def __init__(self, folder: RunFolder, number: int, on_slurm: bool = False) -> None:
        self._folder, self.number, self._claims = folder, number, claims_folder(folder)
        self._started = time.monotonic() - (_allocated_s() if on_slurm else 0.0)
        self.name = f"{number}.{os.urandom(6).hex()}"
        self._over = threading.Event()
        (self._claims / self.name).touch()

    @classmethod
    def take(cls, folder: RunFolder, is_entitled: Callable[[], bool], on_slurm: bool = False) -> Lease | None:
        """Takes the next claim. It picks the number before it asks `is_entitled`, so a stale answer loses the race."""
        while True:
            number = max(claim_numbers(folder), default=0) + 1
            if not is_entitled():
                return None
            claims_folder(folder).mkdir(parents=True, exist_ok=True)
            if create_record(claims_folder(folder) / str(number), {"process": this_process(), "user": user_name()}):
                return cls(folder, number, on_slurm)

    def is_held(self) -> bool:
        return holds_claim(self._folder, self.name)

    def keep_alive(self) -> None:
        def beat() -> None:
            while not self._over.wait(HEARTBEAT_S):
                self._beat()

        threading.Thread(target=beat, daemon=True).start()

    def release(self) -> None:
        self._over.set()
        self._beat()
        with suppress(OSError):  # on a full disk, silence ends it
            (self._claims / f"{self.number}.over").touch()

    def _beat(self) -> None:
        """Writes the heartbeat in place and at a fixed width, so that a claim's file that was removed stays gone."""
        text = json.dumps({"version": VERSION, "seconds": round(time.monotonic() - self._started, 1)})
        with suppress(OSError):
            os.utime(self._claims / self.name)  # which works on a full disk too
            with (self._claims / self.name).open("r+b", buffering=0) as file:
                file.write(f"{text:47}\n".encode())

    def now(self) -> float:
        """Returns the time by the file server's clock, which also dates the other attempts' files."""
        os.utime(self._claims / self.name)
        return (self._claims / self.name).stat().st_mtime

    def has_live_predecessor(self) -> bool:
        now = self.now()
        return any(is_live(self._folder, each, now) for each in claim_numbers(self._folder) if each < self.number)


def _allocated_s() -> float:
    """Returns how long ago Slurm gave this job its nodes. The prolog is paid for too. Slurm says so since 23.02."""
    started = os.environ.get("SLURM_JOB_START_TIME", "")
    return max(time.time() - int(started), 0.0) if started.isdecimal() else 0.0


def is_live(folder: RunFolder, number: int, now: float | None = None) -> bool:
    """Returns whether the claim's holder may still be running."""
    claims = claims_folder(folder)
    names = [name for name in names_in(claims) if name.partition(".")[0] == str(number)]
    if f"{number}.over" in names:
        return False
    with suppress(Damaged, KeyError, TypeError):
        if is_alive((read_record(claims / str(number)) or {})["process"]) is False:
            return False
    touched = max(((claims / name).stat().st_mtime for name in names), default=0.0)
    return (now or time.time()) - touched < SILENCE_S
