"""Decides which of a submission's jobs go on from an earlier job's checkpoint."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable

from rollcall.api.dialogue import Dialogue
from rollcall.api.options import Options
from rollcall.checks.gate_needs import required_steps
from rollcall.cluster.reuse.ancestors import Ancestor, Ancestors
from rollcall.cluster.reuse.named_parents import NamedParents, why_unloadable
from rollcall.cluster.state.batch import Batch
from rollcall.cluster.state.inheritance import inherit
from rollcall.cluster.state.ledger import Ledger
from rollcall.spec import UserError
from rollcall.spec.lineage import Link, parent_of
from rollcall.spec.lookup import planned_steps
from rollcall.spec.settings import GateSettings
from rollcall.sweep.changes import Comparer
from rollcall.sweep.identity import PARENT, Identity
from rollcall.sweep.job import Job
from rollcall.wording import first_lines, one_line, plural

_MOST_SHOWN = 10


def continued_jobs(
    ledger: Ledger, jobs: list[Job], comparer: Comparer, options: Options, dialogue: Dialogue
) -> dict[str, Job]:
    """Maps the id of each job that goes on from a checkpoint to the job that takes its place."""
    if options.from_start and options.continue_:
        raise UserError("--continue and --from-start contradict each other. Give one of them.")
    choices = {} if options.from_start else Ancestors(ledger, comparer, options.continue_).of(jobs)
    by_id = {job.id: job for job in jobs}
    taken = {job_id: each.taken for job_id, each in choices.items() if each.taken}
    chosen = {job_id: each.exact for job_id, each in choices.items() if each.exact}
    offers = {job_id: each.edited for job_id, each in choices.items() if each.edited}
    if (options.keep_finished or options.rerun_outdated) and not options.continue_:
        # Where no setting differs, these flags have said what becomes of the earlier job.
        offers = {job_id: each for job_id, each in offers.items() if each.link.settings}
    for job_id, (link, old) in list(offers.items()):
        if why := why_unloadable(ledger.store, old, link):
            if options.continue_:
                raise UserError(f"{by_id[job_id].title} cannot continue, so nothing was queued: {why}")
            dialogue.warn(f"{by_id[job_id].title} cannot continue: {why}")
            del offers[job_id]
    offers = _fit_for_gates(jobs, offers, taken, dialogue)
    if offers and _is_agreed([(by_id[job_id], each.link) for job_id, each in offers.items()], options, dialogue):
        chosen |= offers
    found = {job_id: _going_on(by_id[job_id], each) for job_id, each in (taken | chosen).items()}
    if new := [(found[job_id], each.link) for job_id, each in chosen.items() if found[job_id].id not in ledger.claims]:
        dialogue.tell(f"Going on from earlier work, in {plural(len(new), 'job')}:\n{_listed(new)}")
    return found


def with_named_parents(ledger: Ledger, jobs: list[Job], comparer: Comparer) -> tuple[list[Job], dict[str, str]]:
    """Gives jobs the parents that their `from` names. It also says, by id, why some cannot start there."""
    parents, found, refused = NamedParents(ledger, comparer), [], {}
    for job in jobs:
        try:
            named = None if parent_of(job.spec) else parents.of(job)
        except UserError as error:
            named, refused[job.id] = None, f"{job.spec.origin}: from {job.spec.setting('from')}: {error}"
        found.append(job.going_on(named.link, readers=named.spec.provenance.get("readers")) if named else job)
    return found, refused


def take_over_checkpoints(ledger: Ledger, batches: Iterable[Batch]) -> None:
    """Links the parents' checkpoints at once, since a running parent drops its older ones while the job waits."""
    for spec in (spec for batch in batches for spec in batch.specs):
        if (link := parent_of(spec)) and link.step is not None:
            inherit(ledger.store, spec, link)


def _going_on(job: Job, ancestor: Ancestor) -> Job:
    link, old = ancestor
    is_own_work = link.how == "continued" or PARENT in Identity.of(old).names
    return job.going_on(link, is_own_work, old.provenance.get("readers"))


def _is_agreed(offers: list[tuple[Job, Link]], options: Options, dialogue: Dialogue) -> bool:
    if options.continue_:
        return True
    fact = f"{plural(len(offers), 'job')} could go on from a checkpoint, across an edit:\n{_listed(offers)}"
    if options.yes or options.dry_run:
        dialogue.warn(f"{fact}\nOnly --continue does so.")
        return False
    return dialogue.ask(f"{fact}\nContinue?", "Pass --continue, or --from-start to train from the first step.")


def _fit_for_gates(
    jobs: list[Job], offers: dict[str, Ancestor], taken: dict[str, Ancestor], dialogue: Dialogue
) -> dict[str, Ancestor]:
    """Drops the offers that would make a gate hopeless while others wait for it. A gate needs equal histories."""
    gated: dict[tuple[str, str], list[Job]] = defaultdict(list)
    for job in filter(lambda job: job.gate, jobs):
        gated[job.spec.key, job.spec.name].append(job)
    awaited, every = {(job.spec.key, job.after) for job in jobs}, taken | offers
    for place, its in gated.items():
        links = [every[job.id].link if job.id in every else None for job in its]
        if any(job.id in offers for job in its) and (why := _why_hopeless(its, links)):
            fact = f"Continued, the jobs of {' '.join(place).strip()} would {why}."
            dialogue.warn(f"{fact} Others wait for that gate, so they do not continue." if place in awaited else fact)
            if place in awaited:
                offers = {job_id: each for job_id, each in offers.items() if job_id not in {job.id for job in its}}
    return offers


def _why_hopeless(jobs: list[Job], links: list[Link | None]) -> str | None:
    if len({link and (link.step, *link.changes) for link in links}) > 1:
        return "differ in their history, which its gate refuses"
    gate = GateSettings(jobs[0].gate or {})
    min_steps, warm_up = required_steps(gate)
    needed = max(link.step or 0 for link in links if link) + max(min_steps, warm_up + 1)
    if gate.kind != "paired" and any((planned_steps(job.spec.settings) or needed) < needed for job in jobs):
        return f"need `steps: {needed}`, since its gate judges only the steps after the edit"
    return None


def _listed(links: list[tuple[Job, Link]]) -> str:
    lines = [one_line(f"{job.title}: {link.text.partition(' ')[2]}") for job, link in links]
    return "\n".join(f"  {line}" for line in first_lines(lines, _MOST_SHOWN))
