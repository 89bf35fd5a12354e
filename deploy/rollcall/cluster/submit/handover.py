"""Claims a submission's jobs, and hands each batch to its executor."""

from __future__ import annotations

import os
import sys
import time
from dataclasses import dataclass, field
from pathlib import Path

from rollcall.cluster.host import slurm
from rollcall.cluster.images.container import container_of
from rollcall.cluster.images.needs import note_needs
from rollcall.cluster.node.task import run_import_job
from rollcall.cluster.state.batch import Batch
from rollcall.cluster.state.batch_folder import BatchFolder
from rollcall.cluster.state.ledger import Ledger
from rollcall.cluster.state.states import JobState
from rollcall.cluster.submit import executors, local_queue
from rollcall.cluster.submit.endings import Ending, owe_calls
from rollcall.cluster.submit.judging import run_judge_job, settle_gate
from rollcall.cluster.submit.resources import import_options, judge_options
from rollcall.cluster.submit.submission import Submission, withdraw
from rollcall.spec import UserError


@dataclass
class Outcome:
    sweep: str
    queued: list[tuple[Batch, str | None]] = field(default_factory=list)  # with its Slurm id
    refused: list[tuple[Batch, str]] = field(default_factory=list)  # with the reason
    blocked: list[tuple[Batch, str]] = field(default_factory=list)  # by a gate, with its verdict
    left_out: list[str] = field(default_factory=list)  # why some stored jobs cannot be queued again
    held: int = 0  # jobs that the feeder queues as the submit limit allows
    waiting: int = 0  # jobs that it queues once a gate has passed, or a halving's arms have been ranked
    stranded: int = 0  # jobs over that limit, where it had no room for a feeder either
    warnings: list[str] = field(default_factory=list)


class Handover:
    """Hands claimed batches to their executors. Batches that lack the same images share one import job."""

    def __init__(self, ledger: Ledger) -> None:
        self._ledger = ledger
        self._imports: dict[tuple[str, ...], str] = {}
        self.outcome = Outcome("")
        self.endings: list[Ending] = []

    def queue(self, submission: Submission, with_import: bool = True) -> None:
        """Claims the missing jobs, and queues each batch unless its gate has failed or the submission holds it."""
        claimed = submission.claim()
        try:
            self.endings += owe_calls(self._ledger, submission.sweep, claimed) if submission.sweep else []
            while claimed:
                folder, batch = claimed[0]
                note_needs(self._ledger.store, batch)
                if submission.verdict:
                    folder.record_verdict(submission.verdict)
                if submission.is_held and batch.runner.executor == "slurm":
                    folder.void()
                else:
                    self._hand_over(folder, batch, with_import)
                claimed.pop(0)
        finally:
            for folder, batch in claimed:
                withdraw(folder, batch.runner.executor)

    def unimported(self, batch: Batch) -> tuple[str, ...]:
        """Returns the overlays that a job without GPUs should prepare, if the site has a place for one."""
        images = batch.images if batch.runner.import_partition else ()
        containers = [container_of(self._ledger.store, batch, image) for image in images]
        return tuple(sorted(str(container.overlay) for container in containers if not container.is_ready))

    def _hand_over(self, folder: BatchFolder, batch: Batch, with_import: bool) -> None:
        outcome, slurm_id = self.outcome, None
        try:
            awaited = settle_gate(self._ledger, folder, batch.after) if batch.after else []
            if (verdict := folder.verdict()) and not folder.may_start():
                folder.void()
                outcome.blocked.append((batch, f"{verdict['verdict']}: {verdict['reason']}"))
                return
            if batch.runner.executor == "slurm":
                judge = self._judge_job(folder, batch, awaited) if awaited else None
                importer = self._import_job(folder, batch) if with_import else None
                slurm_id = executors.queue_jobs(folder, batch, importer, judge)
            else:
                executors.start_detached(folder, __name__)
        except UserError as error:
            if withdraw(folder, batch.runner.executor, str(error)):
                outcome.refused.append((batch, str(error)))
                return
        if folder.confirm(slurm_id):
            outcome.queued.append((batch, slurm_id))
        else:
            withdraw(folder, batch.runner.executor)
            outcome.refused.append((batch, "This submission stalled, and another has taken its jobs over."))

    def _judge_job(self, folder: BatchFolder, batch: Batch, awaited: list[JobState]) -> str:
        options = judge_options(batch) | {"job-name": slurm.judge_name(folder.name)}
        if arrays := sorted({state.slurm_id.partition("_")[0] for state in awaited if state.slurm_id}):
            options["dependency"] = ":".join(["afterany", *arrays])
        return executors.queue_helper(folder, batch, folder.judge, options, run_judge_job)

    def _import_job(self, folder: BatchFolder, batch: Batch) -> str | None:
        if (missing := self.unimported(batch)) and missing not in self._imports:
            options = import_options(batch, self._ledger.site) | {"job-name": f"import-{slurm.job_name(folder.name)}"}
            self._imports[missing] = executors.queue_helper(
                folder, batch, folder.path / "import", options, run_import_job
            )
        return self._imports.get(missing)


def run_local_batch(folder: BatchFolder) -> None:
    """Waits for a local batch's gate, and then runs its jobs. This module does so as a program."""
    if not folder.confirm(None):
        return
    batch = folder.read()
    if batch.after:
        ledger = Ledger(folder.store)
        while folder.path.exists() and len(folder.cancelled()) < len(batch.specs):
            ledger.read_on()
            if not settle_gate(ledger, folder, batch.after):
                break
            time.sleep(1)
    if not batch.after or folder.may_start():
        local_queue.serve(folder, batch)
    if (batch.pauses or batch.runner.on_sweep_end) and folder.path.exists():
        # While a process names the batch, its jobs that never began count as waiting.
        os.execv(sys.executable, [sys.executable, "-m", "rollcall.cluster.tending", str(folder.feeder)])


if __name__ == "__main__":
    run_local_batch(BatchFolder(Path(sys.argv[1])))
