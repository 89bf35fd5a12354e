"""Calls a runner's `on-sweep-end` script when the last job of a sweep has ended.

A file in `.state/endings/` stands for each call that is owed. It goes once the script has returned, so a kill can
repeat a call, but not lose it.
"""

from __future__ import annotations

import os
import time
from collections import Counter
from collections.abc import Collection, Iterator
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from rollcall.cluster.host.children import Command, run_to_the_end
from rollcall.cluster.host.once import build_once
from rollcall.cluster.host.records import Damaged, names_in, read_record, replace_record
from rollcall.cluster.state.batch import Batch
from rollcall.cluster.state.batch_folder import BatchFolder
from rollcall.cluster.state.ledger import Ledger
from rollcall.cluster.state.snapshot import SnapshotFolder
from rollcall.cluster.state.states import JobState, counts_text, current_states
from rollcall.config.team import make_shared

LONGEST_CALL_S = 300
_SHAPE = {"sweep": str, "runner": str, "executor": str}


class Ending(NamedTuple):
    folder: BatchFolder  # of a batch of the runner, which has the script and gets its log
    sweep: str
    runner: str
    executor: str

    @property
    def record(self) -> Path:
        return self.folder.store.endings / f"{self.folder.name}.json"


def owe_calls(ledger: Ledger, sweep: str, claimed: list[tuple[BatchFolder, Batch]]) -> list[Ending]:
    """Notes one call for each runner that has a script. It replaces any owed for a sweep that this one includes."""
    owed = []
    for folder, batch in {batch.runner.name: (folder, batch) for folder, batch in claimed}.values():
        if batch.runner.on_sweep_end:
            jobs, ending = set(ledger.sweeps[sweep]), Ending(folder, sweep, batch.runner.name, batch.runner.executor)
            earlier = list(owed_calls(ledger, jobs, ending.executor))
            make_shared(ending.record.parent)
            replace_record(ending.record, {name: getattr(ending, name) for name in _SHAPE})
            owed.append(ending)
            for other in earlier:
                if other.runner == ending.runner and jobs.issuperset(ledger.sweeps[other.sweep]):
                    other.record.unlink(missing_ok=True)
    return owed


def owed_calls(ledger: Ledger, job_ids: Collection[str], executor: str) -> Iterator[Ending]:
    """Yields this user's calls that are owed for sweeps with any of these jobs."""
    store, root = ledger.store, ledger.store.endings
    for name in sorted(names_in(root)):
        record = None
        with suppress(Damaged, OSError):
            if (root / name).stat().st_uid == os.getuid():
                record = read_record(root / name, _SHAPE)
        if record and record["executor"] == executor and set(ledger.sweeps.get(record["sweep"], ())) & set(job_ids):
            yield Ending(BatchFolder(store.batches / name.removesuffix(".json")), *(record[key] for key in _SHAPE))


def call_if_ended(ledger: Ledger, ending: Ending) -> list[JobState]:
    """Returns the sweep's jobs that have yet to end. Without any, it makes the call."""
    states = current_states(ledger, [ledger.jobs[job_id] for job_id in ledger.sweeps[ending.sweep]])
    if not (active := [state for state in states if state.active]):
        with suppress(Damaged):  # without its batch, there is no script to call
            batch = ending.folder.read()
            build_once(ending.folder.end_log, lambda log: _call(ending, batch, states, log), lambda: time.sleep(1))
        ending.record.unlink(missing_ok=True)
    return active


def _call(ending: Ending, batch: Batch, states: list[JobState], log: Path) -> None:
    def watch(_: object) -> None:
        if time.monotonic() > deadline:
            raise TimeoutError(f"it was ended after {LONGEST_CALL_S} s")

    counts = Counter(state.state for state in states)
    has_succeeded = counts["succeeded"] and counts.keys() <= {"succeeded", "outranked", "cancelled"}
    outcome = "succeeded" if has_succeeded else "cancelled" if counts.keys() <= {"cancelled", "outranked"} else "failed"
    variables = {"SWEEP": ending.sweep, "OUTCOME": outcome, "SUMMARY": counts_text(counts)}
    variables["RUNS"] = str(ending.folder.store.root)
    script = SnapshotFolder(Path(batch.snapshot)).sweep_end(batch.runner)
    command = Command(["bash", str(script)], os.environ | {f"ROLLCALL_{k}": text for k, text in variables.items()})
    deadline = time.monotonic() + LONGEST_CALL_S
    try:
        end = f"exit status {run_to_the_end(command, Path(batch.project), log, watch)[0]}"
    except OSError as error:
        end = str(error)
    with log.open("a", encoding="utf-8", errors="replace") as file:
        file.write(f"{time.strftime('%F %T')} rollcall: {batch.runner.on_sweep_end} for {ending.sweep}: {end}\n")
