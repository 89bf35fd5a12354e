"""Queues exactly the jobs that are missing, whoever else is submitting and wherever an earlier submitter died."""

from __future__ import annotations

import contextlib
import dataclasses
import os
import shutil
from collections import Counter
from collections.abc import Collection, Iterator
from dataclasses import dataclass, field

from rollcall.cluster.host import slurm
from rollcall.cluster.host.site import Site
from rollcall.cluster.images.container import container_of
from rollcall.cluster.node.task import run_import_job
from rollcall.cluster.state.batch import Batch, Gate
from rollcall.cluster.state.batch_folder import BatchFolder
from rollcall.cluster.state.ledger import JobInfo, Ledger
from rollcall.cluster.state.outdated import with_outdated
from rollcall.cluster.state.states import JobState, job_states
from rollcall.cluster.submit import executors, gating
from rollcall.cluster.submit.cancelling import displace
from rollcall.cluster.submit.exclusion import why_exclusive
from rollcall.cluster.submit.resources import import_options
from rollcall.spec import JobSpec, UserError

WITHOUT_RESULT = frozenset(("unsubmitted", "lost", "cancelled", "blocked"))


@dataclass
class Outcome:
    sweep: str
    queued: list[tuple[Batch, str | None]] = field(default_factory=list)  # with its Slurm id
    refused: list[tuple[Batch, str]] = field(default_factory=list)  # with the reason
    blocked: list[tuple[Batch, str]] = field(default_factory=list)  # by a gate, with its verdict


