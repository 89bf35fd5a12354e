"""Does for a local batch whose jobs have ended or paused what a feeder does in Slurm. This module is its program.

It ranks the arms of a halving, queues those that go on, and calls the script at the sweep's end.
"""

from __future__ import annotations

import sys
import time
from contextlib import suppress
from pathlib import Path

from rollcall.cluster.advance import advance
from rollcall.cluster.host.slurm import SlurmError
from rollcall.cluster.state.batch_folder import BatchFolder
from rollcall.cluster.state.ledger import Ledger
from rollcall.cluster.state.states import JobState, job_states
from rollcall.cluster.submit.endings import call_if_ended, owed_calls

_LOCAL_PAUSE_S, _SLURM_PAUSE_S = 0.5, 30


def tend(folder: BatchFolder) -> None:
    ledger, ids = Ledger(folder.store), [spec.id for spec in folder.read().specs]
    while folder.path.exists():
        pause_s: float | None = _SLURM_PAUSE_S
        with suppress(SlurmError):  # the sweep may have jobs there too
            pause_s = _tend_once(ledger, folder, ids)
        if pause_s is None:
            return
        time.sleep(pause_s)


def _tend_once(ledger: Ledger, folder: BatchFolder, ids: list[str]) -> float | None:
    """Returns how long to wait for the next look, or None if there is nothing left to do."""
    ledger.read_on()
    arms = [state.job for state in _own(ledger, folder, ids) if state.state != "blocked"]
    if problems := advance(ledger, arms).left_out:
        print(*problems, sep="\n", flush=True)
        return None
    own = _own(ledger, folder, ids)
    owed = list(owed_calls(ledger, [state.job.id for state in own], "local"))
    active = [state for ending in owed for state in call_if_ended(ledger, ending)]
    if not (active or any(state.active for state in own)):
        return None
    return _SLURM_PAUSE_S if any(each.slurm_id or each.feeder for each in active) else _LOCAL_PAUSE_S


def _own(ledger: Ledger, folder: BatchFolder, ids: list[str]) -> list[JobState]:
    """Leaves out the jobs that have moved on to another batch."""
    claims = {job_id: ledger.claims[job_id][0] for job_id in ids if job_id in ledger.claims}
    return job_states(ledger, [ledger.jobs[each] for each, claim in claims.items() if claim.folder.name == folder.name])


if __name__ == "__main__":
    tend(BatchFolder(Path(sys.argv[1]).parent))
