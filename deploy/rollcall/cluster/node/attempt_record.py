"""Keeps a run folder's attempt.json, which tells every other process how far the job's newest attempt has got."""

from __future__ import annotations

from rollcall.cluster.host.processes import this_process
from rollcall.cluster.host.records import Record, replace_record
from rollcall.cluster.host.tails import steps_done
from rollcall.cluster.node.takeover import Takeover
from rollcall.cluster.state.store import ATTEMPT_FILE
from rollcall.spec import RunFolder
from rollcall.spec.claims import give_way


class AttemptRecord:
    """Writes attempt.json for as long as this attempt holds the run folder's claim."""

    def __init__(self, folder: RunFolder) -> None:
        self._folder = folder
        self.fields: Record = {}
        self.takeover: Takeover | None = None  # set once the attempt has a claim

    def begin(self, batch: str, earlier: Record, **fields: object) -> None:
        """Writes the first record. A requeued job keeps its count of attempts that made no new step."""
        record = {"batch": batch, "stalls": 0, "furthest_step": steps_done(self._folder.metrics)}
        record |= {name: earlier[name] for name in record if earlier.get("batch") == batch and name in earlier}
        record |= {"state": "running", "stage": None, "process": this_process(), **fields}
        replace_record(self._folder.root / ATTEMPT_FILE, record)
        self.fields = record

    def save(self, **fields: object) -> None:
        self.require_claim()
        self.fields.update(fields)
        replace_record(self._folder.root / ATTEMPT_FILE, self.fields)

    def require_claim(self) -> None:
        """Ends this process if another attempt has taken the run folder over."""
        if self.takeover and self.takeover.is_lost(has_begun=bool(self.fields)):
            give_way(self._folder)
