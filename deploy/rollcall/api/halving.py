"""Works out the halvings of a submission."""

from __future__ import annotations

from collections.abc import Callable, Mapping

from rollcall.api.dialogue import Dialogue
from rollcall.checks.gate_needs import REPEAT_SETTINGS
from rollcall.cluster.state.halvings import Arms, Halvings, record_halving
from rollcall.cluster.state.states import job_states
from rollcall.cluster.submit.gates import Gates, halving_of
from rollcall.cluster.submit.submission import Submission
from rollcall.sweep.job import Job
from rollcall.wording import plural


def draft_halvings(submission: Submission, gates: Gates, jobs: list[Job], dialogue: Dialogue) -> Callable[[], None]:
    """Works out the submission's halvings, and returns the function that records them.

    Where one is new, changed or removed, its arms are ranked anew.
    """
    ledger, halvings = submission.ledger, Halvings(submission.ledger.store)
    selected = {job.id for job in jobs}
    needed = selected.union(*(gate.jobs for gate in {id(g): g for g in map(gates.awaited_by, jobs) if g}.values()))
    changed = []
    for its in gates.scenarios.values():
        rule, arms = halving_of(its[0]), _arms(its, submission.replaced)
        if rule and any(job.id in needed for job in its) and not halvings.holding(rule, arms):
            changed.append((rule, arms))
    plain = (submission.replaced.get(job.id, job.id) for job in jobs if not halving_of(job))
    freed = [job_id for job_id in plain if job_id in ledger.claims and halvings.of(job_id)]
    entering = [job_id for _, arms in changed for arm in arms for job_id in arm if job_id in ledger.claims]
    if entering or freed:
        submission.revive([*entering, *freed])
    unpaused = job_states(ledger, [ledger.jobs[job_id] for job_id in entering if not halvings.knows(job_id)])
    if count := sum(state.active for state in unpaused):
        fact = f"{plural(count, 'job')} will not pause for `halving`, having been queued without it."
        dialogue.warn(f"{fact} To change that, `rollcall cancel` and submit again: no step is lost.")

    def record() -> None:
        for rule, arms in changed:
            record_halving(ledger.store, rule, arms)
        if freed:
            record_halving(ledger.store, None, [freed])

    return record


def _arms(jobs: list[Job], replaced: Mapping[str, str]) -> Arms:
    arms: dict[frozenset[tuple[str, str]], list[str]] = {}
    for job in jobs:
        settings = frozenset(item for item in job.distinction.items() if item[0] not in REPEAT_SETTINGS)
        arms.setdefault(settings, []).append(replaced.get(job.id, job.id))
    return list(arms.values())
