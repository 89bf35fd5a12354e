"""Collects what the receipts, this machine's processes and Slurm say of batches, before any run folder is read."""

from __future__ import annotations

import functools
import re
import time

from rollcall.cluster.host import slurm
from rollcall.cluster.host.processes import host_name, is_alive, running_arguments
from rollcall.cluster.host.tails import tail
from rollcall.cluster.state.entries import Claim
from rollcall.cluster.state.failures import Failure, failure
from rollcall.cluster.state.ledger import Ledger

_SUBMITTING_S = 300  # how long a submitter on another host is taken to be alive
# An sbatch or a local queue lives on when its submitter is killed. The runs folder may have been renamed since.
_BATCH_ARGUMENT = re.compile(r"/\.state/batches/(\w+(?:/feeder)?)(?:/\.submission_file[^/]*)?$")


class BatchView:
    def __init__(self, claim: Claim, in_use: set[str]) -> None:
        self.claim = claim
        self.queue: dict[int, slurm.Queued] = {}  # by array index
        self.elsewhere: str | None = None  # why this login node's squeue cannot tell of the batch
        submitter_alive = is_alive(claim.submitter)
        if submitter_alive is None:
            submitter_alive = time.time() - claim.created < _SUBMITTING_S
        self.in_use = claim.folder.name in in_use
        self.receipt = claim.folder.receipt()
        self.void = bool(self.receipt and self.receipt["void"])
        self.submitting = self.receipt is None and (submitter_alive or self.in_use)
        # Its feeder is pending or running. A local batch's is the program that its queue turns into.
        self.is_fed = claim.executor == "local" and f"{claim.folder.name}/feeder" in in_use
        self.cancelled = claim.folder.cancelled()
        self.gate_wait = f"waiting for {claim.after}" if claim.after and not claim.folder.verdict() else None

    @functools.cached_property
    def blockage(self) -> Failure | None:
        """Returns why the gate has stopped the batch, if it has. Ask only once the batch's jobs have left the queue."""
        folder, name = self.claim.folder, self.claim.after
        if not name or folder.may_start():
            return None
        if (verdict := folder.verdict()) and verdict.get("gives"):
            message = f"It begins with the {verdict['gives']} of {name}, and there is none: {verdict['reason']}"
            return failure("gate", message)._replace(advice=f"`rollcall retry` queues it again, after {name}.")
        if verdict:
            return failure("gate", f"The gate of {name} did not pass ({verdict['verdict']}): {verdict['reason']}")
        log = folder.masker.text(tail(folder.judge / "0.log"))
        return failure("gate", f"The job that judges the gate of {name} ended without a verdict.", log) if log else None

    def holds_local_jobs(self) -> bool:
        if self.claim.executor != "local" or self.receipt is None:
            return False
        host = self.receipt.get("host", self.claim.submitter["host"])
        return self.in_use or host != host_name()  # another host's processes cannot be seen


def look_at(ledger: Ledger, wanted: dict[Claim, list[int]]) -> dict[Claim, BatchView]:
    """Returns a view of each batch. `wanted` has the array indices of the jobs in question."""
    unproven = any(claim.executor == "local" or claim.folder.receipt() is None for claim in wanted)
    in_use = _batches_in_use() if unproven else set()
    views = {claim: BatchView(claim, in_use) for claim in wanted}
    # A process may have begun between the look at /proc and the look at its submitter or its receipt. So its absence
    # counts only if both were the same before that look and after it.
    doubted = [c for c, view in views.items() if not view.in_use and (c.executor == "local" or not view.receipt)]
    while doubted:
        before = {claim: (views[claim].receipt, views[claim].submitting) for claim in doubted}
        in_use = _batches_in_use()
        views |= {claim: BatchView(claim, in_use) for claim in doubted}
        doubted = [c for c in doubted if not views[c].in_use and (views[c].receipt, views[c].submitting) != before[c]]
    asked = []
    for claim, view in views.items():
        if claim.executor == "slurm" and (not view.void or claim.feeder):
            if claim.cluster and claim.cluster != ledger.site.cluster:
                view.elsewhere = f"on cluster {claim.cluster}"
            else:
                asked.append(view)
    _ask_slurm(asked)
    # One answer that lacks a job is not enough to call it lost.
    _ask_slurm([view for view in asked if _lacks_a_job(view, wanted[view.claim])])
    for view in asked:
        if not view.claim.is_own and not (view.queue or view.is_fed) and ledger.site.hides_jobs:
            view.elsewhere = f"queued by {view.claim.owner}, whose jobs Slurm hides"
    return views


def _lacks_a_job(view: BatchView, indices: list[int]) -> bool:
    missing = (view.claim.jobs[index] for index in indices if index not in view.queue)
    return not (view.submitting or (view.void and view.is_fed)) and any(
        job_id not in view.cancelled for job_id in missing
    )


def _ask_slurm(views: list[BatchView]) -> None:
    by_batch: dict[str | None, BatchView] = {view.claim.folder.name: view for view in views}
    batch_of = functools.cache(slurm.batch_of)
    listed = slurm.queue(view.claim.uid for view in views) if views else []
    for queued in listed:
        if its := by_batch.get(batch_of(queued.name)):
            its.queue[queued.task] = queued
    live = {queued.name for queued in listed if not queued.ended}
    for view in views:
        view.is_fed = view.claim.feeder is not None and slurm.feeder_name(view.claim.feeder) in live


def _batches_in_use() -> set[str]:
    return {found[1] for word in running_arguments() if (found := _BATCH_ARGUMENT.search(word))}
