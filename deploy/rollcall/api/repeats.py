"""Decides which earlier work a submission repeats, which it keeps, and which superseded jobs it cancels."""

from __future__ import annotations

from collections import Counter
from pathlib import Path

from rollcall.api.dialogue import Dialogue
from rollcall.api.options import Options
from rollcall.cluster.reuse.earlier import Earlier, earlier_work
from rollcall.cluster.state.states import counts_text, job_states
from rollcall.cluster.submit.batching import job_infos
from rollcall.cluster.submit.cancelling import cancel
from rollcall.cluster.submit.gates import Gates
from rollcall.cluster.submit.submission import Submission
from rollcall.spec import UserError
from rollcall.spec.lineage import parent_of
from rollcall.sweep.changes import Comparer
from rollcall.sweep.job import Job
from rollcall.wording import first_lines, plural, printable

_MOST_REASONS = 5


class Repeats:
    def __init__(
        self,
        root: Path,
        submission: Submission,
        jobs: list[Job],
        gates: Gates,
        comparer: Comparer,
        options: Options,
        dialogue: Dialogue,
    ) -> None:
        self._submission, self._options, self._dialogue = submission, options, dialogue
        self._ledger = ledger = submission.ledger
        self._missing = {spec.id for batch in submission.batches for spec in batch.specs}
        selected = {job.id for job in jobs}
        # A gate covers its whole scenario, so earlier work may have to stand in for jobs that are not selected.
        others = [job for job in gates.jobs if job.id not in selected]
        states = job_states(ledger, job_infos(ledger.store, root, others)) if others else []
        self._in_gates = {each.job.id for each in states if not each.active and each.state != "succeeded"}
        wanted = (selected if options.cancel_superseded else self._missing) | self._in_gates
        everything = [*jobs, *others]
        current = {job.id for job in everything}
        self._earlier = earlier_work(ledger, [job for job in everything if job.id in wanted], comparer, current)
        self._going_on = {job.id for job in jobs if (link := parent_of(job.spec)) and link.how == "continued"}
        self._kept: dict[str, Earlier] = {}

    def settle(self) -> None:
        """Puts earlier jobs in the place of the new ones that are not to run."""
        best = self._stand_ins()
        self._kept = {
            job_id: each for job_id, each in best.items() if job_id in self._in_gates or not each.changes.text
        }
        undecided = {job_id: each for job_id, each in best.items() if job_id not in self._kept}
        for outdated in (True, False):
            group = {job_id: each for job_id, each in undecided.items() if each.changes.outdating == outdated}
            if group and not self._may_repeat(list(group.values()), outdated):
                self._kept |= group
        if self._kept:
            self._submission.substitute({job_id: each.state.job for job_id, each in self._kept.items()})
        self._refuse_outdated_gates()
        self._tell_of_kept()

    def cancel_superseded(self) -> None:
        kept = {each.state.job.id for each in self._kept.values()}
        earlier = [each.state for job_id, its in self._earlier.items() if job_id not in self._in_gates for each in its]
        jobs = list({each.job.id: each.job for each in earlier if each.active and each.job.id not in kept}.values())
        jobs = [job for job in jobs if self._ledger.claims[job.id][0].is_own]  # a teammate may still want theirs
        if not jobs:
            return
        fact = f"This supersedes {plural(len(jobs), 'job')} still queued or running"
        if self._options.cancel_superseded or (not self._options.yes and self._dialogue.offer(f"{fact}. Cancel?")):
            self._dialogue.tell(f"Cancelled {plural(len(cancel(self._ledger, jobs)), 'superseded job')}.")
        else:
            self._dialogue.warn(f"{fact}, left to go on. To stop that, submit again with --cancel-superseded.")

    def _stand_ins(self) -> dict[str, Earlier]:
        """Picks the best earlier job for each new one. No earlier job stands in for two."""
        best: dict[str, Earlier] = {}
        taken = set()
        for job_id, its in self._earlier.items():
            if job_id in self._going_on:
                continue
            fitting = (each for each in its if not (each.is_continued and self._options.from_start))
            each = next((each for each in fitting if each.state.job.id not in taken), None)
            if each and job_id in self._missing | self._in_gates and not self._was_agreed(job_id, each):
                best[job_id] = each
                taken.add(each.state.job.id)
        return best

    def _was_agreed(self, job_id: str, earlier: Earlier) -> bool:
        """Says whether the job was queued before and has failed or was cancelled since, which needs no new answer."""
        is_open = self._options.keep_finished or earlier.state.active or job_id in self._in_gates
        return job_id in self._ledger.claims and not is_open

    def _may_repeat(self, group: list[Earlier], outdated: bool) -> bool:
        options = self._options
        if options.rerun_outdated or options.keep_finished:
            return outdated and options.rerun_outdated
        counts = counts_text(Counter(each.state.state for each in group))
        why = "which is outdated" if outdated else "for a change of code alone"
        fact = f"{plural(len(group), 'job')} would repeat earlier work ({counts}), {why}:\n{_reasons(group)}"
        if options.dry_run or options.yes or options.from_start:
            self._dialogue.warn(fact)
            return True
        flag = "--rerun-outdated" if outdated else "--yes"
        going_on = " --continue goes on from a running job's checkpoint." * any(
            e.state.state == "running" for e in group
        )
        return self._dialogue.ask(
            f"{fact}\nRun again, from the start?", f"Pass {flag} to run again, or --keep-finished.{going_on}"
        )

    def _refuse_outdated_gates(self) -> None:
        outdated = {each.state.job.id: each for each in self._kept.values() if each.changes.outdating}
        for gate in (batch.after for batch in self._submission.batches if batch.after and not batch.after.skipped_by):
            if group := [outdated[job_id] for job_id in gate.jobs if job_id in outdated]:
                raise UserError(
                    f"The gate of {gate.name} would be judged on outdated work, so nothing was queued:\n"
                    f"{_reasons(group)}\nSubmit {gate.name} too, with --rerun-outdated, or pass --skip-gate."
                )

    def _tell_of_kept(self) -> None:
        kept = [each for job_id, each in self._kept.items() if job_id not in self._in_gates]
        if same := [each for each in kept if not each.changes.text]:
            self._dialogue.tell(
                f"Kept {plural(len(same), 'earlier job')}: the same work, as far as is known, under another id."
            )
        if outdated := [each for each in kept if each.changes.outdating]:
            self._dialogue.tell(f"Kept {plural(len(outdated), 'outdated job')}:\n{_reasons(outdated)}")
        if stopped := [each for each in kept if each.is_stopped]:
            self._dialogue.tell(
                f"`rollcall retry` resumes {plural(len(stopped), 'earlier job')} from a checkpoint, as submitted."
            )


def _reasons(group: list[Earlier]) -> str:
    counts = Counter(each.changes.text for each in group).most_common()
    lines = [f"{printable(str(text))} ({plural(count, 'job')})" for text, count in counts]
    return "\n".join(f"  {line}" for line in first_lines(lines, _MOST_REASONS))
