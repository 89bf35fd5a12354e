"""Selects submitted jobs by what a user types: names, which states, symptoms and settings then narrow."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from rollcall.cluster.state.halvings import END, Halvings
from rollcall.cluster.state.ledger import JobInfo, Ledger
from rollcall.cluster.state.outdated import with_outdated
from rollcall.cluster.state.states import STATES, JobState, job_states
from rollcall.cluster.state.stored_specs import StoredSpecs
from rollcall.evidence.symptoms import symptoms_in
from rollcall.fit.symptoms import SYMPTOMS
from rollcall.spec import JobSpec, UserError
from rollcall.spec.lookup import Keys, Source, with_data_sources
from rollcall.sweep.axes import flatten

_CONDITIONS = frozenset((*STATES, "winner", "sick", *SYMPTOMS))
WHY_PRIVATE = (
    "A job admits only those who could read all of its inputs when it was submitted, a model's files included. "
    "Its owner can send you the report.html of `rollcall report`."
)


class NoneSelected(UserError):
    """No job is in the state that was asked for, which to a command that only looks is an answer."""


def is_filter(target: str) -> bool:
    return target in _CONDITIONS or "=" in target


def names_among(targets: Sequence[str]) -> list[str]:
    """Returns the sweeps, job ids and globs. Without any, the filters narrow the user's last sweep."""
    return [target for target in targets if not is_filter(target)]


def select_jobs(ledger: Ledger, targets: Sequence[str]) -> list[JobInfo]:
    """Keeps the jobs that have one of the given values of each setting, and one of the given states or symptoms."""
    names = names_among(targets)
    jobs = [ledger.jobs[job_id] for job_id in ledger.select(names)]
    if settings := [target for target in targets if "=" in target]:
        jobs = _with_settings(ledger, jobs, settings)
    if conditions := [target for target in targets if target in _CONDITIONS]:
        states = job_states(ledger, jobs)
        if {"succeeded", "outdated"} & {*conditions}:
            states = with_outdated(ledger, states)
        winners = _winners(ledger, states) if "winner" in conditions else set()
        if not (jobs := [each.job for each in states if each.job.id in winners or _is_in(ledger, each, conditions)]):
            among = " ".join([*(names or [ledger.last_sweep]), *settings])
            phrases = {each: f"sick with {each}" for each in SYMPTOMS} | {"winner": "the winner of a halving"}
            words = (phrases.get(each, each) for each in conditions)
            raise NoneSelected(f"No job of {among} is {' or '.join(words)}.")
    return jobs


def _winners(ledger: Ledger, states: list[JobState]) -> set[str]:
    """Finds the finished jobs of the arms that have won their halvings."""
    halvings = Halvings(ledger.store)
    finished = {each.job.id: halvings.of(each.job.id) for each in states if each.state in ("succeeded", "outdated")}
    return {job for job, its in finished.items() if its and its.winner and its.standing(job, END) == its.winner}


def _is_in(ledger: Ledger, state: JobState, conditions: list[str]) -> bool:
    if state.state in conditions:
        return True
    wanted = SYMPTOMS.keys() if "sick" in conditions else SYMPTOMS.keys() & conditions
    episodes = symptoms_in(f"{ledger.store.root}/{state.job.id}") if wanted else []
    return any(each.symptom in wanted and not each.is_over for each in episodes)


def _with_settings(ledger: Ledger, jobs: list[JobInfo], targets: list[str]) -> list[JobInfo]:
    from rollcall.sweep.select import having  # it loads the configs' machinery, which `status` seldom needs

    wanted: dict[str, list[str]] = {}
    for name, _, value in (target.partition("=") for target in targets):
        wanted.setdefault(name, []).append(value)
    specs = StoredSpecs(ledger)
    known = [(job, _facts(spec) if (spec := specs.get(job.id)) else {}) for job in jobs]
    if not any(facts for _, facts in known) and any(each.state == "private" for each in job_states(ledger, jobs)):
        raise UserError(f"{targets[0]}: you cannot read the settings of these jobs. {WHY_PRIVATE}")
    for name, values in wanted.items():
        facts = [its for _, its in known]
        known = [known[index] for index in sorted({index for each in values for index in having(facts, name, each)})]
    return [job for job, _ in known]


def _facts(spec: JobSpec) -> dict[str, Any]:
    """Gives a job's settings as the user wrote them. The spec's own paths may point into a snapshot."""
    written = spec.provenance.get("identity", {}).get("names") or spec.provenance.get("paths", {})

    def as_written(keys: Keys, source: Source) -> Source:
        return {**source, "path": written.get(".".join(keys), source["path"])}

    fields = ("image", "model", "runner", "precision", "framework", "gpus", "nodes", "scenario", "name")
    facts = {name: getattr(spec, name) for name in fields} | flatten(with_data_sources(spec.settings, as_written))
    return facts | {name: written[name] for name in ("model", "chat-template") if name in written}
