"""Decides whether an attempt may claim its run folder, and whether an earlier one still writes there."""

from __future__ import annotations

import time
from contextlib import suppress

from rollcall.cluster.host import slurm
from rollcall.cluster.host.once import SILENCE_S
from rollcall.cluster.host.processes import is_alive
from rollcall.cluster.host.records import Record
from rollcall.cluster.host.tails import last_metrics
from rollcall.cluster.state.batch_folder import BatchFolder
from rollcall.cluster.state.lease import Lease
from rollcall.cluster.state.ledger import Ledger
from rollcall.cluster.state.outcomes import read_attempt
from rollcall.spec import RunFolder, UserError

ASK_EVERY_S = 10.0


def is_entitled(batch: BatchFolder, job_id: str) -> bool:
    """Returns whether this batch may still run the job. A cancellation, or a newer batch in the ledger, forbids it."""
    attempt = read_attempt(batch.store.run(job_id).root)
    if job_id in batch.cancelled() or (attempt.get("batch") == batch.name and "failure" in attempt):
        return False
    with suppress(UserError, KeyError):  # a later release may have written to the ledger
        return Ledger(batch.store).claims[job_id][0].folder.name == batch.name
    return True


class Takeover:
    """Watches for rival attempts. A job queued by release 0.1 takes no claim, so only its attempt.json shows it."""

    def __init__(self, folder: RunFolder, lease: Lease) -> None:
        self._folder, self._lease = folder, lease
        self._next_question = 0.0

    def is_clear(self) -> bool:
        attempt = read_attempt(self._folder.root)
        if attempt.get("state") == "running" and "claim" not in attempt and self._may_live(attempt):
            return False
        return not self._lease.has_live_predecessor()

    def is_lost(self, has_begun: bool) -> bool:
        """Returns whether another attempt has taken over. `has_begun` says that this one has written attempt.json."""
        attempt = read_attempt(self._folder.root) if has_begun else {}
        return not self._lease.is_held() or (bool(attempt) and "claim" not in attempt)

    def _may_live(self, attempt: Record) -> bool:
        """Cancels an attempt without a claim, which is alive until Slurm lists it as ended or it is long silent."""
        alive = is_alive(attempt["process"])
        if alive is False:
            return False
        if slurm_id := attempt.get("slurm_id"):
            if time.monotonic() < self._next_question:
                return True
            self._next_question = time.monotonic() + ASK_EVERY_S
            with suppress(slurm.SlurmError):
                slurm.cancel(slurm.job_name(attempt["batch"]), [slurm_id])
            with suppress(slurm.SlurmError):
                if queued := slurm.find(slurm.job_name(attempt["batch"]), slurm_id):
                    return alive or not queued.ended
        files = (self._folder.metrics, *self._folder.logs.glob("*.log"), *self._folder.checkpoints.glob("*/*"))
        written = 0.0
        for file in files:
            with suppress(OSError):
                written = max(written, file.stat().st_mtime)
        step_s = last_metrics(self._folder.metrics).get("perf/step_s") or 0.0
        return alive or self._lease.now() - written < max(SILENCE_S, 3 * step_s)