class Submission:
    """`candidates` hold every job that might be queued; those whose state is among `wanted` are."""

    def __init__(
        self, ledger: Ledger, jobs: list[JobInfo], candidates: list[Batch], wanted: Collection[str], site: Site
    ) -> None:
        self._ledger, self._candidates, self._wanted, self._site = ledger, candidates, wanted, site
        self._imports: dict[tuple[str, ...], str] = {}
        self.jobs = jobs
        self.replaced: dict[str, str] = {}  # the ids of jobs, and of the twins that stand in for them
        self._look()

    @property
    def batches(self) -> list[Batch]:
        """What would be queued now, split at the site's largest array."""
        missing = {state.job.id for state in self._missing}
        return [part for batch in _gates_first(self._candidates) for part in self._split(batch.only(missing))]

    @property
    def left_alone(self) -> Counter[str]:
        return Counter(state.state for state in with_outdated(self._ledger, self._states) if not self._wants(state))

    def substitute(self, twins: dict[str, JobInfo]) -> None:
        self.jobs = [twins.get(job.id, job) for job in self.jobs]
        self.replaced = {job_id: twin.id for job_id, twin in twins.items()}
        self._candidates = [
            dataclasses.replace(batch, after=batch.after and batch.after.with_jobs(self.replaced))
            for batch in self._candidates
        ]
        self._look()

    def queue(self) -> Outcome:
        while (claimed := self._claim()) is None:
            self._ledger.read_on()
            self._look()
        outcome = Outcome(self._ledger.last_sweep)
        try:
            while claimed:
                self._hand_over(*claimed[0], outcome)
                claimed.pop(0)
        finally:
            for folder, batch in claimed:
                _withdraw(folder, batch.runner.executor)
        return outcome

    def _look(self) -> None:
        self._states: list[JobState] = job_states(self._ledger, self.jobs)
        self._missing = [state for state in self._states if self._wants(state)]

    def _wants(self, state: JobState) -> bool:
        return ("cancelled" if state.stopping else state.state) in self._wanted

    def _split(self, batch: Batch) -> Iterator[Batch]:
        size = self._site.array_size if batch.specs and batch.runner.executor == "slurm" else len(batch.specs) or 1
        alike: dict[bool, list[JobSpec]] = {}
        for spec in batch.specs:  # an array has one set of options
            alike.setdefault(bool(why_exclusive(spec, batch.runner)), []).append(spec)
        for specs in alike.values():
            for start in range(0, len(specs), size):
                yield dataclasses.replace(batch, specs=specs[start : start + size])

    def _claim(self) -> list[tuple[BatchFolder, Batch]] | None:
        """None if things have changed since we looked."""
        ledger = self._ledger
        if orphans := {state.orphan for state in self._missing if state.orphan}:
            for orphan in orphans:  # a dead submitter's batch must not start once its jobs are claimed anew
                _withdraw(orphan.folder, orphan.executor)
            return None
        claimed = [(new_folder(ledger), batch) for batch in self.batches]
        if not claimed and ledger.sweeps and ledger.sweeps[ledger.last_sweep] == [job.id for job in self.jobs]:
            return []
        cluster = self._site.cluster if any(batch.runner.executor == "slurm" for _, batch in claimed) else None
        queued = {spec.id for _, batch in claimed for spec in batch.specs}
        appended = False
        try:
            for folder, batch in claimed:
                folder.write(batch, cluster)
            # Before the entry: whoever comes after it knows only the new batch, and would leave the old one be.
            displace(ledger, [state for state in self._missing if state.job.id in queued])
            appended = ledger.append(self.jobs, claimed, cluster)
        finally:
            for folder, _ in [] if appended else claimed:
                shutil.rmtree(folder.path, ignore_errors=True)
        return claimed if appended else None

    def _hand_over(self, folder: BatchFolder, batch: Batch, outcome: Outcome) -> None:
        slurm_id = None
        try:
            awaited = self._open_gate(folder, batch.after) if batch.after else []
            if (verdict := folder.verdict()) and not folder.may_start():
                folder.void()
                outcome.blocked.append((batch, f"{verdict['verdict']}: {verdict['reason']}"))
                return
            if batch.runner.executor == "slurm":
                judge = self._judge_job(folder, batch, awaited) if awaited else None
                slurm_id = executors.queue_jobs(folder, batch, self._import_job(folder, batch), judge)
            else:
                executors.start_local_queue(folder, batch)
        except UserError as error:
            if _withdraw(folder, batch.runner.executor):
                outcome.refused.append((batch, str(error)))
                return
        if folder.confirm(slurm_id):
            outcome.queued.append((batch, slurm_id))
        else:
            _withdraw(folder, batch.runner.executor)
            outcome.refused.append((batch, "This submission stalled, and another has taken its jobs over."))

    def _open_gate(self, folder: BatchFolder, gate: Gate) -> list[JobState]:
        """The gate's jobs that must be waited for. If there are none, it has its verdict now."""
        if gate.skipped_by:
            folder.record_verdict({"verdict": "skipped", "reason": f"{gate.skipped_by} gave --skip-gate"})
            return []
        if not (awaited := gating.unfinished(self._ledger, gate)):
            folder.record_verdict(gating.judge(folder.store, gate))
        return awaited

    def _judge_job(self, folder: BatchFolder, batch: Batch, awaited: list[JobState]) -> str:
        options = gating.judge_options(batch) | {"job-name": slurm.judge_name(folder.name)}
        if arrays := sorted({state.slurm_id.partition("_")[0] for state in awaited if state.slurm_id}):
            options["dependency"] = ":".join(["afterany", *arrays])
        try:
            return executors.queue_call(folder, folder.judge, options, gating.run_judge_job)
        except slurm.SlurmError:
            if batch.runner.import_partition or not batch.gpus:
                raise
            options["gres"] = f"{batch.runner.gres}:1"  # many sites refuse a job without a GPU
            return executors.queue_call(folder, folder.judge, options, gating.run_judge_job)

    def _import_job(self, folder: BatchFolder, batch: Batch) -> str | None:
        """The id of a job without GPUs that prepares the batch's images, where the site has a place for one."""
        if not batch.runner.import_partition:
            return None
        containers = [container_of(folder.store, batch, image) for image in batch.images]
        missing = tuple(sorted(str(container.overlay) for container in containers if not container.is_ready))
        if missing and missing not in self._imports:
            options = import_options(batch.runner, self._site) | {"job-name": f"import-{slurm.job_name(folder.name)}"}
            self._imports[missing] = executors.queue_call(folder, folder.path / "import", options, run_import_job)
        return self._imports.get(missing)


def new_folder(ledger: Ledger) -> BatchFolder:
    return BatchFolder(ledger.store.batches / os.urandom(6).hex())


def _gates_first(batches: list[Batch]) -> list[Batch]:
    """Each after those that it waits for, since it needs their Slurm ids."""
    gates = {spec.id: batch.after for batch in batches if batch.after for spec in batch.specs}

    def depth(gate: Gate | None) -> int:
        return 1 + depth(next(filter(None, map(gates.get, gate.jobs)), None)) if gate else 0

    return sorted(batches, key=lambda batch: depth(batch.after))


def _withdraw(folder: BatchFolder, executor: str) -> bool:
    """False if a job of the batch has started already. sbatch can time out on a job that Slurm did accept."""
    if not folder.void():
        return False
    if executor == "slurm":
        with contextlib.suppress(slurm.SlurmError):  # a job that stays behind ends as soon as it starts
            slurm.cancel(folder.name, None)
    return True
