"""Judges gates. A batch keeps the first verdict that is recorded for it, so any process may do so at any time."""

from __future__ import annotations

import sys
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING

from rollcall.cluster.host import slurm
from rollcall.cluster.host.records import Record
from rollcall.cluster.state.batch import Gate
from rollcall.cluster.state.batch_folder import BatchFolder
from rollcall.cluster.state.halvings import Halvings
from rollcall.cluster.state.ledger import Ledger
from rollcall.cluster.state.outcomes import read_attempt, read_result
from rollcall.cluster.state.states import JobState, current_states
from rollcall.cluster.state.store import Store
from rollcall.cluster.submit.ranking import rank_arms
from rollcall.spec import JobSpec, UserError
from rollcall.sweep.outdated import Present, why_outdated

if TYPE_CHECKING:
    from rollcall.evidence.verdict import GateReport


def settle_gate(ledger: Ledger, folder: BatchFolder, gate: Gate) -> list[JobState]:
    """Records the verdict for the batch that waits for `gate`, or returns the jobs that must end first."""
    if folder.verdict():
        return []
    if gate.skipped_by:
        folder.record_verdict({"verdict": "skipped", "reason": f"{gate.skipped_by} gave --skip-gate"})
        return []
    if not (awaited := _unfinished(ledger, gate)):
        for halving in Halvings(ledger.store).of_any(gate.jobs):
            rank_arms(ledger, halving)
        folder.record_verdict(judge(folder.store, gate) | {"gives": gate.gives})
    return awaited


def judge(store: Store, gate: Gate, show: Callable[[GateReport], None] = lambda report: None) -> Record:
    """Returns the gate's `verdict` and `reason`.

    A scenario without a `gate` passes if all of its jobs have succeeded, or with a `halving` if that has a winner.
    `jobs` are then those whose model another job may begin with.
    """
    from rollcall.evidence.gates.judge import judge_gate  # not on top: its libraries take longer than a submission

    job_ids, passed = gate.jobs, "all of its jobs succeeded"
    halving = Halvings(store).of(gate.jobs[0]) if gate.is_race or gate.gives == "checkpoint" else None
    if halving and not gate.is_race and halving.stop_of(gate.jobs[0]):
        return {"verdict": "pass", "reason": "it has stopped for its halving, with a checkpoint"}
    if halving and gate.is_race:
        if not halving.winner:
            return {"verdict": "inconclusive", "reason": "no arm of its halving has finished with a score"}
        job_ids, passed = halving.winner.jobs, f"the arm of {halving.winner.jobs[0]} has won its halving"
    folders = [store.run(job_id) for job_id in job_ids]
    if missing := [folder.root.name for folder in folders if not folder.result.exists()]:
        reason = f"no result from {len(missing)} of its {len(folders)} jobs, such as {missing[0]}"
        return {"verdict": "inconclusive", "reason": reason}
    try:
        results = {folder.root.name: read_result(folder.root, read_attempt(folder.root)) for folder in folders}
        present = Present(store.project) if store.project else None
        for folder in folders:
            if why := why_outdated(JobSpec.read(folder.spec), folder, present):
                return {"verdict": "inconclusive", "reason": f"{folder.root.name} is outdated: {why}"}
        report = judge_gate(gate.rule, [folder.root for folder in folders]) if gate.rule else None
    except UserError as error:  # a damaged file holds back only the jobs that wait for this gate
        return {"verdict": "inconclusive", "reason": str(error)}
    if report:
        show(report)
        return {"verdict": report.verdict, "reason": report.reason, "report": report.to_json()}
    if failed := [name for name, result in results.items() if not (result and result.succeeded)]:
        return {"verdict": "fail", "reason": f"{len(failed)} of its {len(folders)} jobs failed, such as {failed[0]}"}
    if gate.gives == "model" and (gone := [folder.export for folder in folders if not folder.export.is_dir()]):
        advice = f"`rollcall retry {gone[0].parents[1].name}` makes it again once its result.json is removed"
        return {"verdict": "inconclusive", "reason": f"{gone[0]} is gone; {advice}"}
    return {"verdict": "pass", "reason": passed, "jobs": job_ids}


def run_judge_job(batch_path: str) -> None:
    """Judges a batch's gate in a small Slurm job, on whose exit status the batch depends."""
    folder = BatchFolder(Path(batch_path))
    gate = folder.read().after
    assert gate
    if settle_gate(Ledger(folder.store), folder, gate):  # retried since, under Slurm ids that this job does not await
        slurm.ask("scontrol", "requeue", slurm.own_id())
        sys.exit("The gate's jobs have not all ended. Slurm starts this job again in some minutes.")
    if verdict := folder.verdict():
        print(f"{gate.name}: {verdict['verdict']}: {verdict['reason']}")
    if not folder.may_start():
        sys.exit(1)


def _unfinished(ledger: Ledger, gate: Gate) -> list[JobState]:
    states = current_states(ledger, [ledger.jobs[job_id] for job_id in gate.jobs if job_id in ledger.jobs])
    return [state for state in states if state.active]
